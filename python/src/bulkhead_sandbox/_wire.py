"""HTTP to one server: the only code that exists in a blocking and an asyncio form."""

from __future__ import annotations

import asyncio
import contextlib
import json
import ssl
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any, ClassVar
from urllib.parse import quote

import httpx2

from ._errors import BulkheadError, Unreachable, refusal
from ._modes import Later, T, finish

Body = bytes | Iterable[bytes] | AsyncIterable[bytes]
CONNECT_SECONDS = 10
RETRIES = 3
LONGEST_RETRY_SECONDS = 5


def segment(name: str | int) -> str:
    """A name as one part of a path. A model may have chosen it, so `..` must not climb."""
    return quote(str(name), safe="").replace(".", "%2E") or "%20"


@contextlib.contextmanager
def _reaching(url: httpx2.URL) -> Iterator[None]:
    try:
        yield
    except httpx2.RequestError as error:
        why = str(error) or type(error).__name__
        raise Unreachable(f"cannot talk to {url.scheme}://{url.netloc.decode()}: {why}") from error


class Reply:
    """A response whose body is read as it comes."""

    def __init__(
        self,
        response: httpx2.Response,
        pull: Callable[[], Awaitable[bytes | None]],
        close: Callable[[], Awaitable[None]],
    ) -> None:
        self.response, self._pull, self.close = response, pull, close
        self._unread = bytearray()

    async def chunk(self) -> bytes | None:
        try:
            with _reaching(self.response.url):
                return await self._pull()
        except BaseException:
            await self.close()
            raise

    async def all(self) -> bytes:
        chunks = []
        while (chunk := await self.chunk()) is not None:
            chunks.append(chunk)
        return b"".join(chunks)

    async def event(self) -> dict[str, Any]:
        """The next of a stream's JSON lines. Every stream has a last event, so an end is a fault."""
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0:
            searched = len(self._unread)
            if (chunk := await self.chunk()) is None:
                raise Unreachable("the server ended the stream early")
            self._unread += chunk
        event: dict[str, Any] = json.loads(self._unread[:end])
        del self._unread[: end + 1]
        if event["type"] == "error":
            await self.close()
            raise refusal(
                404 if event["code"] == "no_sandbox" else 503, event["code"], event["message"]
            )
        return event


class Wire(ABC):
    blocks: ClassVar[bool]
    _client: httpx2.Client | httpx2.AsyncClient

    @staticmethod
    def settings(url: str, token: str, ca: str | None, direct: bool) -> dict[str, Any]:
        # Loading the system's authorities takes longer than starting a sandbox.
        plain = url.lower().startswith("http://")
        trust = (
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if plain
            else ssl.create_default_context(cafile=ca)
        )
        return {
            "base_url": url,
            "headers": {"Authorization": f"Bearer {token}"},
            "verify": trust,
            "trust_env": not direct,
            "timeout": httpx2.Timeout(None, connect=CONNECT_SECONDS),
            # Each running command holds a connection, and must not make the next call wait.
            "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        }

    async def open(
        self, method: str, route: str, fields: Any = None, body: Body | None = None, **query: Any
    ) -> Reply:
        """Sends a request, again if the server is busy, and raises its refusal."""
        if self._client.is_closed:
            raise BulkheadError("this sandbox or its client was closed")
        query = {name: value for name, value in query.items() if value is not None}
        retries = RETRIES if body is None or isinstance(body, bytes) else 0
        headers, content = {}, None
        if body is not None:
            headers, content = {"Content-Type": "application/octet-stream"}, self._content(body)
        if fields is not None:
            headers, content = {"Content-Type": "application/json"}, json.dumps(fields).encode()
        while True:
            request = self._client.build_request(
                method, route, params=query, content=content, headers=headers
            )
            with _reaching(request.url):
                reply = await self._send(request)
            if reply.response.is_success:
                return reply
            status, text = reply.response.status_code, await reply.all()
            delay = reply.response.headers.get("Retry-After", "")
            if not (retries and delay.isdecimal() and int(delay) <= LONGEST_RETRY_SECONDS):
                raise _refusal(status, text)
            retries -= 1
            await self.sleep(int(delay))

    async def ask(
        self, method: str, route: str, fields: Any = None, body: Body | None = None, **query: Any
    ) -> Any:
        text = await (await self.open(method, route, fields, body, **query)).all()
        try:
            return json.loads(text) if text else None
        except ValueError:
            raise Unreachable(f"{self._client.base_url} is not a Bulkhead server") from None

    @abstractmethod
    def _content(self, body: Body) -> Body: ...

    @abstractmethod
    async def _send(self, request: httpx2.Request) -> Reply: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    def beside(self, work: Later[None]) -> Callable[[], object]:
        """Starts `work`, which raises nothing, beside the caller. Returns what gives it up."""

    @abstractmethod
    async def close(self) -> None: ...

    @staticmethod
    @abstractmethod
    async def offload(work: Callable[[], T]) -> T:
        """Runs something that blocks."""


def _refusal(status: int, text: bytes) -> BulkheadError:
    try:
        error = json.loads(text)["error"]
        return refusal(status, error["code"], error["message"])
    except (ValueError, KeyError, TypeError):
        return refusal(status, "unknown", f"HTTP {status}: {text[:200].decode(errors='replace')}")


class SyncWire(Wire):
    blocks = True
    _client: httpx2.Client

    def __init__(self, **settings: Any) -> None:
        self._client = httpx2.Client(**settings)

    def _content(self, body: Body) -> Body:
        if not isinstance(body, Iterable):
            raise TypeError("an asynchronous iterable needs AsyncSandbox")
        return body

    async def _send(self, request: httpx2.Request) -> Reply:
        response = self._client.send(request, stream=True)
        chunks = response.iter_bytes()
        return Reply(
            response,
            lambda: self.offload(lambda: next(chunks, None)),
            lambda: self.offload(response.close),
        )

    async def sleep(self, seconds: float) -> None:
        await self.offload(lambda: time.sleep(seconds))

    def beside(self, work: Later[None]) -> Callable[[], object]:
        threading.Thread(target=finish, args=[work], daemon=True).start()
        # A thread cannot be stopped. Its request fails once the command has ended.
        return lambda: None

    async def close(self) -> None:
        self._client.close()

    @staticmethod
    async def offload(work: Callable[[], T]) -> T:
        return work()


class AsyncWire(Wire):
    blocks = False
    _client: httpx2.AsyncClient

    def __init__(self, **settings: Any) -> None:
        self._client = httpx2.AsyncClient(**settings)

    def _content(self, body: Body) -> Body:
        async def pulled(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
            while (chunk := await self.offload(lambda: next(chunks, None))) is not None:
                yield chunk

        return body if isinstance(body, bytes | AsyncIterable) else pulled(iter(body))

    async def _send(self, request: httpx2.Request) -> Reply:
        response = await self._client.send(request, stream=True)
        chunks = response.aiter_bytes()
        return Reply(response, lambda: anext(chunks, None), response.aclose)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def beside(self, work: Later[None]) -> Callable[[], object]:
        return asyncio.create_task(work).cancel

    async def close(self) -> None:
        await self._client.aclose()

    @staticmethod
    async def offload(work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

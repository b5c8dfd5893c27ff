"""The way to a server, which a client, its sandboxes and their forks share."""

from __future__ import annotations

import os
import threading
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict
from urllib.parse import urlsplit

from ._errors import BulkheadError
from ._local import LocalServer
from ._modes import Async, Mode, Remote, Sync, finish
from ._options import Options, flags
from ._wire import AsyncWire, SyncWire, Wire


class Address(TypedDict, total=False):
    """Which server. With no URL here or in `BULKHEAD_URL`, a private one is started."""

    url: str
    token: str
    ca: str | os.PathLike[str]
    """A PEM file to trust in place of the system's authorities."""
    flags: Sequence[str]
    """More flags for the private server, such as `["--policy", "agent.toml"]`."""


class Settings(Address, Options, total=False):
    pass


def options_of(settings: Settings) -> Any:
    return {name: it for name, it in settings.items() if name not in Address.__annotations__}


class Link:
    """Closes, with its private server, when its last user lets go."""

    def __init__(self, wire: Wire, server: LocalServer | None) -> None:
        self.wire, self.server = wire, server
        self._users, self._lock = 1, threading.Lock()

    @classmethod
    async def open(cls, kind: type[SyncWire | AsyncWire], settings: Settings) -> Link:
        url = settings.get("url") or os.environ.get("BULKHEAD_URL")
        if not url:
            if settings.get("token"):
                raise BulkheadError("a token needs a server: give `url`, or set BULKHEAD_URL")
            words = [*settings.get("flags", []), *flags(options_of(settings))]
            server = await kind.offload(lambda: LocalServer(words))
            return cls(kind(**Wire.settings(server.url, server.token, None, direct=True)), server)
        if settings.get("flags"):
            raise BulkheadError(f"`flags` are for a private server, but the server is {url}")
        parts = urlsplit(url := url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise BulkheadError(f"{url!r} is not a server's URL; write it like https://host:8443")
        token = (settings.get("token") or os.environ.get("BULKHEAD_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable() and token):
            raise BulkheadError(
                f"{url} needs a token from `bulkhead token create`: give `token`, or set "
                "BULKHEAD_TOKEN"
            )
        ca = settings.get("ca") or os.environ.get("BULKHEAD_CA")
        direct = parts.hostname in ("localhost", "127.0.0.1", "::1")
        return cls(kind(**Wire.settings(url, token, os.fspath(ca) if ca else None, direct)), None)

    def fit(self, wish: dict[str, Any]) -> dict[str, Any]:
        """Leaves out what a private server has had as flags, whose form is wider than a request's."""
        as_flags = ("allow", "image", "logins", "secrets") if self.server else ()
        return {name: it for name, it in wish.items() if not (it and name in as_flags)}

    def share(self) -> Link:
        with self._lock:
            self._users += 1
        return self

    async def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
        try:
            await self.wire.close()
        finally:
            if self.server:
                await self.wire.offload(self.server.stop)


class Session(Remote[Mode]):
    """What is opened and closed. A blocking one opens when it is made, the other when awaited."""

    _kind: type[SyncWire | AsyncWire]
    _link: Link | None = None
    _closed = False

    async def _open(self) -> None:
        raise NotImplementedError

    async def _close(self) -> None:
        if self._link and not self._closed:
            self._closed = True
            await self._link.release()

    async def _opened(self) -> Self:
        if not self._link:
            await self._open()
        return self

    def _begin(self) -> None:
        if self._kind.blocks:
            finish(self._open())

    def _join(self, link: Link, path: str) -> None:
        self._link, self._wire, self._path = link, link.wire, path


class Blocking(Session[Sync]):
    _kind = SyncWire

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        finish(self._close())


class Awaited(Session[Async]):
    _kind = AsyncWire

    def __await__(self) -> Generator[Any, None, Self]:
        return self._opened().__await__()

    async def __aenter__(self) -> Self:
        return await self._opened()

    async def __aexit__(self, *_: object) -> None:
        await self._close()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if self._link or name not in ("_wire", "_path", "id"):
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
            raise BulkheadError(
                f"this {type(self).__name__} is not open: use `async with` or await it"
            )

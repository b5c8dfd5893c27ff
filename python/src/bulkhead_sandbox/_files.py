"""A sandbox's files."""

from __future__ import annotations

import builtins
import os
import secrets
from collections.abc import AsyncIterable, Iterable
from functools import partial
from pathlib import Path
from typing import IO

from ._errors import BulkheadError, NotFound
from ._modes import Mode, Remote, Stream, call
from ._types import Entry, read
from ._wire import Body, Reply, Wire

Data = str | bytes | bytearray | memoryview | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]
AnyPath = str | os.PathLike[str]
CHUNK_BYTES = 256 << 10
READ_BYTES = 256 << 20


def body(data: Data) -> Body:
    if isinstance(data, str):
        return data.encode()
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if hasattr(data, "read") and isinstance(data, Iterable):
        # Iterating over a file gives lines, and one line may be all of it.
        return iter(lambda: data.read(CHUNK_BYTES) or b"", b"")
    return data


class Download(Stream[Mode, bytes]):
    """A file's contents, piece by piece."""

    def __init__(self, wire: Wire, path: str, reply: Reply) -> None:
        super().__init__(wire, path)
        self._reply = reply

    async def _next(self) -> bytes | None:
        return await self._reply.chunk()

    @call
    async def close(self) -> None:
        """Gives up the rest."""
        await self._reply.close()


class Files(Remote[Mode]):
    """A relative path starts where commands do."""

    async def _open(self, path: AnyPath) -> Reply:
        return await self._wire.open("GET", self._path, path=os.fspath(path))

    @call
    async def read(self, path: AnyPath, *, limit: int = READ_BYTES) -> bytes:
        """All of a file. The sandbox chooses its size, so one over `limit` is an error."""
        reply, contents = await self._open(path), bytearray()
        while (chunk := await reply.chunk()) is not None:
            contents += chunk
            if len(contents) > limit:
                await reply.close()
                raise BulkheadError(
                    f"{path} has more than {limit} bytes; raise `limit`, or use `download`"
                )
        return bytes(contents)

    @call
    async def read_text(self, path: AnyPath, encoding: str = "utf-8") -> str:
        return (await Files.read.later(self, path)).decode(encoding)

    @call
    async def stream(self, path: AnyPath) -> Download[Mode]:
        return Download(self._wire, self._path, await self._open(path))

    @call
    async def write(self, path: AnyPath, data: Data) -> None:
        """Writes a file, and makes its folders. An open file or an iterable is streamed."""
        await self._wire.ask("PUT", self._path, body=body(data), path=os.fspath(path))

    @call
    async def upload(self, local: AnyPath, path: AnyPath) -> None:
        with await self._wire.offload(lambda: open(local, "rb")) as file:
            await Files.write.later(self, path, file)

    @call
    async def download(self, path: AnyPath, local: AnyPath) -> None:
        """Replaces `local` in one step, once all of the file has come."""
        spare = Path(local).with_name(f".bulkhead-{secrets.token_hex(8)}")
        reply = await self._open(path)
        try:
            with spare.open("xb") as file:
                while (chunk := await reply.chunk()) is not None:
                    await self._wire.offload(partial(file.write, chunk))
            spare.replace(local)
        finally:
            spare.unlink(missing_ok=True)
            await reply.close()

    @call
    async def list(self, path: AnyPath = ".") -> builtins.list[Entry]:
        answer = await self._wire.ask("GET", f"{self._path}/list", path=os.fspath(path))
        return [read(Entry, it) for it in answer["entries"]]

    @call
    async def stat(self, path: AnyPath) -> Entry:
        return read(Entry, await self._wire.ask("GET", f"{self._path}/stat", path=os.fspath(path)))

    @call
    async def exists(self, path: AnyPath) -> bool:
        try:
            await Files.stat.later(self, path)
        except NotFound as error:
            if error.code == "no_sandbox":
                raise
            return False
        return True

    @call
    async def mkdir(self, path: AnyPath) -> None:
        await self._wire.ask("POST", f"{self._path}/mkdir", {"path": os.fspath(path)})

    @call
    async def move(self, source: AnyPath, target: AnyPath) -> None:
        paths = {"from": os.fspath(source), "to": os.fspath(target)}
        await self._wire.ask("POST", f"{self._path}/move", paths)

    @call
    async def remove(self, path: AnyPath) -> None:
        """Removes a file, or a folder with all that is in it."""
        await self._wire.ask("DELETE", self._path, path=os.fspath(path))

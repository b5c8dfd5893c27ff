"""Commands, while they run."""

from __future__ import annotations

import asyncio
import base64
import codecs
import contextlib
import signal
from collections.abc import Callable
from typing import Any

from ._errors import BulkheadError, Invalid, NotFound
from ._files import Data, body
from ._modes import Mode, Stream, call
from ._types import Output, Result, Usage, read
from ._wire import Reply, Wire

KEPT_BYTES = 64 << 20
"""How much of each of a command's streams its result holds, so that a flood cannot fill the host."""

Listener = Callable[[Output], object]


class Collected:
    """The output so far."""

    def __init__(self) -> None:
        self._bytes = {"stdout": bytearray(), "stderr": bytearray()}
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: decoder("replace") for name in self._bytes}
        self._truncated = False

    def add(self, event: dict[str, Any]) -> Output | None:
        if (stream := event["type"]) not in self._bytes:
            return None
        data, kept = base64.b64decode(event["data"]), self._bytes[stream]
        self._truncated |= len(kept) + len(data) > KEPT_BYTES
        kept += data[: KEPT_BYTES - len(kept)]
        return Output(stream, data, self._decoders[stream].decode(data))

    def ending(self, event: dict[str, Any]) -> dict[str, Any]:
        """The fields of a `Result`."""
        return {
            "exit_code": event["code"],
            "reason": event["reason"],
            "stdout_bytes": bytes(self._bytes["stdout"]),
            "stderr_bytes": bytes(self._bytes["stderr"]),
            "truncated": self._truncated,
            "notes": event.get("notes", []),
            "usage": read(Usage, event.get("usage") or {}),
        }


class Process(Stream[Mode, Output]):
    """A running command. Iterating gives its output as it comes."""

    def __init__(self, wire: Wire, commands: str, pid: int, reply: Reply) -> None:
        super().__init__(wire, f"{commands}/{pid}")
        self.pid = pid
        self._reply: Reply | None = reply
        self._collected = Collected()
        self._result: Result | None = None
        self._reading: asyncio.Task[Output | None] | None = None

    async def _next(self) -> Output | None:
        if self._wire.blocks:
            return await self._read()
        # A read outlasts a wait that is cancelled, so that the next wait misses nothing.
        reading = self._reading = self._reading or asyncio.create_task(self._read())
        await asyncio.wait([reading])
        self._reading = None
        return reading.result()

    async def _read(self) -> Output | None:
        while self._result is None:
            # It may have been detached, or cut off.
            reply, self._reply = self._reply or await self._wire.open("GET", self._path), None
            event = await reply.event()
            if event["type"] == "exit":
                self._result = Result(**self._collected.ending(event))
                await reply.all()
                break
            self._reply = reply
            if output := self._collected.add(event):
                return output
        return None

    @call
    async def wait(self, on_output: Listener | None = None) -> Result:
        """Waits for its end. The result has all its output, also what was iterated over."""
        while output := await self._next():
            if on_output:
                on_output(output)
        assert self._result
        return self._result

    @call
    async def write(self, data: Data = b"", *, close: bool = False) -> None:
        """Writes to its standard input or terminal, and with `close` ends that."""
        await self._wire.ask("POST", f"{self._path}/input", body=body(data), close=close or None)

    @call
    async def kill(self, number: int = signal.SIGKILL) -> None:
        """Sends a signal, unless it has ended."""
        with contextlib.suppress(NotFound):
            await self._wire.ask("POST", f"{self._path}/signal", {"signal": int(number)})

    @call
    async def resize(self, columns: int, rows: int) -> None:
        await self._wire.ask("POST", f"{self._path}/resize", {"columns": columns, "rows": rows})

    @call
    async def detach(self) -> None:
        """Stops listening, so that the command goes on even if nobody reads its output."""
        if reading := self._reading:
            self._reading = None
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
        reply, self._reply = self._reply, None
        if reply:
            await reply.close()

    async def _complete(self, stdin: Data | None, on_output: Listener | None) -> Result:
        """Feeds it and waits. It is killed if the caller is interrupted or cancelled."""
        failures: list[Exception] = []

        async def abandon() -> None:
            with contextlib.suppress(BulkheadError):
                await Process.kill.later(self)

        async def feed(data: Data) -> None:
            try:
                await Process.write.later(self, data, close=True)
            except (NotFound, Invalid):
                pass  # It ended or closed its input without reading everything, as `head` does.
            except Exception as error:  # noqa: BLE001
                failures.append(error)
                await abandon()

        give_up = None if stdin is None else self._wire.beside(feed(stdin))
        try:
            result = await Process.wait.later(self, on_output)
        except BaseException:
            await Process.detach.later(self)
            await abandon()
            raise
        finally:
            if give_up:
                give_up()
        if failures and result.reason == "signal":
            raise failures[0]
        return result

"""A sandbox, blocking and asynchronous."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, Unpack

from . import _tools
from ._errors import BulkheadError, NotFound
from ._files import Data, Files
from ._link import Awaited, Blocking, Link, Session, Settings, options_of
from ._modes import Async, Mode, Remote, Sync, call, finish
from ._options import as_list, given, millis, wish
from ._process import Collected, Listener, Process
from ._types import CodeError, CodeResult, Info, Port, Result, ToolResult, ToolSpec, Usage, read
from ._wire import Reply, Wire, segment

Command = str | Sequence[str]
Language = Literal["python", "javascript", "bash"]


class Context(Remote[Mode]):
    """An interpreter that keeps its variables between calls."""

    def __init__(self, wire: Wire, sandbox: str, id: str) -> None:
        super().__init__(wire, f"{sandbox}/contexts/{segment(id)}")
        self.id, self._sandbox = id, sandbox

    @call
    async def run(
        self, code: str, *, timeout: float | None = None, on_output: Listener | None = None
    ) -> CodeResult:
        fields = given(code=code, context=self.id, timeout_ms=millis(timeout))
        return await _run_code(self._wire, self._sandbox, fields, on_output)

    @call
    async def interrupt(self) -> None:
        """Stops the running code, and keeps the variables."""
        await self._wire.ask("POST", f"{self._path}/interrupt")

    @call
    async def restart(self) -> None:
        """Drops the variables."""
        await self._wire.ask("POST", f"{self._path}/restart")

    @call
    async def close(self) -> None:
        await self._wire.ask("DELETE", self._path)


async def _run_code(wire: Wire, path: str, fields: Any, on_output: Listener | None) -> CodeResult:
    reply = await wire.open("POST", f"{path}/code", fields)
    collected, displays = Collected(), []
    try:
        while (event := await reply.event())["type"] != "result":
            if event["type"] == "display":
                displays.append(event["data"])
            elif (output := collected.add(event)) and on_output:
                on_output(output)
        await reply.all()
    finally:
        await reply.close()
    value = (event.get("value") or {}).get("text/plain")
    if (event.get("value") or {}).keys() - {"text/plain"}:
        displays.append(event["value"])
    error = read(CodeError, event["error"]) if event.get("error") else None
    return CodeResult(**collected.ending(event), value=value, displays=displays, error=error)


class BaseSandbox(Session[Mode]):
    """The calls of `Sandbox` and `AsyncSandbox`. Times are in seconds."""

    id: str
    _owned = True

    def __init__(self, **settings: Unpack[Settings]) -> None:
        self._settings, self._wish = settings, wish(options_of(settings))
        self._begin()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {vars(self).get('id', 'not open')}>"

    async def _open(self) -> None:
        link = await Link.open(self._kind, self._settings)
        try:
            self._become(link, await link.wire.ask("POST", "/v1/sandboxes", link.fit(self._wish)))
        except BaseException:
            await link.release()
            raise

    def _become(self, link: Link, info: Mapping[str, Any]) -> None:
        self.id = info["id"]
        self._join(link, f"/v1/sandboxes/{segment(self.id)}")

    @classmethod
    def _existing(cls, link: Link, info: Mapping[str, Any], owned: bool = True) -> Self:
        sandbox = cls.__new__(cls)
        sandbox._become(link.share(), info)
        sandbox._owned = owned
        return sandbox

    async def _close(self) -> None:
        try:
            if self._link and self._owned and not self._closed:
                await BaseSandbox.remove.later(self)
        finally:
            await super()._close()

    async def _ask(self, method: str, route: str, fields: Any = None, **query: Any) -> Any:
        return await self._wire.ask(method, self._path + route, fields, None, **query)

    async def _fork(self) -> Self:
        info = await self._ask("POST", "/fork")
        assert self._link
        return self._existing(self._link, info)

    async def _follow(self, reply: Reply) -> Process[Mode]:
        pid = (await reply.event())["pid"]
        return Process(self._wire, f"{self._path}/commands", pid, reply)

    @property
    def files(self) -> Files[Mode]:
        return Files(self._wire, f"{self._path}/files")

    @property
    def computer(self) -> _tools.Computer[Mode]:
        return _tools.Computer(self._wire, self._path)

    @property
    def browser(self) -> _tools.Browser[Mode]:
        return _tools.Browser(self._wire, self._path)

    @call
    async def close(self) -> None:
        """As the end of `with`: removes it, unless it was found by `connect` or is detached."""
        await self._close()

    @call
    async def remove(self) -> None:
        """Ends its processes and deletes its files, if it is still there."""
        with contextlib.suppress(NotFound):
            await self._ask("DELETE", "")

    def detach(self) -> str:
        """Lets it outlive this object, until its lifetime ends. Returns the id for `connect`."""
        if self._link and self._link.server:
            raise BulkheadError("a private server ends with this program; use `bulkhead serve`")
        self._owned = False
        return self.id

    @call
    async def info(self) -> Info:
        return read(Info, await self._ask("GET", ""))

    @call
    async def set_lifetime(self, seconds: float) -> None:
        """Counts from now."""
        await self._ask("POST", "/timeout", {"timeout_ms": millis(seconds)})

    @call
    async def pause(self) -> None:
        await self._ask("POST", "/pause")

    @call
    async def resume(self) -> None:
        await self._ask("POST", "/resume")

    @call
    async def snapshot(self, name: str) -> None:
        """Saves its files, for `restore` or the `snapshot` option."""
        await self._ask("POST", "/snapshots", {"name": name})

    @call
    async def restore(self, name: str) -> None:
        """Kills its processes, and puts a snapshot's files in place of its own."""
        await self._ask("POST", "/restore", {"name": name})

    @call
    async def run(
        self,
        command: Command,
        *,
        stdin: Data | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        timeout: float | None = None,
        check: bool = False,
        on_output: Listener | None = None,
    ) -> Result:
        """Runs a shell line, or a list of words with no shell, and waits for it."""
        process = await BaseSandbox.start.later(
            self, command, stdin=stdin is not None, env=env, cwd=cwd, timeout=timeout
        )
        result = await process._complete(stdin, on_output)
        if check:
            result.check()
        return result

    @call
    async def start(
        self,
        command: Command,
        *,
        stdin: bool = False,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        timeout: float | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> Process[Mode]:
        """Starts a command in the background, on a terminal if its columns and rows are given."""
        fields = given(
            **{"command": command} if isinstance(command, str) else {"argv": list(command)},
            stdin=stdin,
            env=dict(env or {}),
            folder=cwd,
            timeout_ms=millis(timeout),
            pty=terminal and {"columns": terminal[0], "rows": terminal[1]},
        )
        return await self._follow(await self._wire.open("POST", f"{self._path}/commands", fields))

    @call
    async def attach(self, pid: int) -> Process[Mode]:
        """A running command, which another client may have started."""
        route = f"{self._path}/commands/{segment(pid)}"
        return await self._follow(await self._wire.open("GET", route))

    @call
    async def processes(self) -> list[dict[str, Any]]:
        """Its running commands, and the last that have ended."""
        return list((await self._ask("GET", "/commands"))["commands"])

    @call
    async def run_code(
        self,
        code: str,
        language: Language = "python",
        *,
        timeout: float | None = None,
        on_output: Listener | None = None,
    ) -> CodeResult:
        """Runs code as a notebook's cell, in the language's default context."""
        fields = given(code=code, language=language, timeout_ms=millis(timeout))
        return await _run_code(self._wire, self._path, fields, on_output)

    @call
    async def context(self, language: Language = "python") -> Context[Mode]:
        """A new interpreter, with variables of its own."""
        made = await self._ask("POST", "/contexts", {"language": language})
        return Context(self._wire, self._path, made["id"])

    @call
    async def contexts(self) -> list[Context[Mode]]:
        listed = (await self._ask("GET", "/contexts"))["contexts"]
        return [Context(self._wire, self._path, it["id"]) for it in listed]

    @call
    async def port(self, port: int) -> Port:
        return read(Port, await self._ask("GET", f"/ports/{segment(port)}"))

    @call
    async def rules(
        self, *, allow: Sequence[str] = (), deny: Sequence[str] = ()
    ) -> dict[str, list[str]]:
        """Its host rules, after adding these."""
        changes = {"allow": as_list(allow), "deny": as_list(deny)} if allow or deny else None
        return dict(await self._ask("POST" if changes else "GET", "/rules", changes))

    @call
    async def stats(self) -> dict[str, Any]:
        """Its CPU time, memory, disk and traffic now."""
        return dict(await self._ask("GET", "/stats"))

    @call
    async def usage(self) -> Usage:
        return read(Usage, await self._ask("GET", "/usage"))

    @call
    async def audit(self) -> list[dict[str, Any]]:
        """Its audit records, oldest first."""
        records: list[dict[str, Any]] = []
        while page := (await self._ask("GET", "/audit", after=len(records), limit=1000))["records"]:
            records += page
        return records

    @call
    async def tools(self) -> list[ToolSpec]:
        """The tools that it is granted."""
        return await _tools.specs(self._wire, self._path)

    @call
    async def call_tool(self, name: str, input: Mapping[str, Any]) -> ToolResult:
        """A call that is refused or wrong gives a result with `is_error`, for a model to read."""
        return await _tools.answer(self._wire, self._path, name, input)

    @call
    async def tool_result(self, tool_use: Any) -> dict[str, Any]:
        """Takes a `tool_use` block of Anthropic's Messages API, and gives its `tool_result`."""
        return (await _tools.results(self._wire, self._path, [tool_use]))[0]

    @call
    async def tool_results(self, content: Iterable[Any]) -> list[dict[str, Any]]:
        """The same for each `tool_use` block of a model's message, in order."""
        uses = [block for block in content if _tools.part(block, "type") == "tool_use"]
        return await _tools.results(self._wire, self._path, uses)


class Sandbox(BaseSandbox[Sync], Blocking):
    """A new sandbox, which is removed at the end of `with`. Threads may share it."""

    def fork(self) -> Self:
        """A new sandbox with the same grants and a copy of the files."""
        return finish(self._fork())


class AsyncSandbox(BaseSandbox[Async], Awaited):
    """`Sandbox` for asyncio. It is made by `async with`, or by awaiting it."""

    async def fork(self) -> Self:
        """A new sandbox with the same grants and a copy of the files."""
        return await self._fork()

"""A code executor and a workbench for AutoGen."""

from __future__ import annotations

import asyncio
import base64
import io
from collections.abc import Mapping
from typing import Any, Unpack, cast

import PIL.Image
from autogen_core import CancellationToken, Image
from autogen_core.code_executor import CodeBlock, CodeExecutor, CodeResult
from autogen_core.tools import (
    ImageResultContent,
    ParametersSchema,
    TextResultContent,
    ToolResult,
    ToolSchema,
    Workbench,
)

from ._adapter import AnySandbox, awaited, parameters
from ._link import Settings
from ._modes import Later, T
from ._sandbox import AsyncSandbox

__all__ = ["SandboxCodeExecutor", "SandboxWorkbench"]

_INTERPRETERS = {
    **dict.fromkeys(["python", "python3", "py"], ("python3", "py")),
    **dict.fromkeys(["bash", "sh", "shell"], ("bash", "sh")),
    **dict.fromkeys(["javascript", "js"], ("node", "js")),
}


class _Lifecycle:
    """Borrows a sandbox, or owns one that is made from settings on first use."""

    def __init__(self, sandbox: AnySandbox | None = None, **settings: Unpack[Settings]) -> None:
        if sandbox and settings:
            raise TypeError("give a sandbox or settings for a new one, not both")
        self._borrowed, self._settings = sandbox, settings
        self._own: AsyncSandbox | None = None
        self._lock = asyncio.Lock()

    async def sandbox(self) -> AnySandbox:
        if self._borrowed:
            return self._borrowed
        async with self._lock:
            self._own = self._own or await AsyncSandbox(**self._settings)
            return self._own

    async def start(self) -> None:
        await self.sandbox()

    async def stop(self) -> None:
        """Removes its own sandbox, so that the next use starts afresh. A borrowed one stays."""
        async with self._lock:
            own, self._own = self._own, None
            if own:
                await own.close()


async def _cancellable(work: Later[T], token: CancellationToken | None) -> T:
    task = asyncio.create_task(work)
    if token:
        token.link_future(task)
    return await task


class SandboxCodeExecutor(_Lifecycle, CodeExecutor):
    """Runs each block as a script, as AutoGen's command-line executors do. Files last."""

    def __init__(
        self,
        sandbox: AnySandbox | None = None,
        *,
        timeout: float = 60,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(sandbox, **settings)
        self.timeout = timeout

    async def restart(self) -> None:
        await self.stop()

    async def execute_code_blocks(
        self, code_blocks: list[CodeBlock], cancellation_token: CancellationToken
    ) -> CodeResult:
        sandbox, output = await self.sandbox(), ""
        for block in code_blocks:
            if not (known := _INTERPRETERS.get(block.language.lower())):
                return CodeResult(1, f"{output}unknown language {block.language}")
            # In the working folder, so that it can import what an earlier block wrote.
            script = (
                f'f=$(mktemp ./tmp_code_XXXXXX.{known[1]}) && cat >"$f" && {known[0]} "$f" 2>&1'
            )
            run = awaited(
                sandbox,
                sandbox.run,
                f'{script}; status=$?; rm -f "$f"; exit $status',
                stdin=block.code,
                env={"PYTHONUNBUFFERED": "1"},
                timeout=self.timeout,
            )
            result = await _cancellable(run, cancellation_token)
            output += result.stdout + result.stderr + "\n".join(result.notes)
            if not result.ok:
                return CodeResult(result.exit_code, output)
        return CodeResult(0, output)


class SandboxWorkbench(_Lifecycle, Workbench):
    """The sandbox's tools, for an `AssistantAgent`."""

    async def list_tools(self) -> list[ToolSchema]:
        sandbox = await self.sandbox()
        return [
            ToolSchema(
                name=spec["name"],
                description=spec["description"],
                parameters=cast(ParametersSchema, parameters(spec)),
            )
            for spec in await awaited(sandbox, sandbox.tools)
        ]

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> ToolResult:
        sandbox = await self.sandbox()
        call = awaited(sandbox, sandbox.call_tool, name, arguments or {})
        result = await _cancellable(call, cancellation_token)
        parts = [_part(block) for block in result.content]
        return ToolResult(name=name, result=parts, is_error=result.is_error)

    async def reset(self) -> None:
        await self.stop()

    async def save_state(self) -> Mapping[str, Any]:
        """The state is the sandbox's files, which a snapshot saves."""
        return {}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        pass


def _part(block: dict[str, Any]) -> TextResultContent | ImageResultContent:
    if block["type"] == "text":
        return TextResultContent(content=block["text"])
    # AutoGen decodes images on the host. A sandbox chose these bytes, so few decoders may see them.
    data = io.BytesIO(base64.b64decode(block["source"]["data"]))
    try:
        picture = PIL.Image.open(data, formats=["PNG", "JPEG", "GIF", "WEBP"])
        return ImageResultContent(content=Image(picture))
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        return TextResultContent(content="[an image that cannot be read]")

"""A sandbox's tools for the OpenAI Agents SDK."""

from __future__ import annotations

import json
from typing import Any, overload

from agents import (
    FunctionTool,
    ShellCallOutcome,
    ShellCommandOutput,
    ShellCommandRequest,
    ShellResult,
    ShellTool,
    Tool,
    ToolOutputImage,
    ToolOutputText,
)

from ._adapter import AnySandbox, awaited, each_tool, parameters
from ._modes import Later
from ._sandbox import AsyncSandbox, Sandbox
from ._types import Result, ToolResult, ToolSpec

__all__ = ["shell_tool", "tools"]


@overload
def tools(sandbox: Sandbox) -> list[Tool]: ...
@overload
def tools(sandbox: AsyncSandbox) -> Later[list[Tool]]: ...
def tools(sandbox: AnySandbox) -> list[Tool] | Later[list[Tool]]:
    """Function tools, which work with any model."""
    return each_tool(sandbox, _tool)


def _tool(sandbox: AnySandbox, spec: ToolSpec) -> Tool:
    async def invoke(_: object, arguments: str) -> Any:
        try:
            input = json.loads(arguments or "{}")
        except ValueError as error:
            return f"Error: the arguments are not JSON: {error}"
        return _output(await awaited(sandbox, sandbox.call_tool, spec["name"], input))

    return FunctionTool(
        spec["name"], spec["description"], parameters(spec), invoke, strict_json_schema=False
    )


def _output(result: ToolResult) -> str | list[ToolOutputText | ToolOutputImage]:
    if result.is_error:
        return f"Error: {result.text}"
    if all(block["type"] == "text" for block in result.content):
        return result.text
    return [
        ToolOutputImage(image_url=f"data:{source['media_type']};base64,{source['data']}")
        if (source := block.get("source"))
        else ToolOutputText(text=block["text"])
        for block in result.content
    ]


def shell_tool(sandbox: AnySandbox, *, timeout: float = 120, **settings: Any) -> ShellTool:
    """The shell that OpenAI's models are trained on. `timeout` is for a call that names none."""

    async def execute(request: ShellCommandRequest) -> ShellResult:
        action, outputs = request.data.action, []
        seconds = action.timeout_ms / 1000 if action.timeout_ms else timeout
        for command in action.commands:
            result: Result = await awaited(sandbox, sandbox.run, command, timeout=seconds)
            late = result.reason == "timeout"
            ending = (
                ShellCallOutcome("timeout") if late else ShellCallOutcome("exit", result.exit_code)
            )
            stderr = result.stderr + "".join(f"{note}\n" for note in result.notes)
            outputs.append(ShellCommandOutput(result.stdout, stderr, ending, command))
            if late:
                break
        return ShellResult(outputs)

    return ShellTool(executor=execute, **settings)

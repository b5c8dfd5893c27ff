"""A sandbox's tools for LangGraph's `ToolNode`, and for any LangChain agent."""

from __future__ import annotations

from typing import Any, overload

from langchain_core.tools import BaseTool, StructuredTool, ToolException

from ._adapter import AnySandbox, awaited, each_tool, parameters
from ._modes import Later
from ._sandbox import AsyncSandbox, Sandbox
from ._types import ToolResult, ToolSpec

__all__ = ["tools"]


@overload
def tools(sandbox: Sandbox) -> list[BaseTool]: ...
@overload
def tools(sandbox: AsyncSandbox) -> Later[list[BaseTool]]: ...
def tools(sandbox: AnySandbox) -> list[BaseTool] | Later[list[BaseTool]]:
    """Those of a `Sandbox` serve `invoke` and `ainvoke`; an `AsyncSandbox`'s only the latter."""
    return each_tool(sandbox, _tool)


def _tool(sandbox: AnySandbox, spec: ToolSpec) -> BaseTool:
    def run(**input: Any) -> Any:
        assert isinstance(sandbox, Sandbox)
        return _content(sandbox.call_tool(spec["name"], input))

    async def run_later(**input: Any) -> Any:
        return _content(await awaited(sandbox, sandbox.call_tool, spec["name"], input))

    return StructuredTool(
        name=spec["name"],
        description=spec["description"],
        args_schema=parameters(spec),
        func=run if isinstance(sandbox, Sandbox) else None,
        coroutine=run_later,
        handle_tool_error=True,
    )


def _content(result: ToolResult) -> str | list[dict[str, Any]]:
    if result.is_error:
        raise ToolException(result.text)
    if all(block["type"] == "text" for block in result.content):
        return result.text
    return [
        {"type": "image", "base64": source["data"], "mime_type": source["media_type"]}
        if (source := block.get("source"))
        else block
        for block in result.content
    ]

"""A sandbox's tools for CrewAI."""

from __future__ import annotations

from typing import Any

from crewai.tools import BaseTool
from crewai.tools.tool_failure import ToolFailure
from crewai.utilities.pydantic_schema_utils import create_model_from_schema
from pydantic import PrivateAttr

from ._adapter import awaited, parameters
from ._options import given
from ._sandbox import Sandbox
from ._types import ToolResult, ToolSpec

__all__ = ["SandboxTool", "tools"]


def tools(sandbox: Sandbox) -> list[BaseTool]:
    """CrewAI calls tools from threads, so it takes a `Sandbox` also under `kickoff_async`."""
    if not isinstance(sandbox, Sandbox):
        raise TypeError("CrewAI's tools need a Sandbox, not an AsyncSandbox")
    return [SandboxTool.of(sandbox, spec) for spec in sandbox.tools()]


def _never(*_: object) -> bool:
    return False


class SandboxTool(BaseTool):
    _sandbox: Sandbox = PrivateAttr()

    @classmethod
    def of(cls, sandbox: Sandbox, spec: ToolSpec) -> SandboxTool:
        tool = cls(
            name=spec["name"],
            description=spec["description"],
            args_schema=create_model_from_schema(parameters(spec), model_name=spec["name"]),
            # The same command gives another answer once the sandbox has changed.
            cache_function=_never,
        )
        tool._sandbox = sandbox
        return tool

    # CrewAI fills in `None` for each argument that the model left out.
    def _run(self, **input: Any) -> str | ToolFailure:
        return _output(self._sandbox.call_tool(self.name, given(**input)))

    async def _arun(self, **input: Any) -> str | ToolFailure:
        sandbox = self._sandbox
        return _output(await awaited(sandbox, sandbox.call_tool, self.name, given(**input)))


def _output(result: ToolResult) -> str | ToolFailure:
    """A CrewAI tool's result is text, so an image is only named."""
    parts = (
        f"[image: {block['source']['media_type']}]" if "source" in block else block["text"]
        for block in result.content
    )
    text = "\n".join(parts)
    return ToolFailure(message=text) if result.is_error else text

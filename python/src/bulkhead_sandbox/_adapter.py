"""What the framework adapters share."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from ._modes import Later
from ._sandbox import AsyncSandbox, Sandbox
from ._types import ToolSpec

AnySandbox = Sandbox | AsyncSandbox
Tool = TypeVar("Tool")


async def awaited(sandbox: AnySandbox, method: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """Calls a method of either kind of sandbox, without blocking the event loop."""
    if isinstance(sandbox, AsyncSandbox):
        return await method(*args, **named)
    return await asyncio.to_thread(method, *args, **named)


def each_tool(
    sandbox: AnySandbox, adapt: Callable[[AnySandbox, ToolSpec], Tool]
) -> list[Tool] | Later[list[Tool]]:
    if isinstance(sandbox, Sandbox):
        return [adapt(sandbox, spec) for spec in sandbox.tools()]

    async def listed() -> list[Tool]:
        return [adapt(sandbox, spec) for spec in await sandbox.tools()]

    return listed()


def parameters(spec: ToolSpec) -> dict[str, Any]:
    """A tool's schema without our own keywords, which some models' APIs refuse."""
    return {key: value for key, value in spec["input_schema"].items() if not key.startswith("x-")}

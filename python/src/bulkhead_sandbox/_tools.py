"""The tools that a model calls, and typed calls for two of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ._errors import BulkheadError, Forbidden, Invalid, NotFound
from ._modes import Mode, Remote, call
from ._options import given
from ._types import ToolResult, ToolSpec, read
from ._wire import Wire, segment

# Anthropic's API expects this very sentence.
_NOT_EXECUTED = "Not executed: an earlier computer action in this turn failed."

Point = tuple[int, int]


def part(block: Any, name: str) -> Any:
    """A field of a content block, which is a dict or an object of Anthropic's SDK."""
    return block.get(name) if isinstance(block, Mapping) else getattr(block, name, None)


def _failure(text: str) -> ToolResult:
    return ToolResult([{"type": "text", "text": text}], is_error=True)


async def specs(wire: Wire, sandbox: str) -> list[ToolSpec]:
    listed = (await wire.ask("GET", f"{sandbox}/tools"))["tools"]
    return [
        ToolSpec(name=it["name"], description=it["description"], input_schema=it["schema"])
        for it in listed
    ]


async def _ask(wire: Wire, sandbox: str, name: str, input: Any) -> ToolResult:
    input = dict(input) if isinstance(input, Mapping) else input
    return read(ToolResult, await wire.ask("POST", f"{sandbox}/tools/{segment(name)}", input))


async def answer(wire: Wire, sandbox: str, name: str, input: Any) -> ToolResult:
    try:
        return await _ask(wire, sandbox, name, input)
    except (Forbidden, Invalid, NotFound) as error:
        if error.code == "no_sandbox":
            raise
        return _failure(str(error))


async def results(wire: Wire, sandbox: str, uses: Sequence[Any]) -> list[dict[str, Any]]:
    blocks, halted = [], False
    for use in uses:
        name, input, toolset = part(use, "name"), part(use, "input"), part(use, "toolset_name")
        if toolset == "computer":
            action = {**input, "action": name}
            result = (
                _failure(_NOT_EXECUTED) if halted else await answer(wire, sandbox, toolset, action)
            )
            halted = result.is_error
        elif toolset:
            result = _failure(f"the sandbox has no toolset {toolset}")
        else:
            result = await answer(wire, sandbox, name, input)
        block = {"type": "tool_result", "tool_use_id": part(use, "id"), "content": result.content}
        blocks.append(block | given(is_error=result.is_error, toolset_name=toolset))
    return blocks


class _Typed(Remote[Mode]):
    async def _call(self, name: str, **input: Any) -> ToolResult:
        result = await _ask(self._wire, self._path, name, given(**input))
        if result.is_error:
            raise BulkheadError(result.text)
        return result


class Computer(_Typed[Mode]):
    """The sandbox's desktop, which starts with the first call. Points are in screenshots' pixels."""

    @call
    async def act(self, /, action: str, **input: Any) -> ToolResult:
        """Any action of the `computer` tool. A failure raises."""
        return await self._call("computer", action=action, **input)

    @call
    async def screenshot(self) -> bytes:
        """A PNG."""
        return (await self._call("computer", action="screenshot")).images[0]

    @call
    async def zoom(self, top_left: Point, bottom_right: Point) -> bytes:
        region = [*top_left, *bottom_right]
        return (await self._call("computer", action="zoom", region=region)).images[0]

    @call
    async def move(self, to: Point) -> None:
        await self._call("computer", action="mouse_move", coordinate=to)

    @call
    async def click(
        self, at: Point, kind: Literal["left", "right", "middle", "double", "triple"] = "left"
    ) -> None:
        await self._call("computer", action=f"{kind}_click", coordinate=at)

    @call
    async def drag(self, start: Point, end: Point) -> None:
        await self._call(
            "computer", action="left_click_drag", start_coordinate=start, coordinate=end
        )

    @call
    async def scroll(
        self, at: Point, direction: Literal["up", "down", "left", "right"], amount: int = 3
    ) -> None:
        fields = {"coordinate": at, "scroll_direction": direction, "scroll_amount": amount}
        await self._call("computer", action="scroll", **fields)

    @call
    async def type(self, text: str) -> None:
        await self._call("computer", action="type", text=text)

    @call
    async def key(self, keys: str) -> None:
        """Presses a key or a combination, such as `ctrl+s`."""
        await self._call("computer", action="key", text=keys)


class Browser(_Typed[Mode]):
    """The sandbox's browser, which starts with the first call."""

    @call
    async def navigate(self, url: str) -> str:
        return (await self._call("browser_navigate", url=url)).text

    @call
    async def snapshot(self) -> str:
        """The page's accessibility tree, with the references that `click` and `type` take."""
        return (await self._call("browser_snapshot")).text

    @call
    async def click(self, ref: str) -> str:
        return (await self._call("browser_click", ref=ref)).text

    @call
    async def type(self, ref: str, text: str, *, submit: bool = False) -> str:
        return (await self._call("browser_type", ref=ref, text=text, submit=submit)).text

    @call
    async def screenshot(self) -> bytes:
        return (await self._call("browser_screenshot")).images[0]

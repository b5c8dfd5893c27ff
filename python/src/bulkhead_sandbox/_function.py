"""Runs one function in a fresh sandbox."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any, Generic, Protocol, Unpack, overload

from ._errors import FunctionFailed, NotFound
from ._files import Files
from ._guest import decode, encode
from ._link import Settings
from ._modes import Later, P, T, finish
from ._sandbox import AsyncSandbox, BaseSandbox, Sandbox
from ._source import Bundle
from ._types import Result, Usage

RESULT_BYTES = 64 << 20
_RESULT_FILE = "/tmp/.bulkhead-result"


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """What a sandboxed function returned, printed and used."""

    value: T
    usage: Usage
    stdout: str
    stderr: str


class Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[P, Later[T]], /
    ) -> Callable[P, Later[Outcome[T]]]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Callable[P, Outcome[T]]: ...


def sandboxed(
    *, timeout: float | None = None, python: str = "python3", **settings: Unpack[Settings]
) -> Decorator:
    """Runs each call of the function in a fresh sandbox with these settings.

    Its source is sent, with the helpers and plain values that it names. Arguments and results are
    plain data. An `async def` stays one.
    """

    def decorate(function: Any) -> Any:
        if hasattr(function, "__wrapped__"):
            raise TypeError("put @sandboxed directly above `def`, beneath any other decorator")

        async def run(kind: type[BaseSandbox[Any]], args: Any, named: Any) -> Outcome[Any]:
            inspect.signature(function).bind(*args, **named)
            bundle = Bundle(function)
            data = {"values": bundle.values, "args": args, "named": named}
            job = {"name": function.__name__, "source": bundle.source}
            stdin = json.dumps(job | {name: encode(it) for name, it in data.items()})
            guest = resources.files(__package__).joinpath("_guest.py").read_text()
            sandbox = await kind(**settings)._opened()
            try:
                command = [python, "-c", guest, _RESULT_FILE]
                result = await BaseSandbox.run.later(sandbox, command, stdin=stdin, timeout=timeout)
                return _outcome(result, await _answer(sandbox, result))
            finally:
                await BaseSandbox.close.later(sandbox)

        def blocking(*args: Any, **named: Any) -> Outcome[Any]:
            return finish(run(Sandbox, args, named))

        async def awaited(*args: Any, **named: Any) -> Outcome[Any]:
            return await run(AsyncSandbox, args, named)

        chosen: Any = awaited if inspect.iscoroutinefunction(function) else blocking
        chosen.__sandboxed__ = True
        return functools.wraps(function)(chosen)

    return decorate


async def _answer(sandbox: BaseSandbox[Any], result: Result) -> bytes:
    try:
        if result.ok:
            return await Files.read.later(sandbox.files, _RESULT_FILE, limit=RESULT_BYTES)
    except NotFound:
        pass
    said = [f"it ended with status {result.exit_code}, and no result", *result.notes]
    raise _failure(result, result.reason, "; ".join(said), result.stderr[-2000:])


def _outcome(result: Result, answer: bytes) -> Outcome[Any]:
    """Reads what the function's process wrote, which may be anything."""
    try:
        fields = json.loads(answer)
        if "error" not in fields:
            return Outcome(decode(fields["value"]), result.usage, result.stdout, result.stderr)
        error = [str(fields["error"][key]) for key in ("name", "message", "traceback")]
    except (ValueError, TypeError, KeyError, RecursionError):
        error = ["bad_result", "what it sent is not plain data", ""]
    raise _failure(result, *error)


def _failure(result: Result, name: str, message: str, traceback: str) -> FunctionFailed:
    error = FunctionFailed(f"{name}: {message}\n\n{traceback}".strip())
    error.name, error.traceback, error.usage = name, traceback, result.usage
    return error

"""Lets one `async def` serve both the blocking and the asyncio interface.

Every call is written once, as a coroutine over a `Wire`. The blocking wire never suspends, so its
coroutines run to their end in one step, with no event loop or thread.
"""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

if TYPE_CHECKING:
    from ._wire import Wire

T = TypeVar("T")
P = ParamSpec("P")
Later = Coroutine[Any, Any, T]


class Sync:
    """Marks an object whose calls block."""


class Async:
    """Marks an object whose calls are awaited."""


Mode = TypeVar("Mode")


def finish(work: Later[T]) -> T:
    """Runs a coroutine that never suspends."""
    try:
        work.send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    work.close()
    raise RuntimeError("a blocking call tried to wait for an event loop; use AsyncSandbox")


class Remote(Generic[Mode]):
    """Something on the server, at a path of its API."""

    def __init__(self, wire: Wire, path: str) -> None:
        self._wire, self._path = wire, path


class call(Generic[P, T]):
    """Makes a coroutine method block on a `Sync` object. `Class.method.later` is the coroutine."""

    def __init__(self, method: Callable[Concatenate[Any, P], Later[T]]) -> None:
        self.later = method
        self.__doc__ = method.__doc__

    @overload
    def __get__(self, it: None, owner: type) -> call[P, T]: ...
    @overload
    def __get__(self, it: Remote[Sync], owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, it: Remote[Async], owner: type) -> Callable[P, Later[T]]: ...
    def __get__(self, it: Remote[Any] | None, owner: type) -> Any:
        if it is None:
            return self
        method = self.later.__get__(it, owner)
        if not it._wire.blocks:
            return method
        return functools.wraps(method)(lambda *args, **named: finish(method(*args, **named)))


class Stream(Remote[Mode], Generic[Mode, T]):
    """Items that arrive one by one, for `for` or `async for`."""

    async def _next(self) -> T | None:
        raise NotImplementedError

    def __iter__(self: Stream[Sync, T]) -> Iterator[T]:
        if not self._wire.blocks:
            raise TypeError("this stream is asynchronous; use `async for`")
        while (item := finish(self._next())) is not None:
            yield item

    async def __aiter__(self: Stream[Async, T]) -> AsyncIterator[T]:
        while (item := await self._next()) is not None:
            yield item

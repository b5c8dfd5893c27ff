"""Many sandboxes on one server."""

from __future__ import annotations

import builtins
import warnings
from collections.abc import Mapping
from typing import Any, Generic, Literal, TypeVar, Unpack

from ._link import Awaited, Blocking, Link, Session, Settings, options_of
from ._modes import Async, Mode, Sync, call
from ._options import Options, wish
from ._sandbox import AsyncSandbox, BaseSandbox, Sandbox
from ._types import Info, read
from ._wire import segment

S = TypeVar("S", bound=BaseSandbox[Any])


class BaseClient(Session[Mode], Generic[Mode, S]):
    """Its options are the defaults of `create`, and a private server's ceiling."""

    _sandbox: type[S]

    def __init__(self, **settings: Unpack[Settings]) -> None:
        self._settings, self._defaults = settings, wish(options_of(settings))
        self._begin()

    async def _open(self) -> None:
        self._join(await Link.open(self._kind, self._settings), "/v1")

    async def _pages(self, route: str, key: str, **query: Any) -> builtins.list[Any]:
        found = []
        while True:
            page = await self._wire.ask("GET", route, **query)
            found += page[key]
            if pods := page.get("unanswered"):
                lacking = f"the list of {key} leaves out {', '.join(pods)}: no answer came"
                warnings.warn(lacking, RuntimeWarning, stacklevel=1)
            if page.get("next") is None:
                return found
            query["after"] = page["next"]

    @call
    async def close(self) -> None:
        """Its sandboxes stay usable until they are closed too."""
        await self._close()

    @call
    async def create(self, **options: Unpack[Options]) -> S:
        assert self._link
        fields = self._link.fit(self._defaults) | wish(options)
        return self._sandbox._existing(
            self._link, await self._wire.ask("POST", "/v1/sandboxes", fields)
        )

    @call
    async def connect(self, id: str) -> S:
        """A sandbox that exists. Closing it leaves it there."""
        info = await self._wire.ask("GET", f"/v1/sandboxes/{segment(id)}")
        assert self._link
        return self._sandbox._existing(self._link, info, owned=False)

    @call
    async def list(
        self,
        *,
        state: Literal["running", "paused"] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> builtins.list[Info]:
        pairs = [f"{key}={value}" for key, value in (metadata or {}).items()]
        rows = await self._pages("/v1/sandboxes", "sandboxes", state=state, metadata=pairs)
        return [read(Info, it) for it in rows]

    @call
    async def snapshots(self) -> builtins.list[str]:
        return [it["name"] for it in await self._pages("/v1/snapshots", "snapshots")]

    @call
    async def remove_snapshot(self, name: str) -> None:
        await self._wire.ask("DELETE", f"/v1/snapshots/{segment(name)}")

    @call
    async def usage(
        self, by: Literal["tenant", "sandbox", "call"] = "sandbox"
    ) -> builtins.list[dict[str, Any]]:
        return await self._pages("/v1/usage", "rows", by=by)


class Client(BaseClient[Sync, Sandbox], Blocking):
    """Makes, finds and lists sandboxes over one pool of connections."""

    _sandbox = Sandbox


class AsyncClient(BaseClient[Async, AsyncSandbox], Awaited):
    """`Client` for asyncio. It is opened by `async with`, or by awaiting it."""

    _sandbox = AsyncSandbox

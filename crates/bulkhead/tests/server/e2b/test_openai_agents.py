"""The E2B sandbox client of the OpenAI Agents SDK, with its defaults."""

import asyncio
import io
from pathlib import Path

import httpx
import pytest
from conftest import LOOP
from world import WITH_URLS, eventually

pytestmark = [pytest.mark.pinned, pytest.mark.async_]


def test_a_session(Sandbox):
    from agents import set_tracing_disabled
    from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
    from agents.sandbox import Manifest
    from agents.sandbox.entries import File

    set_tracing_disabled(True)
    kind, persistence = ("e2b", "tar") if WITH_URLS else ("e2b_code_interpreter", "snapshot")

    async def drive():
        client = E2BSandboxClient()
        options = E2BSandboxClientOptions(
            kind, exposed_ports=(8000,), pause_on_exit=True, workspace_persistence=persistence
        )
        manifest = Manifest(entries={"notes/a.txt": File(content=b"given")})
        session = await client.create(manifest=manifest, options=options)
        async with session:
            done = await session.exec("pwd; cat notes/a.txt; exit 3")
            assert (done.stdout, done.exit_code) == (b"/workspace\ngiven", 3)
            await session.write(Path("b.txt"), io.BytesIO(b"written"))
            assert (await session.read(Path("b.txt"))).read() == b"written"

            saved = await session.persist_workspace()
            await session.exec("rm b.txt")
            await session.hydrate_workspace(saved)
            assert (await session.exec("cat b.txt")).stdout == b"written"

            update = await session.pty_exec_start(
                "python3 -m http.server 8000", tty=True, yield_time_s=0.25
            )
            assert update.exit_code is None
            where = await session.resolve_exposed_port(8000)
            url = f"{'https' if where.tls else 'http'}://{where.host}:{where.port}/b.txt"
            await asyncio.to_thread(eventually, lambda: httpx.get(url).text == "written")
        assert (await Sandbox.inner.get_info(session.state.sandbox_id)).state == "paused"

        resumed = await client.resume(session.state)
        async with resumed:
            assert resumed.state.sandbox_id == session.state.sandbox_id
            assert (await resumed.exec("cat b.txt")).stdout == b"written"

    asyncio.run_coroutine_threadsafe(drive(), LOOP).result()

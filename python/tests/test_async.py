import asyncio
import io

import bulkhead_sandbox as bs
import pytest
from bulkhead_sandbox import AsyncClient, AsyncSandbox, Sandbox


def test_the_calls_are_awaited(tmp_path):
    async def pieces():
        yield b"a"
        yield b"b"

    async def main():
        async with AsyncSandbox() as sandbox, AsyncClient() as client:
            await sandbox.files.write("f", pieces())
            assert [it async for it in await sandbox.files.stream("f")] == [b"ab"]
            await sandbox.files.download("f", tmp_path / "f")
            data = b"x" * 10_000_000
            assert (await sandbox.run("cat", stdin=io.BytesIO(data))).stdout_bytes == data
            assert (await (await sandbox.context()).run("6 * 7")).value == "42"
            async with await sandbox.fork() as fork:
                assert await fork.files.read("f") == (tmp_path / "f").read_bytes()
                assert fork.id in [it.id for it in await client.list()]
            assert fork.id not in [it.id for it in await client.list()]

    asyncio.run(main())


def test_calls_overlap_and_a_cancelled_run_kills_its_command():
    async def main():
        async with AsyncSandbox() as sandbox:
            await sandbox.run("mkfifo pipe")
            read, _ = await asyncio.gather(sandbox.run("cat pipe"), sandbox.run("echo hi >pipe"))
            assert read.stdout == "hi\n"

            started = asyncio.Event()
            run = sandbox.run("echo; exec sleep 602", on_output=lambda _: started.set())
            task = asyncio.create_task(run)
            await started.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            gone = "while pgrep -fx 'sleep 602'; do sleep 0.02; done"
            await sandbox.run(gone, timeout=60, check=True)

    asyncio.run(main())


def test_a_wait_that_timed_out_can_be_made_again():
    async def main():
        async with AsyncSandbox() as sandbox:
            process = await sandbox.start("echo one; read x; echo two", stdin=True)
            async for _ in process:
                break
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(process.wait(), 0.05)
            await process.write("\n")
            assert (await process.wait()).stdout == "one\ntwo\n"

    asyncio.run(main())


def test_a_blocking_sandbox_works_inside_a_running_loop_as_in_a_notebook():
    async def main():
        with Sandbox() as sandbox:
            return sandbox.run("cat", stdin="hi").stdout

    assert asyncio.run(main()) == "hi"


def test_one_that_was_not_opened_says_so():
    with pytest.raises(bs.BulkheadError, match="async with"):
        AsyncSandbox().run("true")

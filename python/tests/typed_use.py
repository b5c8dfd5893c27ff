"""What a user's type checker sees. `scripts/lint` checks this file; nothing runs it."""

from typing import assert_type

import bulkhead_sandbox as bs


@bs.sandboxed(memory="1G")
def double(n: int) -> int:
    return 2 * n


@bs.sandboxed()
async def name() -> str:
    return "a"


def blocking() -> None:
    assert_type(double(1).value, int)
    double("1")  # type: ignore[arg-type]
    bs.Sandbox(memroy=1)  # type: ignore[call-arg]
    with bs.Client() as client, client.create(cpus=1) as sandbox:
        assert_type(sandbox.fork(), bs.Sandbox)
        assert_type(sandbox.run("true"), bs.Result)
        assert_type(sandbox.files.read("a"), bytes)
        assert_type(sandbox.context().run("1"), bs.CodeResult)
        sandbox.run("true", timeuot=1)  # type: ignore[call-arg]
        for output in sandbox.start("true"):
            assert_type(output, bs.Output)


async def awaited() -> None:
    assert_type((await name()).value, str)
    assert_type(await bs.AsyncSandbox(), bs.AsyncSandbox)
    async with bs.AsyncSandbox() as sandbox:
        assert_type(await sandbox.run("true"), bs.Result)
        assert_type(await (await sandbox.start("true")).wait(), bs.Result)
        async for chunk in await sandbox.files.stream("a"):
            assert_type(chunk, bytes)

import asyncio
import json

import pytest
import with_autogen
from autogen_agentchat.agents import AssistantAgent
from autogen_core import CancellationToken, FunctionCall
from autogen_core.code_executor import CodeBlock
from autogen_core.models import CreateResult, RequestUsage
from autogen_ext.models.replay import ReplayChatCompletionClient
from bulkhead_sandbox import Client
from bulkhead_sandbox.autogen import SandboxCodeExecutor, SandboxWorkbench
from conftest import PNG


@pytest.mark.filterwarnings("ignore:No approval function")
def test_the_example_feeds_the_sandboxs_answer_to_the_model():
    model = ReplayChatCompletionClient(
        ["```python\nimport os\nprint(os.getuid())\n```", "TERMINATE"]
    )
    assert asyncio.run(with_autogen.solve(model, "Who are you?")) == "TERMINATE"
    assert model.create_calls[-1]["messages"][-1].content == "1000\n"
    with Client() as client:
        assert client.list() == []


def test_the_executor_stops_at_a_failure_restarts_afresh_and_is_cancelled():
    async def main():
        async with SandboxCodeExecutor() as executor:

            async def run(*blocks, token=None):
                blocks = [CodeBlock(code, language) for language, code in blocks]
                result = await executor.execute_code_blocks(blocks, token or CancellationToken())
                return result.exit_code, result.output

            module = ("sh", "echo 'n = 7' >mine.py")
            use = ("Python", "import mine; print(mine.n); exit(3)")
            assert await run(module, use, ("sh", "echo late")) == (3, "7\n")
            assert await run(("cobol", "")) == (1, "unknown language cobol")
            await executor.restart()
            assert "ModuleNotFoundError" in (await run(use))[1]

            token, sandbox = CancellationToken(), await executor.sandbox()
            task = asyncio.create_task(run(("sh", "sleep 603"), token=token))
            wait = "pgrep -fx 'sleep 603'; do sleep 0.02; done"
            await sandbox.run(f"until {wait}", timeout=60, check=True)
            token.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await sandbox.run(f"while {wait}", timeout=60, check=True)

    asyncio.run(main())


def test_an_assistant_uses_the_workbench_and_a_borrowed_sandbox_stays(sandbox):
    call = FunctionCall("1", json.dumps({"command": "id -u | tee uid"}), "bash")
    turn = CreateResult(
        finish_reason="function_calls", content=[call], usage=RequestUsage(0, 0), cached=False
    )
    abilities = {"function_calling": True, "vision": True, "json_output": False}
    model = ReplayChatCompletionClient(
        [turn], {**abilities, "family": "unknown", "structured_output": False}
    )
    sandbox.files.write("/tmp/a.png", PNG)

    async def main():
        async with SandboxWorkbench(sandbox) as bench:
            result = await AssistantAgent("a", model, workbench=bench).run(task="Who are you?")
            assert result.messages[-1].content.strip() == "1000"
            assert "bash" in [it["name"] for it in model.create_calls[0]["tools"]]
            shown = await bench.call_tool("text_editor", {"command": "view", "path": "/tmp/a.png"})
            assert shown.result[-1].content.image.getpixel((0, 0)) == (255, 0, 0)
            assert (await bench.call_tool("unknown")).is_error

    asyncio.run(main())
    assert sandbox.files.read("uid") == b"1000\n"

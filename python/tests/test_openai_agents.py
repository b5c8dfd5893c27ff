import asyncio

import with_openai_agents
from agents import Agent, Runner, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call
from bulkhead_sandbox.openai_agents import shell_tool, tools
from conftest import PNG
from openai.types.responses import ResponseFunctionShellToolCall

set_tracing_disabled(True)


def scripted(*calls):
    return ScriptedModel([*([call] for call in calls), [assistant_message("Done.")]])


def outputs(model):
    return [item["output"] for item in model.calls[-1].input if "output" in item]


def test_the_example_feeds_the_sandboxs_answer_to_the_model():
    model = scripted(function_call("run_code", {"code": "import os; os.getuid()"}, call_id="1"))
    assert asyncio.run(with_openai_agents.solve(model, "Who are you?")) == "Done."
    assert [it.strip() for it in outputs(model)] == ["1000"]


def test_errors_and_images_reach_the_model(sandbox):
    sandbox.files.write("/tmp/a.png", PNG)
    model = scripted(
        function_call("bash", "{not json", call_id="1"),
        function_call("text_editor", {"command": "view", "path": "/tmp/missing"}, call_id="2"),
        function_call("text_editor", {"command": "view", "path": "/tmp/a.png"}, call_id="3"),
    )
    asyncio.run(Runner.run(Agent("A", model=model, tools=tools(sandbox)), "Look."))
    garbled, missing, shown = outputs(model)
    assert garbled.startswith("Error: ") and missing.startswith("Error: ")
    assert shown[-1]["image_url"].startswith("data:image/png;base64,iVBOR")


def test_the_shell_tool_reports_statuses_and_timeouts(sandbox):
    def shell(id, **action):
        fields = {"type": "shell_call", "status": "completed", "action": action}
        return ResponseFunctionShellToolCall(id=id, call_id=id, **fields)

    model = scripted(
        shell("1", commands=["id -u", "echo no >&2; exit 3"]),
        shell("2", commands=["sleep 60", "touch late"], timeout_ms=100),
    )
    asyncio.run(Runner.run(Agent("A", model=model, tools=[shell_tool(sandbox)]), "Go."))
    (user, failed), (late,) = outputs(model)
    assert (user["stdout"], user["outcome"]) == ("1000\n", {"type": "exit", "exit_code": 0})
    assert (failed["stderr"], failed["outcome"]["exit_code"]) == ("no\n", 3)
    assert late["outcome"] == {"type": "timeout"} and not sandbox.files.exists("late")

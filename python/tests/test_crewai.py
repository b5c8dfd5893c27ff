import asyncio
import json

import with_crewai
from bulkhead_sandbox.crewai import tools
from crewai import BaseLLM
from crewai.tools.tool_failure import ToolFailure


def test_the_example_feeds_the_sandboxs_answers_to_the_model():
    seen = {}

    def bash(id, command):
        function = {"name": "bash", "arguments": json.dumps({"command": command})}
        return [{"id": id, "type": "function", "function": function}]

    count = "id -u >>log; cat log"
    script = iter([bash("1", count), bash("2", "true"), bash("3", count), "Done."])

    class Scripted(BaseLLM):
        def call(self, messages, tools=None, **_):
            seen.update(messages=list(messages), tools=tools)
            return next(script)

        def supports_function_calling(self):
            return True

    assert with_crewai.solve(Scripted(model="scripted"), "Who are you?") == "Done."
    first, _, again = [it["content"].split() for it in seen["messages"] if it["role"] == "tool"]
    assert (first, again) == (["1000"], ["1000", "1000"])
    assert all(it["function"]["parameters"] for it in seen["tools"])


def test_a_tool_runs_either_way_and_reports_a_failure(sandbox):
    [editor] = [it for it in tools(sandbox) if it.name == "text_editor"]
    editor.run(command="create", path="/tmp/a", file_text="one\ntwo\n")
    assert "two" in asyncio.run(editor.arun(command="view", path="/tmp/a", view_range=[2, 2]))
    assert isinstance(editor.run(command="view", path="/tmp/missing"), ToolFailure)

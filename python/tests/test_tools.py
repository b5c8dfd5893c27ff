import base64
from types import SimpleNamespace

import bulkhead_sandbox as bs
import pytest
from bulkhead_sandbox import Sandbox
from conftest import PNG


def use(name, id="toolu_1", toolset=None, **input):
    return {"type": "tool_use", "id": id, "name": name, "input": input, "toolset_name": toolset}


def test_a_models_calls_go_in_and_its_results_come_out(sandbox):
    [bash] = [it for it in sandbox.tools() if it["name"] == "bash"]
    assert bash.keys() == {"name", "description", "input_schema"}
    sandbox.files.write("/tmp/a.png", PNG)
    content = [
        {"type": "text", "text": "Let me look."},
        use("bash", "one", command="cd /tmp"),
        SimpleNamespace(**use("bash", "two", command="pwd")),
        use("str_replace_based_edit_tool", "three", command="view", path="/tmp/a.png"),
    ]
    _, folder, picture = sandbox.tool_results(content)
    assert folder.pop("content")[0]["text"].strip() == "/tmp"
    assert folder == {"type": "tool_result", "tool_use_id": "two", "is_error": False}
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    assert {"type": "image", "source": source} in picture["content"]


def test_a_call_that_is_refused_or_wrong_is_an_error_for_the_model():
    with Sandbox(tools=["text_editor"]) as sandbox:
        assert [it["name"] for it in sandbox.tools()] == ["text_editor"]
        made = use("text_editor", command="create", path="/tmp/a", file_text="a")
        assert not sandbox.tool_result(made)["is_error"]
        for name in ["bash", "text_editor", "unknown", "../pause", "..", ""]:
            assert sandbox.tool_result(use(name))["is_error"], name
        assert sandbox.info().state == "running"
        with pytest.raises(bs.Forbidden):
            sandbox.run("true")
        with pytest.raises(bs.Forbidden):
            sandbox.computer.screenshot()
        sandbox.remove()
        with pytest.raises(bs.NotFound):
            sandbox.tool_result(made)

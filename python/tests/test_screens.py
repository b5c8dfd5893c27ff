"""The desktop and the browser."""

import base64
import re
import struct

import bulkhead_sandbox as bs
import pytest
from bulkhead_sandbox import Sandbox
from conftest import eventually


def size(png):
    assert png.startswith(b"\x89PNG")
    return struct.unpack(">II", png[16:24])


def test_typed_calls_reach_a_real_window(sandbox):
    computer = sandbox.computer
    assert size(computer.screenshot()) == (1280, 800)
    script = "touch ready; cat >typed"
    sandbox.start(
        ["xterm", "-T", "notes", "-geometry", "80x24+0+0", "-e", script], env={"DISPLAY": ":1"}
    ).detach()
    eventually(lambda: sandbox.files.exists("ready"))
    sandbox.run(
        "until xwininfo -name notes | grep -q IsViewable; do sleep 0.05; done",
        env={"DISPLAY": ":1"},
        timeout=60,
        check=True,
    )
    computer.click((100, 100))
    computer.type("grüß")
    computer.key("Return")
    eventually(lambda: sandbox.files.read_text("typed") == "grüß\n")
    computer.scroll((100, 100), "down")
    computer.drag((100, 100), (150, 120))
    assert "150" in computer.act("cursor_position").text
    computer.move((7, 321))
    assert "321" in computer.act("cursor_position").text
    width, height = size(computer.zoom((0, 0), (200, 100)))
    assert width == 2 * height
    with pytest.raises(bs.BulkheadError):
        computer.click((5000, 5000))


def test_the_computer_toolsets_calls_are_answered_until_one_fails():
    def use(name, **input):
        return {
            "type": "tool_use",
            "id": name,
            "name": name,
            "input": input,
            "toolset_name": "computer",
        }

    with Sandbox(screen="1024x768") as sandbox:
        shot, failed, skipped = sandbox.tool_results(
            [use("screenshot"), use("key"), use("screenshot")]
        )
    assert size(base64.b64decode(shot["content"][-1]["source"]["data"])) == (1024, 768)
    assert (shot["toolset_name"], shot["content"][-1]["type"]) == ("computer", "image")
    assert failed["is_error"] and skipped["is_error"]
    assert skipped["content"][0]["text"].startswith("Not executed")


@pytest.mark.usefixtures("no_server")
def test_the_browser_fills_in_a_form():
    with Sandbox(flags=["--profile=browser", "--cpus=none"]) as sandbox:
        form = "<form action=done.html><input name=q aria-label=Query><button>Go</button></form>"
        sandbox.files.write("index.html", form)
        sandbox.files.write(
            "done.html", "<script>document.write('got ' + location.search)</script>"
        )
        next(iter(sandbox.start("exec python3 -um http.server 8000")))
        browser = sandbox.browser
        browser.navigate("http://localhost:8000/")
        page = browser.snapshot()
        field, button = (re.search(rf'"{name}".*ref=(\w+)', page)[1] for name in ["Query", "Go"])
        browser.type(field, "hello")
        browser.click(button)
        eventually(lambda: "got ?q=hello" in browser.snapshot())
        assert min(size(browser.screenshot())) > 100

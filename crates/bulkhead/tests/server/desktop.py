"""A computer-use loop with a scripted model. Each call and result must fit the SDK's own types."""

import base64
import io
import json
import sys
import time
from typing import get_args
from urllib.request import Request, urlopen

from anthropic import types
from PIL import Image
from pydantic import ConfigDict, TypeAdapter

SANDBOX, KEY = sys.argv[1:]
TEXT = 'Grüße, 世界 & "all"\n'
CALL = TypeAdapter(types.ComputerToolUseBlock)
RESULT = TypeAdapter(list[types.ToolResultBlockParam], config=ConfigDict(extra="forbid"))


def api(path, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = Request(SANDBOX + path, data, {"Authorization": f"Bearer {KEY}"})
    with urlopen(request) as response:
        return json.load(response)


def answer(tool, input, **more):
    result = {
        "type": "tool_result",
        "tool_use_id": "toolu_1",
        **api(f"/tools/{tool}", input),
        **more,
    }
    [checked] = RESULT.validate_python([result])
    assert list(checked["content"]) == result["content"]
    return result


def act(name, **input):
    """Calls a member of the toolset."""
    block = {"type": "tool_use", "id": "toolu_1", "name": name, "input": input}
    call = CALL.validate_python(block | {"toolset_name": "computer", "caller": {"type": "direct"}})
    input = {"action": call.name, **call.input.to_dict()}
    result = answer(call.toolset_name, input, toolset_name=call.toolset_name)
    assert not result["is_error"], result
    return result["content"][0]


def look(name="screenshot", **input):
    return Image.open(io.BytesIO(base64.b64decode(act(name, **input)["source"]["data"])))


def until(what, attempt):
    end = time.monotonic() + 120
    while not (found := attempt()):
        assert time.monotonic() < end, f"gave up waiting until {what}"
    return found


def terminal():
    """Clicks the taskbar's first button, which may not be there yet."""
    act("left_click", coordinate=[25, 758])
    act("wait", duration=1)
    return not answer("bash", {"command": "pgrep -x xterm"})["is_error"]


[schema] = [tool["schema"] for tool in api("/tools")["tools"] if tool["name"] == "computer"]
assert set(schema["properties"]["action"]["enum"]) == set(get_args(types.ComputerMemberName))
for member in get_args(types.ComputerMemberInput):
    assert set(member.model_fields) <= set(schema["properties"]), member

assert look().size == (schema["x-display"]["width"], schema["x-display"]["height"]) == (1366, 768)
until("the taskbar has started a terminal", terminal)
until("its window is there", lambda: look().getpixel((200, 150)) == (255, 255, 255))
answer("bash", {"command": "kill $(pgrep -x xterm)"})
answer("bash", {"command": "xterm -T note -bg yellow -geometry +900+400 -e 'cat >/tmp/note.txt' &"})
until("the window is there", lambda: look().getpixel((800, 450)) == (255, 255, 0))
act("left_click", coordinate=[800, 450])
assert act("cursor_position")["text"] == "X=800,Y=450"
act("type", text=TEXT)
assert (255, 255, 0) in {
    colour for _, colour in look("zoom", region=[640, 280, 900, 340]).getcolors(1 << 20)
}
# The tool's earlier versions have the action in the input, which goes in as it is.
assert not answer("computer", {"action": "key", "text": "ctrl+d"})["is_error"]
assert answer("computer", {"action": "left_click", "coordinate": [5000, 1]})["is_error"]
view = {"command": "view", "path": "/tmp/note.txt"}
until("it is saved", lambda: TEXT.strip() in str(answer("str_replace_based_edit_tool", view)))

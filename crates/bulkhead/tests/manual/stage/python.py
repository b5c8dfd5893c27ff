import atexit
from types import SimpleNamespace

from bulkhead_sandbox import Sandbox

sandbox = Sandbox(flags=["--profile", "dev"])
atexit.register(sandbox.remove)
sandbox.files.write("Makefile", "test:\n\ttrue\n")


def model(messages, **_):
    """Calls a tool, and then checks its result."""
    if messages:
        assert "42" in str(messages[-1]["content"])
    call = {"type": "tool_use", "id": "1", "name": "bash", "input": {"command": "echo $((6 * 7))"}}
    return SimpleNamespace(content=[] if messages else [call])


claude, MODEL, messages = SimpleNamespace(messages=SimpleNamespace(create=model)), "scripted", []

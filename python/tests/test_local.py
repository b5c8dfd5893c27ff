"""With only the binary."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import bulkhead_sandbox as bs
import pytest
from bulkhead_sandbox import AsyncSandbox, Client, Sandbox
from conftest import bulkhead, eventually

pytestmark = pytest.mark.usefixtures("no_server")


def command_lines():
    for process in Path("/proc").glob("[0-9]*"):
        try:
            yield process.name, (process / "cmdline").read_bytes()
        except OSError:
            pass


def test_its_arguments_are_the_ceiling_and_a_fork_outlives_its_parent(monkeypatch):
    monkeypatch.setenv("KEY", "the value")
    marker = f"variable-{os.getpid()}"
    options = {"memory": "2G", "cpus": 1, "secrets": ["KEY@api.test"], "env": {"A": marker}}
    with Sandbox(**options) as sandbox:
        assert sandbox.info().grants["memory_bytes"] == 2 << 30
        handle, variable = sandbox.run("echo $KEY $A").stdout.split()
        assert "value" not in handle and variable == marker
        assert not any(marker.encode() in line for _, line in command_lines())
        assert sandbox.info().expires_ms is None
        with pytest.raises(bs.BulkheadError, match="bulkhead serve"):
            sandbox.detach()
        fork = sandbox.fork()
    with fork:
        assert fork.run("true").ok
    assert bulkhead("ls", "-q") == ""


def test_a_clients_sandboxes_share_its_ceiling_and_snapshots():
    with Client(memory="512M", flags=["--cpus", "none"]) as client:
        with client.create() as first:
            first.files.write("a", "1")
            first.snapshot("one")
        with client.create(snapshot="one", memory="256M") as second:
            assert second.files.read("a") == b"1"
        with pytest.raises(bs.Forbidden):
            client.create(memory="1G")
    assert "one" not in bulkhead("snapshots", "ls")


def test_two_private_servers_run_side_by_side():
    async def one(word):
        async with AsyncSandbox() as sandbox, AsyncSandbox() as other:
            await other.close()
            return (await sandbox.run(["echo", word])).stdout

    async def main():
        return await asyncio.gather(one("a"), one("b"))

    assert asyncio.run(main()) == ["a\n", "b\n"]


def test_nothing_is_left_after_a_kill_even_if_a_fork_of_python_lives_on(no_server):
    nap = f"sleep 600.{os.getpid()}"
    program = f"""
import os, sys
from bulkhead_sandbox import Sandbox
sandbox = Sandbox()
sandbox.start("exec {nap}")
if os.fork():
    print(sandbox._link.server._process.pid, flush=True)
sys.stdin.read()
os._exit(0)
"""
    napping = lambda: any(
        it == nap.replace(" ", "\0").encode() + b"\0" for _, it in command_lines()
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as python:
        server = python.stdout.readline().strip()
        eventually(napping)
        assert bulkhead("ls", "-q") != ""
        python.send_signal(signal.SIGKILL)
        eventually(lambda: not dict(command_lines()).get(server))
        eventually(lambda: not napping())
    assert bulkhead("ls", "-q") == ""
    assert list(no_server.glob("store/layers/*")) == []


def test_a_server_that_cannot_start_says_why(monkeypatch):
    with pytest.raises(bs.Unreachable, match="--allow"):
        Sandbox(allow=["not a host"])
    with pytest.raises(bs.BulkheadError, match="token needs a server"):
        Sandbox(token="e2b_00")
    monkeypatch.setenv("BULKHEAD_BINARY", "/missing/bulkhead")
    with pytest.raises(bs.Unreachable, match="cannot find `/missing/bulkhead`"):
        Sandbox()

import e2b
import httpx
import pytest
from conftest import IS_ASYNC
from world import eventually


def test_output_status_and_settings(box):
    out, err = [], []
    done = box.commands.run(
        "echo $A é; pwd; echo oops >&2",
        envs={"A": "1"},
        cwd="/tmp",
        user="user",
        on_stdout=out.append,
        on_stderr=err.append,
    )
    assert (done.stdout, done.stderr, done.exit_code) == ("1 é\n/tmp\n", "oops\n", 0)
    assert ("".join(out), "".join(err)) == (done.stdout, done.stderr)
    assert box.commands.run("pwd", cwd="~").stdout == "/home/user\n"
    assert len(box.commands.run("seq 500000").stdout.split()) == 500_000
    assert box.commands.run("cat").stdout == ""
    with pytest.raises(e2b.CommandExitException) as failure:
        box.commands.run("echo why >&2; exit 7")
    assert (failure.value.exit_code, failure.value.stderr) == (7, "why\n")
    with pytest.raises(e2b.InvalidArgumentException, match="/nowhere"):
        box.commands.run("true", cwd="/nowhere")


def test_root_is_refused(box):
    for call in (box.commands.run, box.files.read, box.files.list):
        with pytest.raises(e2b.InvalidArgumentException, match="only.*`user`"):
            call("id", user="root")


def test_a_timeout_ends_the_command(box):
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 300", timeout=1)
    eventually(lambda: box.commands.list() == [])


def test_stdin(box):
    job = box.commands.run("wc -c", background=True, stdin=True)
    box.commands.send_stdin(job.pid, "x" * 300_000)
    box.commands.close_stdin(job.pid)
    assert job.wait().stdout == "300000\n"
    with pytest.raises(e2b.NotFoundException):
        box.commands.send_stdin(99999, "x")


@pytest.mark.current
@pytest.mark.sync
def test_streamed_stdin(box):
    job = box.commands.run("head -n 2", background=True, stdin=True)
    box.commands.stream_input(job.pid, ["a\n", b"b", "\n"])
    assert job.wait().stdout == "a\nb\n"


def test_a_background_command_is_listed_and_streams_after_a_reconnect(Sandbox, box):
    script = "until [ -e go ]; do seq 20000; sleep 0.05; done >&2; touch went; read l; echo end $l"
    job = box.commands.run(script, background=True, stdin=True, timeout=0, envs={"A": "1"})
    job.disconnect()
    # With no client, its output must not block it.
    box.commands.run("sleep 0.5; touch go")
    eventually(lambda: box.files.exists("went"))
    box = Sandbox.connect(box.sandbox_id)
    [found] = box.commands.list()
    assert (found.pid, found.cmd, found.envs) == (job.pid, "/bin/bash", {"A": "1"})
    first, second = box.commands.connect(job.pid), box.commands.connect(job.pid)
    box.commands.send_stdin(job.pid, "now\n")
    assert (first.wait().stdout, second.wait().stdout) == ("end now\n", "end now\n")
    with pytest.raises(e2b.NotFoundException):
        box.commands.connect(99999)


def test_kill(box):
    job = box.commands.run("sleep 300", background=True)
    assert box.commands.run(f"kill -0 {job.pid} && echo seen").stdout == "seen\n"
    assert job.kill()
    with pytest.raises(e2b.CommandExitException) as failure:
        job.wait()
    assert failure.value.exit_code == -1 and failure.value.error.startswith("signal: killed")
    assert not box.commands.kill(job.pid)


def test_a_signal_that_can_be_caught(box):
    """The protocol has SIGTERM too, though the SDKs have no call for it."""
    script = "trap 'echo caught; exit 0' TERM; touch ready; while :; do sleep 0.1; done"
    job = box.commands.run(script, background=True)
    eventually(lambda: box.files.exists("ready"))

    def send(signal):
        return httpx.post(
            f"{box.envd_api_url}/process.Process/SendSignal",
            headers={"x-access-token": box._envd_access_token},
            json={"process": {"pid": job.pid}, "signal": signal},
        ).json()

    assert (send("SIGNAL_UNSPECIFIED")["code"], send("SIGNAL_SIGTERM")) == ("invalid_argument", {})
    assert job.wait().stdout == "caught\n"


@pytest.mark.once
def test_git(box):
    box.git.init("project")
    box.files.write("project/file", "x")
    box.git.add("project")
    box.git.commit("project", "first", author_name="A", author_email="a@example.com")
    assert box.git.status("project").is_clean


def test_a_terminal(box):
    seen = []
    listening = {"on_data": seen.append} if IS_ASYNC else {}
    shell = box.pty.create(e2b.PtySize(rows=24, cols=80), envs={"A": "b"}, **listening)
    box.pty.send_stdin(shell.pid, b"stty size >size; echo $TERM-$A\n")
    eventually(lambda: box.files.exists("size") and box.files.read("size") == "24 80\n")
    box.pty.resize(shell.pid, e2b.PtySize(rows=50, cols=132))
    again = box.pty.connect(shell.pid, **({"on_data": lambda _: None} if IS_ASYNC else {}))
    box.pty.send_stdin(shell.pid, b"stty size; exit\n")
    shell.wait(**({} if IS_ASYNC else {"on_pty": seen.append}))
    assert b"xterm-256color-b\r\n" in b"".join(seen) and b"50 132\r\n" in b"".join(seen)
    assert again.wait().exit_code == 0

    other = box.pty.create(e2b.PtySize(rows=24, cols=80), **listening)
    assert box.pty.kill(other.pid)
    eventually(lambda: box.commands.list() == [])

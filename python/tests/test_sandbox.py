import hashlib
import io
import signal
import subprocess
import tracemalloc
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import bulkhead_sandbox as bs
import pytest
from bulkhead_sandbox import Client, Sandbox
from conftest import bulkhead, eventually, serving


def test_a_command_gives_its_output_status_and_usage(sandbox):
    result = sandbox.run("echo $A; pwd >&2; exit 3", env={"A": "é"}, cwd="/tmp")
    assert (result.stdout, result.stderr, result.exit_code) == ("é\n", "/tmp\n", 3)
    assert result.usage.wall_seconds > 0
    assert sandbox.run(["printf", "%s\\377", "$A; b"]).stdout_bytes == b"$A; b\xff"
    assert sandbox.run("sleep 60", timeout=0.1).reason == "timeout"


def test_a_checked_failure_raises_and_cannot_drive_a_terminal(sandbox):
    with pytest.raises(bs.CommandFailed, match=r"(?s)status 2 .*\\x1b\[2J") as failure:
        sandbox.run(r"printf '\033[2J' >&2; exit 2", check=True)
    assert failure.value.result.stderr == "\x1b[2J"


def test_input_larger_than_every_buffer_comes_back_or_is_left_unread(sandbox):
    data = bytes(range(256)) * 50_000
    assert sandbox.run("cat", stdin=data).stdout_bytes == data
    assert sandbox.run("head -c 3", stdin=io.BytesIO(data)).stdout_bytes == data[:3]
    assert sandbox.run("wc -c", stdin="").stdout == "0\n"


def test_input_that_fails_to_be_read_is_an_error_and_not_a_short_input(sandbox):
    def broken():
        yield b"half"
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone"):
        sandbox.run("cat", stdin=broken())


def test_output_streams_while_the_command_runs_and_characters_stay_whole(sandbox):
    process = sandbox.start(r"printf 'a\303'; read x; printf '\251%s' $x", stdin=True)
    assert next(iter(process)).text == "a"
    process.write("b\n", close=True)
    assert "".join(output.text for output in process) == "éb"
    assert process.wait().stdout == "aéb"


def test_a_flood_is_cut_in_the_result_but_not_in_the_stream(sandbox, monkeypatch):
    monkeypatch.setattr("bulkhead_sandbox._process.KEPT_BYTES", 1000)
    sizes = []
    result = sandbox.run(
        "head -c 300000 /dev/zero", on_output=lambda it: sizes.append(len(it.data))
    )
    assert (len(result.stdout), result.truncated, sum(sizes)) == (1000, True, 300000)


def test_a_background_command_is_found_by_another_client_and_signalled(sandbox):
    first = sandbox.start("trap 'echo bye; exit 9' TERM; echo ready; sleep 600 & wait")
    next(iter(first))
    first.detach()
    with Client() as client, client.connect(sandbox.id) as same:
        assert first.pid in [it["pid"] for it in same.processes()]
        again = same.attach(first.pid)
        again.kill(signal.SIGTERM)
        result = again.wait()
    assert result.exit_code == 9 and result.stdout.endswith("bye\n")
    assert sandbox.run("true").ok


def test_an_interrupted_run_kills_its_command(sandbox):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sandbox.run("echo; sleep 601", on_output=interrupt)
    eventually(lambda: not sandbox.run(["pgrep", "-fx", "sleep 601"]).ok)


def test_a_terminal_has_a_size(sandbox):
    process = sandbox.start("read x; stty size", terminal=(80, 24))
    process.resize(100, 30)
    process.write("\n")
    assert "30 100" in process.wait().stdout


def test_threads_share_a_sandbox(sandbox):
    with ThreadPoolExecutor(8) as pool:
        outputs = pool.map(lambda n: sandbox.run(f"printf {n}").stdout, range(16))
        assert list(outputs) == [str(n) for n in range(16)]


def test_files_are_written_listed_moved_and_removed(sandbox):
    files, name = sandbox.files, "new/a b&c#é?.txt"
    files.write(name, "text")
    assert sandbox.run(["cat", name]).stdout == files.read_text(name) == "text"
    files.mkdir("other")
    files.move(name, "other/b")
    assert [(it.name, it.kind, it.size) for it in files.list("other")] == [("b", "file", 4)]
    assert (files.exists(name), files.exists("other/b")) == (False, True)
    with pytest.raises(bs.BulkheadError, match="more than 3 bytes"):
        files.read("other/b", limit=3)
    files.remove("other")
    with pytest.raises(bs.NotFound):
        files.stat("other")


def test_a_large_file_streams_each_way_in_little_memory(sandbox, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    source.write_bytes(b"no line end" * 3_000_000)
    tracemalloc.start()
    sandbox.files.upload(source, "large")
    sandbox.files.download("large", copy)
    digest = hashlib.sha256()
    for chunk in sandbox.files.stream("large"):
        digest.update(chunk)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 << 20
    with pytest.raises(bs.NotFound):
        sandbox.files.download("missing", copy)
    assert copy.read_bytes() == source.read_bytes()
    assert digest.digest() == hashlib.sha256(source.read_bytes()).digest()
    assert sorted(it.name for it in tmp_path.iterdir()) == ["copy", "source"]


def test_code_keeps_its_variables_in_its_own_context(sandbox):
    assert sandbox.run_code("x = 20; print('set')").stdout == "set\n"
    assert sandbox.run_code("x + 22").value == "42"
    other = sandbox.context()
    assert other.run("x").error.name == "NameError"
    rich = other.run("class A:\n def _repr_html_(self): return '<b>'\ndisplay(A()); A()")
    assert [it["text/html"] for it in rich.displays] == ["<b>", "<b>"]
    loop = "import time\nprint(y := 7, flush=True)\ntime.sleep(600)"
    first = iter([other.interrupt])
    assert other.run(loop, on_output=lambda _: next(first, int)()).reason == "interrupted"
    assert other.run("y").value == "7"
    assert other.id in [it.id for it in sandbox.contexts()]
    other.restart()
    assert other.run("y").error.name == "NameError"
    other.close()
    assert other.id not in [it.id for it in sandbox.contexts()]
    assert sandbox.run_code("echo $((6 * 7))", "bash").stdout == "42\n"


def test_snapshots_and_forks_have_files_of_their_own(sandbox):
    sandbox.files.write("a", "1")
    sandbox.snapshot("one")
    sandbox.files.write("a", "2")
    with sandbox.fork() as fork, Sandbox(snapshot="one") as made:
        fork.run("printf 3 >>a")
        assert [it.files.read("a") for it in (made, sandbox, fork)] == [b"1", b"2", b"23"]
    sandbox.restore("one")
    assert sandbox.files.read("a") == b"1"
    with Client() as client:
        assert client.snapshots() == ["one"]
        client.remove_snapshot("one")
        assert client.snapshots() == []


def test_a_paused_sandbox_refuses_commands_until_it_resumes(sandbox):
    sandbox.pause()
    assert sandbox.info().state == "paused"
    with pytest.raises(bs.Conflict):
        sandbox.run("true")
    sandbox.resume()
    assert sandbox.run("true").ok


def test_a_port_is_reached_from_outside(sandbox, server):
    sandbox.files.write("index.html", "hello")
    process = sandbox.start("exec python3 -um http.server 8000")
    next(iter(process))
    port = sandbox.port(8000)
    request = urllib.request.Request(server, headers=port.headers)
    assert urllib.request.urlopen(request).read() == b"hello"
    assert port.token not in repr(port)


def test_usage_rules_and_the_audit_log_tell_what_happened(sandbox):
    sandbox.run("getent hosts unlisted.test; head -c 50000000 /dev/zero | md5sum")
    [denial, *_] = [it for it in sandbox.audit() if it.get("host") == "unlisted.test"]
    assert denial["decision"]["allowed"] is False
    assert sandbox.usage().cpu_seconds > 0 and sandbox.stats()["cpu_ms"] > 0
    assert sandbox.rules(deny="granted.test")["deny"] == sandbox.rules()["deny"] != []
    with pytest.raises(bs.Forbidden):
        sandbox.rules(allow="unlisted.test")


def test_a_client_lists_and_a_detached_sandbox_stays():
    with Client(metadata={"job": "a&b=c"}) as client:
        with client.create(lifetime=600) as kept, client.create(metadata={}) as gone:
            id, before = kept.detach(), kept.info().expires_ms
            kept.set_lifetime(1200)
            kept.run("true")
        [listed] = client.list(metadata={"job": "a&b=c"})
        assert listed.id == id and listed.expires_ms > before
        assert id in [row["sandbox"] for row in client.usage()]
        with client.connect(id) as found:
            found.remove()
        with pytest.raises(bs.NotFound):
            client.connect(gone.id)
    with pytest.raises(bs.BulkheadError, match="was closed"):
        gone.run("true")


def test_a_client_can_ask_for_less_and_not_for_more():
    with Sandbox(memory="0.25 GiB", allow="granted.test", env={"A": "b"}) as less:
        assert less.info().grants["memory_bytes"] == 256 << 20
        assert less.run("echo $A").stdout == "b\n"
    for more in [{"memory": "2G"}, {"allow": ["other.test"]}, {"gpu": True}]:
        with pytest.raises(bs.Forbidden):
            Sandbox(**more)


@pytest.mark.parametrize(
    ("settings", "error", "text"),
    [
        ({"memroy": 1}, TypeError, "no option `memroy`"),
        ({"memory": "lots"}, ValueError, "like 512M"),
        ({"lifetime": -1}, ValueError, "positive"),
        ({"token": "e2b_00"}, bs.Unauthorized, "token"),
        ({"token": "a\nb"}, bs.BulkheadError, "needs a token"),
        ({"url": "localhost:1"}, bs.BulkheadError, "not a server's URL"),
        ({"flags": ["--gpu"]}, bs.BulkheadError, "private server"),
    ],
)
def test_a_mistake_is_named(settings, error, text):
    with pytest.raises(error, match=text):
        Sandbox(**settings)


def test_a_call_over_the_rate_is_tried_again_and_one_over_a_quota_is_not():
    token = bulkhead("token", "create", "slow", "--rate=1", "--max-sandboxes=1")
    with Sandbox(token=token) as sandbox:
        assert [sandbox.info().id for _ in range(2)] == [sandbox.id] * 2
        with pytest.raises(bs.Busy) as failure:
            Sandbox(token=token)
        assert failure.value.code == "quota"


def test_tls_is_verified_and_a_server_that_has_gone_is_unreachable(no_server, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subprocess.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        f"-addext subjectAltName=IP:127.0.0.1 -out {cert} -keyout {key}".split(),
        check=True,
    )
    token = bulkhead("token", "create", "tls")
    with serving("--cpus=none", f"--tls-cert={cert}", f"--tls-key={key}") as url:
        with pytest.raises(bs.Unreachable, match="CERTIFICATE_VERIFY_FAILED"):
            Sandbox(url=url, token=token)
        with Sandbox(url=url, token=token, ca=cert) as sandbox:
            assert sandbox.run("true").ok
    with pytest.raises(bs.Unreachable, match=url):
        Sandbox(url=url, token=token, ca=cert)

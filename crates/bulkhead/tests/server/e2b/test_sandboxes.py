import contextlib
import datetime
import os
import subprocess

import e2b
import httpx
import pytest
import world
from conftest import IS_PINNED
from e2b import SandboxQuery, SandboxState
from world import eventually

SERVE = "python3 -m http.server 8000 --bind 127.0.0.1"


def listed(Sandbox, **query):
    return [it.sandbox_id for it in Sandbox.list(query=SandboxQuery(**query)).next_items()]


def page(box, **headers):
    scheme = "http" if world.WITH_URLS else "https"
    return httpx.get(f"{scheme}://{box.get_host(8000)}/page.txt", headers=headers, timeout=60)


def reaches(box):
    script = "for it in one two three; do curl -fs http://$it.test >/dev/null && echo $it; done; :"
    return box.commands.run(script).stdout.split()


def test_create_connect_and_kill(Sandbox):
    box = Sandbox.create(timeout=600, metadata={"job": "a b&c"}, envs={"COLOUR": "red"})
    info = box.get_info()
    assert (info.sandbox_id, info.state) == (box.sandbox_id, SandboxState.RUNNING)
    assert (info.metadata, info.template_id) == ({"job": "a b&c"}, "code-interpreter-v1")
    assert 599 < (info.end_at - info.started_at).total_seconds() < 630
    assert info.memory_mb == world.MEMORY_MB and info.cpu_count >= 1

    again = Sandbox.connect(box.sandbox_id)
    said = again.commands.run("echo $COLOUR $(whoami) $HOME $PWD").stdout
    assert said == "red user /home/user /home/user\n"
    assert box.get_info().end_at == info.end_at, "connecting never shortens a timeout"

    assert box.is_running() and box.kill()
    assert not box.is_running() and not box.kill()
    for call in (box.get_info, box.get_metrics, box.pause, box.connect, lambda: box.set_timeout(9)):
        with pytest.raises(e2b.SandboxNotFoundException):
            call()
    for call in (box.commands.run, box.files.read, box.files.list, box.run_code):
        with pytest.raises(e2b.TimeoutException, match="was not found"):
            call("pwd")


def test_list_pages_and_filters(Sandbox):
    ids = [Sandbox.create(metadata={"n": str(n), "k y": "é=&%20"}).sandbox_id for n in range(3)]
    Sandbox.pause(ids[0])
    pages, found = Sandbox.list(limit=2), []
    while pages.has_next:
        found.append([it.sandbox_id for it in pages.next_items()])
    assert found == [[ids[2], ids[1]], [ids[0]]]
    assert listed(Sandbox, metadata={"n": "1", "k y": "é=&%20"}) == [ids[1]]
    assert listed(Sandbox, metadata={"n": "7"}) == []
    assert listed(Sandbox, state=[SandboxState.PAUSED]) == [ids[0]]
    assert listed(Sandbox, state=[SandboxState.RUNNING]) == [ids[2], ids[1]]
    if not IS_PINNED:
        assert [it.sandbox_id for it in Sandbox.list(order="asc").next_items()] == ids
        assert (listed(Sandbox, template="base"), listed(Sandbox, template="x")) == ([], [])
        later = datetime.datetime.now() + datetime.timedelta(hours=1)
        assert listed(Sandbox, started_after=later) == []


def test_a_timeout_kills_unless_it_is_moved(Sandbox):
    short, long = Sandbox.create(), Sandbox.create(timeout=60)
    long.set_timeout(900)
    info = long.get_info()
    assert (info.end_at - info.started_at).total_seconds() > 899
    running = short.commands.run("sleep 300", background=True, timeout=0)
    short.set_timeout(1)
    with pytest.raises(e2b.TimeoutException):
        running.wait()
    eventually(lambda: listed(Sandbox) == [long.sandbox_id])


def test_five_rounds_of_write_pause_and_resume(Sandbox):
    box = Sandbox.create(
        envs={"KEPT": "yes"},
        metadata={"a": "b"},
        network={"deny_out": ["two.test"]},
        lifecycle={"on_timeout": "pause"},
    )
    job = box.commands.run("sleep 300", background=True, timeout=0)
    job.disconnect()
    box.run_code("total = 0")
    contents = [os.urandom(100_000) for _ in range(5)]
    for turn, data in enumerate(contents):
        box.files.write(f"file{turn}", data)
        box.run_code("total += 1")
        if turn == 2:
            box.set_timeout(1)
            eventually(lambda: listed(Sandbox, state=[SandboxState.PAUSED]))
        else:
            assert box.pause()
        assert not box.pause() and not box.is_running()
        with pytest.raises(e2b.TimeoutException, match="paused"):
            box.commands.run("true")
        box = Sandbox.connect(box.sandbox_id)
    assert [box.files.read(f"file{it}", format="bytes") for it in range(5)] == contents
    assert (box.run_code("total").text, box.commands.list()[0].pid) == ("5", job.pid)
    info = box.get_info()
    assert (info.metadata, info.lifecycle["on_timeout"]) == ({"a": "b"}, "pause")
    assert (box.commands.run("echo $KEPT").stdout, reaches(box)) == ("yes\n", ["one"])


def test_a_pause_without_memory_keeps_only_the_files(box):
    box.commands.run("echo kept >file")
    box.commands.run("sleep 300", background=True, timeout=0).disconnect()
    assert box.pause(keep_memory=False)
    assert box.get_info().state == SandboxState.PAUSED
    box.connect()
    assert (box.files.read("file"), box.commands.list()) == ("kept\n", [])


@pytest.mark.current
def test_reboots_and_retention(Sandbox):
    box = Sandbox.create(lifecycle={"on_timeout": {"action": "pause", "mode": "filesystem"}})
    box.run_code("x = 1")
    box.set_timeout(1)
    eventually(lambda: listed(Sandbox, state=[SandboxState.PAUSED]))
    assert box.connect().run_code("x").error.name == "NameError"
    box.run_code("x = 1")
    box.pause()
    assert box.connect(on_resume="reboot").run_code("x").error.name == "NameError"
    box.set_paused_retention(1)
    assert box.get_info().lifecycle["paused_retention"] == 1
    box.pause()
    eventually(lambda: listed(Sandbox) == [])


def test_auto_resume(Sandbox):
    box = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    box.files.write("page.txt", "hello")
    box.commands.run(SERVE, background=True, timeout=0).disconnect()
    eventually(lambda: page(box).status_code == 200)
    for call in (lambda: box.files.read("page.txt"), lambda: page(box).text):
        assert box.pause()
        assert (call(), box.get_info().state) == ("hello", SandboxState.RUNNING)


def test_a_restart_with_one_running_and_one_paused(Sandbox, server):
    running, paused = Sandbox.create(envs={"A": "1"}), Sandbox.create()
    for box in (running, paused):
        box.files.write("mine", box.sandbox_id)
    job = running.commands.run("read line; echo got $line", background=True, stdin=True, timeout=0)
    job.disconnect()
    running.run_code("import os")
    paused.pause()
    server.kill()
    server.start()

    def retried(call, *args):
        """The older SDK learns only by using it that a pooled connection led to the old server."""
        with contextlib.suppress(Exception):
            return call(*args)
        return call(*args)

    states = [retried(box.get_info).state for box in (running, paused)]
    assert states == [SandboxState.RUNNING, SandboxState.PAUSED]
    paused.connect()
    for box in (running, paused):
        assert retried(box.commands.run, "cat mine").stdout == box.sandbox_id
    assert [(it.pid, it.args[-1]) for it in running.commands.list()] == [
        (job.pid, "read line; echo got $line")
    ]
    again = running.commands.connect(job.pid)
    running.commands.send_stdin(job.pid, "it\n")
    assert again.wait().stdout == "got it\n"
    assert retried(running.run_code, "os.environ['A']").text == "1"


def test_metrics(box):
    box.files.write("large", b"x" * (1 << 20))
    box.commands.run("yes >/dev/null", background=True, timeout=0).disconnect()

    def is_fresh(sample):
        return sample.cpu_used_pct > 0 and sample.disk_used >= 1 << 20

    sample = eventually(lambda: list(filter(is_fresh, box.get_metrics())))[-1]
    assert 0 < sample.mem_used < sample.mem_total == world.MEMORY_MB << 20
    assert sample.disk_used < sample.disk_total
    assert box.get_metrics(end=datetime.datetime(2020, 1, 1)) == []


def test_get_host(Sandbox):
    public = Sandbox.create()
    private = Sandbox.create(network={"allow_public_traffic": False})
    assert public.get_host(8000).startswith(f"8000-{public.sandbox_id}.{world.DOMAIN}")
    assert page(public).status_code == 502
    for box in (public, private):
        box.files.write("page.txt", box.sandbox_id)
        box.commands.run(SERVE, background=True, timeout=0).disconnect()
    eventually(lambda: page(public).text == public.sandbox_id)
    own = {"e2b-traffic-access-token": private.traffic_access_token}
    eventually(lambda: page(private, **own).text == private.sandbox_id)
    for headers in ({}, {"e2b-traffic-access-token": public.traffic_access_token}):
        assert page(private, **headers).status_code in (401, 403, 404)


def test_network_settings_stay_within_the_ceiling(Sandbox):
    assert reaches(Sandbox.create()) == ["one", "two"]
    assert reaches(Sandbox.create(allow_internet_access=True)) == ["one", "two"]
    assert reaches(Sandbox.create(network={"allow_out": [e2b.ALL_TRAFFIC]})) == ["one", "two"]
    closed = Sandbox.create(allow_internet_access=False)
    assert (reaches(closed), closed.get_info().allow_internet_access) == ([], False)
    closed.update_network({"allow_internet_access": True})
    assert reaches(closed) == ["one", "two"]

    only = {"deny_out": [e2b.ALL_TRAFFIC], "allow_out": ["two.test"]}
    box = Sandbox.create(network=only)
    assert (reaches(box), box.get_info().network["allow_out"]) == (["two"], ["two.test"])
    box.update_network({"deny_out": ["two.test"]})
    assert reaches(box) == ["one"]
    beyond = {**only, "allow_out": ["three.test"]}
    for call in (lambda: Sandbox.create(network=beyond), lambda: box.update_network(beyond)):
        with pytest.raises(e2b.SandboxException, match="403.*three.test"):
            call()
    assert reaches(box) == ["one"]
    box.update_network({"allow_internet_access": False})
    assert reaches(box) == []


def test_what_cannot_be_honoured_is_refused(Sandbox):
    rules = {"one.test": [{"transform": {"headers": {"a": "b"}}}]}
    for name, options in {
        "rules": {"network": {"allow_out": ["one.test"], "rules": rules}},
        "maskRequestHost": {"network": {"mask_request_host": "x.test"}},
        "volumeMounts": {"volume_mounts": {"/data": "name"}},
        "mcp": {"template": "base", "mcp": {"github": {}}},
        "not a host": {"network": {"deny_out": ["not a host"]}},
    }.items():
        with pytest.raises(e2b.SandboxException, match=f"400.*{name}"):
            Sandbox.create(**options)
    with pytest.raises(e2b.SandboxException, match="404.*nowhere"):
        Sandbox.create("nowhere")
    assert listed(Sandbox) == []
    assert e2b.Template.exists("base") and not e2b.Template.exists("nowhere")
    with pytest.raises(e2b.BuildException, match="bulkhead image build"):
        e2b.Template.build(e2b.Template().from_image("debian"), "mine")


@pytest.mark.current
@pytest.mark.root
def test_sizes_forks_and_repeated_creates(Sandbox):
    box = Sandbox.create(memory_mb=256, cpu_count=1, idempotency_key="once-" + os.urandom(8).hex())
    assert (box.get_info().memory_mb, box.get_info().cpu_count) == (256, 1)
    with pytest.raises(e2b.SandboxException, match="403.*memory"):
        Sandbox.create(memory_mb=4096)
    box.files.write("file", "before")
    forks = box.fork(count=2)
    forks[0].files.write("file", "after")
    assert [it.files.read("file") for it in (box, *forks)] == ["before", "after", "before"]
    key = "twice-" + os.urandom(8).hex()
    assert len({Sandbox.create(idempotency_key=key).sandbox_id for _ in range(2)}) == 1


def test_a_template_may_be_a_snapshot(Sandbox, box):
    box.create_snapshot(name="ready")
    box.commands.run("echo home >file; echo work >/workspace/file")
    named, unnamed = box.create_snapshot(name="ready"), box.create_snapshot()
    found = {it.snapshot_id for it in box.list_snapshots().next_items()}
    assert found == {named.snapshot_id, unnamed.snapshot_id}
    for name in ("ready", unnamed.snapshot_id):
        made = Sandbox.create(name)
        assert made.commands.run("cat file /workspace/file").stdout == "home\nwork\n"
    assert [Sandbox.delete_snapshot(it) for it in (*found, "ready")] == [True, True, False]


@pytest.mark.once
def test_a_template_may_be_an_image(Sandbox, server):
    world.sh("""
        mkdir -p image/home/user image/etc; echo seeded >image/home/user/file
        echo mine >image/etc/mark
        cp -L --parents /bin/bash $(ldd /bin/bash | grep -o '/[^ ]*') image
        tar -C image -cf image.tar .
    """)
    world.bulkhead(f"image import {world.SCRATCH}/image.tar tiny")
    box = Sandbox.create("tiny")
    said = box.commands.run("echo more >>file; echo $HOME $PWD $USER $(</etc/mark) $(<file)")
    assert said.stdout == "/home/user /home/user user mine seeded more\n"
    assert box.get_info().template_id == "tiny"
    copy = Sandbox.create(box.create_snapshot().snapshot_id)
    assert copy.commands.run("echo $(</etc/mark) $(<file)").stdout == "mine seeded more\n"
    server.kill()
    # In a fleet, each pod needs a template's image.
    world.bulkhead(f"image import {world.SCRATCH}/image.tar tiny", BULKHEAD_HOME=world.ENTRY_HOME)
    server.start("--template base=tiny")
    assert Sandbox.create("base").files.read("/etc/mark") == "mine\n"


@pytest.mark.current
def test_the_javascript_sdk(Sandbox):
    program = os.path.join(os.path.dirname(__file__), "sdk.test.cjs")
    subprocess.run([os.environ["TEST_NODE"], "--test-force-exit", program], check=True, timeout=600)

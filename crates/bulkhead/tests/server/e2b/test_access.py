import e2b
import httpx
import pytest
import world

FILES = "/filesystem.Filesystem/ListDir"


def key(flags):
    return world.bulkhead(f"token create t{abs(hash(flags))} {flags}")


def inside(box, port=49983):
    return world.API if world.WITH_URLS else f"https://{box.get_host(port)}"


def test_a_key_reaches_only_its_tenants_sandboxes(Sandbox, box):
    other, same = key("--tenant other"), key("--tenant main")
    snapshot = box.create_snapshot().snapshot_id
    calls = [Sandbox.get_info, Sandbox.connect, Sandbox.get_metrics, Sandbox.create_snapshot]
    calls += [lambda id, **it: Sandbox.set_timeout(id, 600, **it), Sandbox.pause]
    calls += [lambda id, **it: Sandbox.connect(id, **it).update_network({})]
    for call in calls:
        with pytest.raises(e2b.SandboxNotFoundException):
            call(box.sandbox_id, api_key=other)
        call(box.sandbox_id, api_key=same)
    assert Sandbox.list(api_key=other).next_items() == []
    assert Sandbox.list_snapshots(api_key=other).next_items() == []
    with pytest.raises(e2b.SandboxException, match="404"):
        Sandbox.create(snapshot, api_key=other)
    assert not Sandbox.delete_snapshot(snapshot, api_key=other)
    assert not Sandbox.kill(box.sandbox_id, api_key=other)
    assert Sandbox.delete_snapshot(snapshot, api_key=same)
    assert Sandbox.kill(box.sandbox_id, api_key=same)
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)


def test_an_access_token_opens_only_its_sandbox(Sandbox, box):
    theirs = Sandbox.create(api_key=key("--tenant neighbour"))
    box.files.write("file", "mine")

    def statuses(**tokens):
        headers = {"E2b-Sandbox-Id": box.sandbox_id}
        headers |= {name.replace("_", "-"): token for name, token in tokens.items()}
        with httpx.Client(headers=headers, timeout=60) as client:
            return [
                client.get(inside(box) + "/files?path=file").status_code,
                client.post(inside(box) + FILES, json={"path": "."}).status_code,
                client.post(inside(box) + "/process.Process/List", json={}).status_code,
                client.post(inside(box, 49999) + "/execute", json={"code": "1"}).status_code,
                client.get(inside(box, 49999) + "/contexts").status_code,
            ]

    assert statuses(x_access_token=box._envd_access_token) == [200] * 5
    assert statuses() == statuses(x_access_token=theirs._envd_access_token) == [401] * 5
    assert statuses(e2b_traffic_access_token=theirs.traffic_access_token) == [401] * 5
    assert statuses(x_access_token=box.traffic_access_token) == [401] * 5
    # It is handed to whoever may see the pages, so it runs no code.
    assert statuses(e2b_traffic_access_token=box.traffic_access_token) == [401] * 4 + [200]
    theirs.kill()


def test_a_revoked_key_takes_its_access_tokens_along(Sandbox):
    box = Sandbox.create(api_key=world.bulkhead("token create brief --tenant main"))
    box.commands.run("true")
    world.bulkhead("token revoke brief")

    def is_refused():
        try:
            box.commands.run("true")
        except e2b.AuthenticationException:
            return True

    world.eventually(is_refused)
    assert Sandbox.connect(box.sandbox_id).commands.run("echo ok").stdout == "ok\n"


@pytest.mark.parametrize("tool", ["bash", "files", "run_code"])
def test_the_tool_list_holds_on_these_routes(Sandbox, tool):
    box = Sandbox.create(api_key=key(f"--tenant main --tool {tool}"))
    calls = {
        "bash": [lambda: box.commands.run("true"), box.commands.list],
        "files": [
            lambda: box.files.write("file", "x"),
            lambda: box.files.read("file"),
            lambda: box.files.list("."),
            lambda: box.files.remove("file"),
        ],
        "run_code": [lambda: box.run_code("1"), box.create_code_context, box.list_code_contexts],
    }
    for name, own in calls.items():
        for call in own:
            if name == tool:
                call()
            else:
                with pytest.raises(e2b.SandboxException, match=name):
                    call()
    log = world.bulkhead(f"audit show {box.sandbox_id} --json")
    assert all(f'"{name}"' in log for name in calls if name != tool)


@pytest.mark.once
def test_limits_raise_their_own_exceptions(Sandbox):
    small = key("--tenant small --disk 4M --max-sandboxes 1")
    box = Sandbox.create(api_key=small)
    with pytest.raises(e2b.RateLimitException):
        Sandbox.create(api_key=small, retries=0)
    box.files.write("fits", b"x" * (1 << 20))
    with pytest.raises(e2b.NotEnoughSpaceException):
        box.files.write("large", b"x" * (16 << 20))
    box.kill()

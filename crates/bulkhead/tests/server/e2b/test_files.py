import hashlib
import io
import os

import e2b
import httpx
import pytest
import world
from conftest import IS_ASYNC, IS_PINNED
from e2b import FileType
from world import eventually


def watch(box, path, **options):
    """A handle, and a function that gives all events so far."""
    events = []
    if IS_ASYNC:
        handle = box.files.watch_dir(path, events.append, timeout=0, **options)
    else:
        handle = box.files.watch_dir(path, **options)

    def so_far():
        events.extend([] if IS_ASYNC else handle.get_new_events())
        return {(it.type.name.lower(), it.name): it for it in events}

    return handle, so_far


def test_write_and_read(box):
    made = box.files.write("new/é #?.txt", "text")
    assert (made.name, made.path) == ("é #?.txt", "/home/user/new/é #?.txt")
    assert (made.type, box.files.read("~/new/é #?.txt")) == (FileType.FILE, "text")
    data = os.urandom(3 << 20)
    for options in ({}, {"gzip": True}, {"use_octet_stream": True}):
        box.files.write("/tmp/data", io.BytesIO(data), **options)
        assert box.files.read("/tmp/data", format="bytes", gzip=bool(options)) == data
    many = box.files.write_files([{"path": "a/1", "data": "1"}, {"path": "/tmp/2", "data": b""}])
    assert [(it.path, box.files.read(it.path)) for it in many] == [
        ("/home/user/a/1", "1"),
        ("/tmp/2", ""),
    ]
    box.commands.run("chmod 750 a/1")
    box.files.write("a/1", "again", metadata={"Origin": "test"})
    info = box.files.get_info("a/1")
    assert (info.mode, info.size, info.metadata) == (0o750, 5, {"origin": "test"})
    assert box.files.write("a/1", "").metadata is None is box.files.get_info("a/1").metadata


def test_folders_and_entries(box):
    assert box.files.make_dir("top/inner") and not box.files.make_dir("top/inner")
    box.files.write("top/inner/file", "12345")
    box.commands.run("ln -s inner/file top/link")
    assert [it.name for it in box.files.list("top")] == ["inner", "link"]
    deep = [it.path.removeprefix("/home/user/top/") for it in box.files.list("top", depth=2)]
    assert deep == ["inner", "inner/file", "link"]
    info = box.files.get_info("top/inner/file")
    assert (info.type, info.size, info.owner, info.group) == (FileType.FILE, 5, "user", "user")
    assert (info.mode, info.permissions) == (0o644, "-rw-r--r--")
    assert info.modified_time.year >= 2025
    assert box.files.get_info("top").type == FileType.DIR
    link = box.files.get_info("top/link")
    assert link.symlink_target == "/home/user/top/inner/file"
    assert link.type == (FileType.FILE if IS_PINNED else FileType.SYMLINK)

    assert box.files.rename("top/inner", "other/place").path == "/home/user/other/place"
    assert box.files.rename("other/place/file", "/tmp/moved").size == 5
    assert not box.files.exists("top/inner") and not box.files.exists("/tmp/moved/beneath")
    box.files.remove("top")
    box.files.remove("top")
    assert [it.name for it in box.files.list("~")] == ["other"]


def test_errors(box):
    files = box.files
    for call in (files.read, files.get_info, files.list, lambda it: files.rename(it, "x")):
        with pytest.raises(e2b.FileNotFoundException, match="missing"):
            call("missing")
    with pytest.raises(e2b.FileNotFoundException):
        watch(box, "missing")
    files.write("file", "")
    for call in (files.list, files.make_dir, lambda it: watch(box, it)):
        with pytest.raises(e2b.InvalidArgumentException):
            call("file")
    for call in (files.read, lambda it: files.write(it, "x")):
        with pytest.raises(e2b.InvalidArgumentException):
            call("/tmp")
    with pytest.raises(e2b.SandboxException, match="(?i)read-only"):
        files.write("/usr/file", "x")


@pytest.mark.once
def test_the_limits_of_forms(box):
    files = [{"path": f"many/{it}", "data": b"x" * 50_000} for it in range(250)]
    assert len(box.files.write_files(files, request_timeout=0)) == 250
    form = {"content-type": "multipart/form-data; boundary=b"}
    endless = httpx.post(box.upload_url("x"), headers=form, content=b"-" * (12 << 20), timeout=60)
    assert (endless.status_code, "too much" in endless.text) == (413, True)


def test_a_link_leads_to_no_file_of_the_host(box):
    planted = world.SCRATCH / "planted"
    planted.write_text("the host's")
    box.commands.run(f"ln -s {planted} out; echo own >own; ln -s /home/user/own in")
    assert box.files.read("in") == "own\n"
    for path in ("out", f"../../..{planted}"):
        with pytest.raises(e2b.FileNotFoundException):
            box.files.read(path)


def test_watches(box):
    box.files.make_dir("tree/old")
    flat, flat_events = watch(box, "tree")
    deep, deep_events = watch(box, "tree", recursive=True, include_entry=True)
    box.files.write("tree/old/a", "123")
    made = eventually(lambda: deep_events().get(("write", "old/a")))
    assert made.entry.path == "/home/user/tree/old/a"
    box.commands.run("cd tree; mkdir -p new/er; touch new/er/b f; chmod 600 f; mv f g; rm g")
    both = {("create", "new"), ("create", "f"), ("chmod", "f"), ("rename", "f"), ("remove", "g")}
    eventually(lambda: both <= flat_events().keys())
    eventually(lambda: both | {("create", "new/er/b")} <= deep_events().keys())
    assert not any("/" in name for _, name in flat_events())
    flat.stop()
    box.commands.run("mv tree/new tree/newer")
    eventually(lambda: ("create", "newer") in deep_events())
    # A snapshot mounts the sandbox's folders anew.
    box.create_snapshot()
    box.files.write("tree/newer/er/c", "")
    eventually(lambda: ("create", "newer/er/c") in deep_events())
    deep.stop()


@pytest.mark.sync
@pytest.mark.once
def test_the_limits_of_watches(box):
    box.commands.run("mkdir -p quiet loud wide/{1..4100}")
    with pytest.raises(e2b.RateLimitException, match="4096 folders"):
        box.files.watch_dir("wide", recursive=True)
    loud = box.files.watch_dir("loud")
    box.commands.run("cd loud; for it in {1..10100}; do : >$it; done")
    assert len(loud.get_new_events()) == 10_000
    with pytest.raises(e2b.RateLimitException, match="events were lost"):
        loud.get_new_events()
    handles = [box.files.watch_dir("quiet") for _ in range(64)]
    with pytest.raises(e2b.RateLimitException, match="64 watches"):
        box.files.watch_dir("quiet")
    handles[0].stop()
    box.files.watch_dir("quiet")


def test_a_watcher_inside_sees_a_write_through_the_api(box):
    script = """
import ctypes, os
libc = ctypes.CDLL(None)
fd = libc.inotify_init()
libc.inotify_add_watch(fd, b"/tmp", 8)
open("ready", "w").close()
print(os.read(fd, 4096)[16:].rstrip(bytes(1)).decode())
"""
    job = box.commands.run(f"python3 -c '{script}'", background=True)
    eventually(lambda: box.files.exists("ready"))
    box.files.write("/tmp/news", "x")
    assert job.wait().stdout == "news\n"


def test_a_file_is_written_changed_in_the_shell_and_copied_out(box):
    box.files.write("folder/file", "one\n")
    box.commands.run("echo two >>folder/file; sed -i s/one/1/ folder/file; touch folder/more")
    assert box.files.read("folder/file") == "1\ntwo\n"
    copy = world.SCRATCH / "copied"
    world.bulkhead(f"cp {box.sandbox_id}:folder/file {copy}")
    assert (copy.read_text(), copy.stat().st_uid) == ("1\ntwo\n", world.CALLER)


def test_signed_urls(Sandbox, box):
    other = Sandbox.create()
    other.files.write("page.html", "theirs")
    up = box.upload_url("page.html", use_signature_expiration=600)
    assert httpx.post(up, files={"file": ("any", b"<script>")}).status_code == 200
    for url in (box.download_url("page.html"), box.download_url("page.html", "user", 600)):
        got = httpx.get(url)
        assert (got.status_code, got.text) == (200, "<script>")
        assert got.headers["content-type"] == "application/octet-stream"
    assert httpx.get(other.download_url("page.html")).text == "theirs"
    part = httpx.get(url, headers={"range": "bytes=1-3"})
    assert (part.status_code, part.text, part.headers["content-range"]) == (
        206,
        "scr",
        "bytes 1-3/8",
    )

    expired = httpx.get(box.download_url("page.html", use_signature_expiration=-5))
    assert (expired.status_code, "expired" in expired.text) == (401, True)
    for wrong in (
        up,
        url.replace("page.html", "other.html"),
        url.replace("v1_", "v1_x"),
        url.replace("signature_expiration=", "signature_expiration=1"),
        url.split("&signature")[0],
    ):
        assert httpx.get(wrong).status_code == 401
    assert httpx.post(url, files={"file": ("any", b"no")}).status_code == 401
    assert box.files.read("page.html") == "<script>"


@pytest.mark.sync
@pytest.mark.once
def test_large_files_stream_in_bounded_memory(box, server):
    large, size = world.SCRATCH / "large", 192 << 20
    with large.open("wb") as file:
        file.write(os.urandom(1 << 20))
        file.truncate(size)
    before = server.peak_memory()
    for options in ({"use_octet_stream": False}, {"gzip": True}, {}):
        with large.open("rb") as file:
            box.files.write("large", file, request_timeout=0, **options)
    digest = hashlib.md5()
    for chunk in box.files.read("large", format="stream"):
        digest.update(chunk)
    with large.open("rb") as file:
        assert digest.digest() == hashlib.file_digest(file, "md5").digest()
    assert server.peak_memory() - before < size // 4

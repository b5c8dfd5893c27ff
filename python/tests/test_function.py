import asyncio
import dataclasses
import json
import math as maths
import os
import pickle
import subprocess
import tarfile
import xml.dom.minidom
from collections import Counter
from pathlib import Path

import bulkhead_sandbox as bs
import pytest
from bulkhead_sandbox import Client, sandboxed
from conftest import bulkhead

SCALE = 10
PASSWORD = "not for the sandbox"
HANDLE = object()


@dataclasses.dataclass
class Box:
    side: Path | int


def area(box):
    return box.side**2 * SCALE


def test_a_function_runs_inside_with_what_it_names():
    offset = 2

    @sandboxed(memory="256M")
    def work(side: int, *, text="aab") -> Path:
        print("""one
        two""")
        tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
        return area(Box(side)) + offset, maths.isqrt(16), dict(Counter(text)), tag, os.getuid()

    outcome = work(2)
    assert outcome.value == (42, 4, {"a": 2, "b": 1}, "a", 1000)
    assert outcome.stdout == "one\n        two\n"
    assert outcome.usage.wall_seconds > 0 and outcome.usage.cpu_seconds > 0
    with Client() as client:
        assert client.list() == []


def test_plain_data_comes_back_as_it_went_and_each_call_is_fresh():
    @sandboxed()
    def same(PASSWORD):
        with open("mark", "x"):
            return PASSWORD, "PASSWORD" in globals()

    data = [None, True, 2**80, float("inf"), "é\ud800", b"\0\xff", {(1, 2): {3}}, {"tuple": []}]
    assert same(data).value == (data, False)
    assert same(frozenset()).value == (frozenset(), False)


def test_an_async_function_is_awaited():
    @sandboxed()
    async def double(n):
        await asyncio.sleep(0)
        return 2 * n

    async def main():
        return [it.value for it in await asyncio.gather(double(1), double(2))]

    assert asyncio.run(main()) == [2, 4]


def test_an_exception_and_a_limit_are_named():
    @sandboxed(memory="64M")
    def fail(how):
        return {}["key"] if how == "raise" else Box(1) if how == "object" else b"x" * 2**28

    @sandboxed(timeout=0.2)
    def spin():
        while True:
            pass

    with pytest.raises(bs.FunctionFailed, match=r"(?s)^KeyError: 'key'.*in fail"):
        fail("raise")
    with pytest.raises(bs.FunctionFailed, match="a Box cannot cross"):
        fail("object")
    with pytest.raises(bs.FunctionFailed, match="^timeout") as failure:
        spin()
    assert failure.value.usage.wall_seconds >= 0.2
    if os.getuid() == 0:
        with pytest.raises(bs.FunctionFailed, match="^out_of_memory"):
            fail("memory")


def test_what_cannot_be_sent_or_granted_is_refused():
    def uses_handle():
        return HANDLE

    def nothing():
        pass

    with pytest.raises(TypeError, match="uses `HANDLE`"):
        sandboxed()(uses_handle)()
    with pytest.raises(TypeError, match="define it with `def`"):
        sandboxed()(lambda: 1)()
    with pytest.raises(TypeError, match="too many"):
        sandboxed()(nothing)(1)
    with pytest.raises(bs.Forbidden, match="GPU"):
        sandboxed(gpu=True)(nothing)()


class Probe:
    """Makes a folder wherever it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_the_host_unpickles_nothing(tmp_path):
    @sandboxed()
    def give(data):
        return data

    @sandboxed()
    def forge(answer):
        import sys

        Path(sys.argv[1]).write_bytes(answer)
        os._exit(0)

    mark = tmp_path / "unpickled"
    probe = pickle.dumps(Probe(str(mark)))
    assert give(probe).value == probe
    assert forge(b'{"value": 1}').value == 1
    for answer in [probe, b'{"value": {"os.mkdir": ["a"]}}', b"[" * 100_000, b"7"]:
        with pytest.raises(bs.FunctionFailed, match="^bad_result"):
            forge(answer)
    assert not mark.exists()
    pickle.loads(probe)
    assert mark.exists()


def small_image(path):
    """A root with Python, and only the modules and libraries that a function's start loads."""
    program = (
        "import __future__, ast, base64, json, linecache, site, traceback, typing, sys\n"
        "print(*(getattr(it, '__file__', '') for it in sys.modules.values()))"
    )
    modules = subprocess.check_output(["/usr/bin/python3", "-Sc", program], text=True).split()
    libraries = subprocess.check_output(["ldd", "/usr/bin/python3"], text=True).split()
    with tarfile.open(path, "w", dereference=True) as tar:
        for file in {"/usr/bin/python3", *modules, *(it for it in libraries if it[0] == "/")}:
            tar.add(file)
        tar.addfile(tarfile.TarInfo("only-in-the-image"))


def test_it_has_its_image_and_its_gpu(no_server, monkeypatch):
    folder = no_server.parent
    small_image(folder / "root.tar")
    bulkhead("image", "import", folder / "root.tar", "small")
    node = {"path": "/dev/nvidia0", "hostPath": "/dev/zero"}
    device = {"name": "0", "containerEdits": {"deviceNodes": [node]}}
    (folder / "cdi").mkdir()
    spec = {"cdiVersion": "0.6.0", "kind": "nvidia.com/gpu", "devices": [device]}
    (folder / "cdi/made-up.json").write_text(json.dumps(spec))
    monkeypatch.setenv("BULKHEAD_CDI_DIRS", str(folder / "cdi"))

    def look():
        return os.path.exists("/only-in-the-image"), os.path.exists("/dev/nvidia0")

    assert sandboxed(image="small")(look)().value == (True, False)
    outcome = sandboxed(gpu=True)(look)()
    assert outcome.value == (False, True) and outcome.usage.gpu_seconds > 0

"""The Python guest. Its top level runs once, at set-up, and every session starts from the result."""

from __future__ import annotations

import asyncio.selector_events
import atexit
import compileall
import gc
import importlib
import io
import json
import os
import py_compile
import random
import selectors
import shutil
import sys
import time
from typing import Any

import bulkhead_cell
import wit_world

# What is imported here costs a session nothing: its memory is mapped only when it is touched.
PRELOADED = """argparse base64 bisect calendar collections contextlib copy csv dataclasses datetime
decimal _strptime encodings.ascii encodings.cp1252 encodings.idna encodings.latin_1
encodings.utf_8_sig enum fractions functools glob hashlib heapq itertools linecache math operator
pathlib pprint re sqlite3 statistics string struct tempfile textwrap traceback typing unicodedata
urllib.parse uuid _colorize _suggestions"""
LEFT_OUT = "idlelib tkinter turtle* ensurepip venv config-3* site-packages __pycache__"
NATIVE = """numpy pandas matplotlib scipy sklearn torch tensorflow PIL cv2 polars pyarrow lxml
seaborn statsmodels pydantic_core cryptography psutil duckdb numba"""
NEEDS_NATIVE = "needs native code, which the wasm tier cannot load; run it with --tier native"
MISSING = (
    "is not installed on the wasm tier; add a pure-Python package with `bulkhead setup wasm "
    "--package NAME`, and run one that needs native code with --tier native"
)
POLL_EVERY = 512
NAP = 0.02

real_sleep = time.sleep


def check_interrupt() -> None:
    if notebook.running and wit_world.interrupted():
        raise KeyboardInterrupt


def sleep(seconds: float) -> None:
    """`time.sleep` in naps, since no signal can cut one short."""
    end = time.monotonic() + seconds
    real_sleep(min(seconds, NAP))
    while (left := end - time.monotonic()) > 0:
        check_interrupt()
        real_sleep(min(left, NAP))


class Selector(selectors.SelectSelector):
    """WASI refuses to wait on no descriptor at all."""

    def select(self, timeout: float | None = None) -> Any:
        check_interrupt()
        nap = NAP if timeout is None else max(min(timeout, NAP), 0)
        if self.get_map():
            return super().select(nap)
        real_sleep(nap)
        return []


def watch_for_interrupts() -> None:
    """WASI has no signals, so loops and calls ask the host now and then."""
    monitoring, countdown = sys.monitoring, POLL_EVERY

    def tick(_code: object, source: int, target: int = -1) -> object:
        nonlocal countdown
        if target > source:
            return monitoring.DISABLE
        countdown -= 1
        if not countdown:
            countdown = POLL_EVERY
            check_interrupt()
        return None

    tool = monitoring.OPTIMIZER_ID
    monitoring.use_tool_id(tool, "bulkhead")
    for event in (monitoring.events.JUMP, monitoring.events.PY_START):
        monitoring.register_callback(tool, event, tick)
    monitoring.set_events(tool, monitoring.events.JUMP | monitoring.events.PY_START)


def advice(error: BaseException) -> str | None:
    if isinstance(error, ModuleNotFoundError) and error.name:
        top = error.name.partition(".")[0]
        package = sys.modules.get(top) or importlib.machinery.PathFinder.find_spec(top)
        if top in NATIVE.split() or (top in sys.stdlib_module_names and not package):
            return f"{top} {NEEDS_NATIVE}"
        if not package:
            return f"{top} {MISSING}"
        return f"if {error.name} is an extension module, it {NEEDS_NATIVE}"
    if isinstance(error, (OSError, RuntimeError)) and any(
        it in str(error) for it in ("does not support processes", "start new thread")
    ):
        return "the wasm tier has no processes or threads; run it with --tier native"
    return None


class Notebook(bulkhead_cell.Notebook):
    def failure(self, error: BaseException) -> dict[str, object]:
        if hint := advice(error):
            if isinstance(error, ImportError):
                error.msg = f"{error.msg}: {hint}"
            else:
                error.add_note(hint)
        return super().failure(error)


class WitWorld(wit_world.WitWorld):
    def run(self, cell: str) -> str:
        request = json.loads(cell)
        if setting := request["setting"]:
            settle(setting["env"], setting["cwd"])
            if not request["last"]:
                watch_for_interrupts()
        if not request["last"]:
            importlib.invalidate_caches()
        verdict = notebook.run(request["code"], request["name"])
        if request["last"]:
            atexit._run_exitfuncs()
            flush_open_files()
        return json.dumps(verdict)


def settle(env: dict[str, str], cwd: str | None) -> None:
    random.seed()
    os.environ.update(env)
    sys.path[1:1] = filter(None, env.get("PYTHONPATH", "").split(":"))
    if cwd:
        os.chdir(cwd)


def flush_open_files() -> None:
    """The interpreter is never finalised. All that was there before the code is frozen."""
    for it in gc.get_objects():
        if isinstance(it, (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            try:
                it.flush()
            except (OSError, ValueError):
                continue
    bulkhead_cell.flush()


def export_library() -> None:
    """Leaves the standard library, with its bytecode, in the build folder."""
    ignore = shutil.ignore_patterns(*LEFT_OUT.split())
    for folder, folders, files in os.walk("/python"):
        skipped = ignore(folder, folders + files)
        folders[:] = [it for it in folders if it not in skipped]
        copy = "/0/library" + folder.removeprefix("/python")
        os.mkdir(copy)
        for name in set(files) - skipped:
            shutil.copyfile(f"{folder}/{name}", f"{copy}/{name}")
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir("/0/library", ddir="/python", quiet=2, invalidation_mode=unchecked)


def prepare() -> None:
    export_library()
    for name in PRELOADED.split():
        importlib.import_module(name)
    time.sleep = sleep
    # With no threads and no signals, nothing needs the socket pair that wakes an event loop.
    loop: Any = asyncio.selector_events.BaseSelectorEventLoop
    loop._make_self_pipe = loop._close_self_pipe = loop._write_to_self = lambda _: None
    selectors.DefaultSelector = Selector
    for number, name in ((1, "stdout"), (2, "stderr")):
        raw = getattr(sys, name).buffer
        errors = "strict" if number == 1 else "backslashreplace"
        stream = io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", errors, line_buffering=True)
        KEPT.append(getattr(sys, name))
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    os.environ.clear()
    sys.path[:] = ["", "/python", "/packages"]
    sys.path_importer_cache.clear()
    sys.dont_write_bytecode = True
    gc.collect()
    gc.freeze()


KEPT: list[object] = []
notebook = Notebook(lambda message: wit_world.say(json.dumps(message)))
prepare()

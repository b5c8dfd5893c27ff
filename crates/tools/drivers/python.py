"""Serves cells to a stock CPython. `bulkhead_cell` is loaded, and two descriptors are named."""

from __future__ import annotations

import json
import os
import signal
import sys

import bulkhead_cell

requests, replies = open(int(sys.argv[1]), "rb"), open(int(sys.argv[2]), "wb")  # noqa: SIM115
for stream in (requests, replies):
    os.set_inheritable(stream.fileno(), False)
pid = os.getpid()


def say(message: object) -> None:
    if os.getpid() != pid:
        os._exit(0)  # The child of a fork has run off the end of the code.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    replies.write(json.dumps(message).encode() + b"\n")
    replies.flush()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Notebook(bulkhead_cell.Notebook):
    def begin(self) -> None:
        super().begin()
        say("running")


def interrupt(_number: int, _frame: object) -> None:
    if notebook.running:
        raise KeyboardInterrupt


class Backend:
    """Finds and loads a matplotlib backend whose `show` returns the figures."""

    NAME = "bulkhead_backend"

    def find_spec(self, name: str, *_: object) -> object:
        return type(sys.__spec__)(name, self) if name == self.NAME else None

    def create_module(self, _spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        agg = __import__("matplotlib.backends.backend_agg", fromlist=["FigureCanvasAgg"])
        vars(module).update(
            FigureCanvas=agg.FigureCanvasAgg, show=lambda *_, **__: notebook.show_figures()
        )


notebook = Notebook(say)
if "MPLBACKEND" not in os.environ:
    sys.meta_path.append(Backend())
    os.environ["MPLBACKEND"] = f"module://{Backend.NAME}"
    os.putenv("MPLBACKEND", "Agg")  # A child process has no such module.
signal.signal(signal.SIGINT, interrupt)
preludes = {None}
for line in requests:
    cell = json.loads(line)
    if cell["prelude"] not in preludes:
        preludes.add(cell["prelude"])
        exec(compile(cell["prelude"], "bulkhead_prelude", "exec"), {})  # noqa: S102
    outer = {name: os.environ[name] for name in cell["env"] if name in os.environ}
    os.environ.update(cell["env"])
    sys.path_importer_cache.pop(os.getcwd(), None)
    verdict = notebook.run(cell["code"], cell["name"])
    for name in cell["env"]:
        os.environ.pop(name, None)
    os.environ.update(outer)
    say({"done": verdict})

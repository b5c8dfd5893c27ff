"""Runs pieces of Python as a notebook does, on any tier. Needs CPython 3.8 and nothing else."""

from __future__ import annotations

import _ast
import builtins
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAX_TEXT = 1 << 20
COROUTINE = 0x80
FORMS = {
    "_repr_html_": "text/html",
    "_repr_markdown_": "text/markdown",
    "_repr_svg_": "image/svg+xml",
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
    "_repr_latex_": "text/latex",
    "_repr_json_": "application/json",
}
# How CPython refuses a size that no memory could hold.
TOO_LARGE = ("index-sized integer", "is too long", "are too long", "to C ssize_t")


def clip(text: str) -> str:
    """Text that is of bounded length, and has no lone surrogate."""
    if len(text) > MAX_TEXT:
        text = f"{text[:MAX_TEXT]}... ({len(text) - MAX_TEXT} more characters)"
    return text.encode(errors="backslashreplace").decode()


def encoded(data: object) -> str:
    if isinstance(data, str):
        return data.encode(errors="backslashreplace").decode()
    if isinstance(data, bytes):
        import binascii

        return binascii.b2a_base64(data, newline=False).decode()
    import json

    return json.dumps(data, default=repr)


def bundle(value: Any) -> dict[str, str]:
    """A value in each form that it offers, by Jupyter's conventions."""
    forms = {"text/plain": clip(repr(value))}
    for method, kind in FORMS.items():
        if hasattr(type(value), method):
            try:
                data = getattr(value, method)()
            except Exception:
                continue
            data = data[0] if isinstance(data, tuple) else data
            if data is not None:
                forms[kind] = encoded(data)
    figure = getattr(sys.modules.get("matplotlib.figure"), "Figure", ())
    if isinstance(value, figure):
        import io

        png = io.BytesIO()
        value.savefig(png, format="png", bbox_inches="tight")
        forms["image/png"] = encoded(png.getvalue())
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(value)
    return forms


def ended(code: int, reason: str = "exited", **more: object) -> dict[str, object]:
    return {"exit": {"code": code, "reason": reason}, **more}


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except Exception:
            continue


class Notebook:
    """The `__main__` module, and the code that has run in it."""

    def __init__(self, say: Callable[[object], None]) -> None:
        self.say = say
        self.main = sys.modules["__main__"] = type(sys)("__main__")
        self.sources: dict[str, str] = {}
        self.loop: Any = None
        self.running = False
        vars(builtins)["display"] = self.display

    def begin(self) -> None:
        self.running = True

    def display(self, *values: object) -> None:
        for value in values:
            flush()
            self.say({"display": bundle(value)})

    def show_figures(self) -> None:
        pyplot: Any = sys.modules.get("matplotlib.pyplot")
        if hasattr(pyplot, "get_fignums"):
            self.display(*map(pyplot.figure, pyplot.get_fignums()))

    def run(self, code: str, name: str) -> dict[str, object]:
        self.sources[name] = code
        if not name.startswith("<"):
            self.main.__file__ = os.path.abspath(name)
        sys.argv[:] = [name]
        if "linecache" in sys.modules:
            self.remember_sources()
        try:
            try:
                self.begin()
                value = self.evaluate(code, name)
                forms = None if value is None else bundle(value)
                self.show_figures()
            finally:
                self.running = False
            return ended(0, value=forms)
        except SystemExit as stop:
            if stop.code is None or isinstance(stop.code, int):
                return ended((stop.code or 0) & 255)
            print(stop.code, file=sys.stderr)
            return ended(1)
        except BaseException as error:
            return self.failure(error)
        finally:
            flush()

    def evaluate(self, code: str, name: str) -> object:
        flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        tree: Any = compile(code, name, "exec", flags | _ast.PyCF_ONLY_AST, dont_inherit=True)
        parts = [(tree, "exec")]
        if tree.body and isinstance(tree.body[-1], _ast.Expr) and not code.rstrip().endswith(";"):
            parts.append((_ast.Expression(tree.body.pop().value), "eval"))
        value = None
        for part in [compile(it, name, mode, flags, dont_inherit=True) for it, mode in parts]:
            value = eval(part, vars(self.main))
            if part.co_flags & COROUTINE:
                value = self.wait(value)
        return value

    def wait(self, coroutine: Any) -> object:
        import asyncio

        self.loop = self.loop or asyncio.new_event_loop()
        task = self.loop.create_task(coroutine)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()

    def remember_sources(self) -> None:
        import linecache

        for name, code in self.sources.items():
            linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
        self.sources.clear()

    def failure(self, error: BaseException) -> dict[str, object]:
        if isinstance(error, MemoryError):
            entry = error.__traceback__
            while entry:
                if entry.tb_frame.f_globals is not globals():
                    entry.tb_frame.clear()
                entry = entry.tb_next
        import traceback

        self.remember_sources()
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [it for it in report.stack if "bulkhead_" not in it.filename]
        try:
            message = str(error)
        except Exception:
            message = "<exception str() failed>"
        text = clip("".join(report.format()))
        failure = {"name": type(error).__name__, "message": clip(message), "traceback": text}
        too_large = isinstance(error, OverflowError) and any(it in message for it in TOO_LARGE)
        if isinstance(error, MemoryError) or too_large:
            return ended(137, "out_of_memory", error=failure)
        if isinstance(error, RecursionError):
            return ended(139, "stack_overflow", error=failure)
        if isinstance(error, KeyboardInterrupt):
            return ended(130, "interrupted", error=failure)
        return ended(1, error=failure)

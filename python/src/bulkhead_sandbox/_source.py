"""Turns a function into source that stands alone."""

from __future__ import annotations

import ast
import inspect
import symtable
import sys
from collections.abc import Iterator
from typing import Any

from ._guest import encode

_HEADER = "from __future__ import annotations\n"


class Bundle:
    """A function, with the imports, definitions and values that it names. Nothing else is sent."""

    def __init__(self, function: Any) -> None:
        self._module = function.__module__
        self._seen = {function.__name__}
        self._parts = [_HEADER]
        self._packages: dict[str, str] = {}
        self.values: dict[str, Any] = {}
        self._define(function, is_sandboxed=True)
        self.source = "\n".join(self._parts)

    def _define(self, thing: Any, is_sandboxed: bool) -> None:
        scope = vars(sys.modules[self._module]) if inspect.isclass(thing) else _scope(thing)
        source = _definition(thing, is_sandboxed)
        for name in _outer_names(symtable.symtable(_HEADER + source, thing.__name__, "exec")):
            if name in scope and name not in self._seen and not name.startswith("__"):
                self._seen.add(name)
                self._add(name, scope[name])
        # After `import a.b`, only `a` is named.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute):
                first, _, rest = ast.unparse(node).partition(".")
                if (module := f"{self._packages.get(first)}.{rest}") in sys.modules:
                    self._parts.append(f"__import__({module!r})")
        self._parts.append(source)

    def _add(self, name: str, value: Any) -> None:
        home, own_name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        if inspect.ismodule(value):
            self._parts.append(f"import {own_name} as {name}")
            self._packages[name] = value.__name__
        elif own_name and home == self._module:
            original = inspect.unwrap(value)
            self._define(original, is_sandboxed=hasattr(value, "__sandboxed__"))
            self._parts.append(f"{name} = {own_name}")
        elif own_name and getattr(sys.modules.get(home or ""), own_name, None) is value:
            self._parts.append(f"from {home} import {own_name} as {name}")
        else:
            try:
                encode(value)
            except TypeError as error:
                raise TypeError(f"the function uses `{name}`, but {error}") from None
            self.values[name] = value


def _scope(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {**function.__globals__, **{name: cell.cell_contents for name, cell in cells}}


def _definition(thing: Any, is_sandboxed: bool) -> str:
    problem = f"cannot find the source of {thing.__name__}; define it with `def`, in a file"
    if thing.__name__ == "<lambda>":
        raise TypeError(problem)
    try:
        source = inspect.getsource(thing)
    except (OSError, TypeError):
        raise TypeError(problem) from None
    # Taking the indentation off would change the strings that span lines.
    node = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source).body[0]
    node = node.body[0] if isinstance(node, ast.If) else node
    assert isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    if is_sandboxed:
        node.decorator_list = []
    return ast.unparse(node)


def _outer_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_global() and symbol.is_referenced():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _outer_names(child)

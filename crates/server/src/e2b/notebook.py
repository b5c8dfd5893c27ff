"""Makes the Python driver answer as E2B's notebook does. It runs once, inside the sandbox."""

from __future__ import annotations

import _ast
import builtins
import importlib
import json
import math
import os
import re
import site
import sys

import bulkhead_cell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_JSON = 4 << 20
ESCAPE = re.compile(r"^([ \t]*)([!%])(.*)$", re.MULTILINE)
# Figures are shown inline without these.
NEEDLESS = ("matplotlib", "config")
plain_bundle, plain_evaluate = bulkhead_cell.bundle, bulkhead_cell.Notebook.evaluate


def plain(value: Any, strict: bool) -> Any:
    """A value as JSON has it. What JSON lacks is an error if `strict`, and otherwise text."""
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(it, strict) for key, it in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(it, strict) for it in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if strict or value is None or isinstance(value, (str, int, float)):
        return value
    return str(value)


def is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def structured(value: Any) -> dict[str, object]:
    if isinstance(value, (list, dict)):
        return {"application/json": plain(value, strict=True)}
    if is_a(value, "pandas", "DataFrame"):
        return {"e2b/data": plain(value.to_dict(orient="list"), strict=False)}
    if is_a(value, "matplotlib.figure", "Figure"):
        from e2b_charts import chart_figure_to_dict

        return {"e2b/chart": plain(chart_figure_to_dict(value), strict=False)}
    return {}


def offered(value: Any) -> dict[str, object]:
    forms = {}
    for method, kind in (("pdf", "application/pdf"), ("javascript", "application/javascript")):
        if hasattr(type(value), f"_repr_{method}_"):
            forms[kind] = getattr(value, f"_repr_{method}_")()
    if hasattr(type(value), "_repr_mimebundle_"):
        own = value._repr_mimebundle_(include=None, exclude=None)
        forms.update((own[0] if isinstance(own, tuple) else own) or {})
    return {kind: data for kind, data in forms.items() if data is not None}


def bundle(value: Any) -> dict[str, str]:
    forms = {}
    for source, limit in ((structured, MAX_JSON), (offered, math.inf)):
        try:
            found = source(value).items()
            texts = {k: json.dumps(v) if isinstance(v, (list, dict)) else v for k, v in found}
            texts = {str(kind): bulkhead_cell.encoded(data) for kind, data in texts.items()}
        except Exception:  # noqa: BLE001, S112
            continue
        forms.update({kind: text for kind, text in texts.items() if len(text) <= limit})
    return {**plain_bundle(value), **forms}


def escape(mark: str, line: str) -> None:
    """Runs a `!command` or a `%magic`."""
    name, _, rest = line.partition(" ")
    if mark == "!":
        scope = vars(sys.modules["__main__"])
        line = re.sub(r"(?<!\$)\{(\w+)\}", lambda it: str(scope.get(it[1], it[0])), line)
    elif name == "cd":
        return os.chdir(os.path.expanduser(rest.strip() or "~"))
    elif name == "pip":
        line = f"{sys.executable} -m {line}"
    elif name in NEEDLESS:
        return None
    else:
        raise NotImplementedError(f"%{name}: the only magics are %cd, %pip and %matplotlib")
    import subprocess

    subprocess.run(line, shell=True, check=False, executable="bash", stderr=subprocess.STDOUT)
    return find_new_packages()


def find_new_packages() -> None:
    """Python looks for the folder that `pip install` makes in the home only when it starts."""
    own = site.getusersitepackages()
    if site.ENABLE_USER_SITE and own not in sys.path and os.path.isdir(own):
        system = (at for at, it in enumerate(sys.path) if it.endswith("-packages"))
        sys.path.insert(next(system, len(sys.path)), own)
        site.addsitedir(own)
    importlib.invalidate_caches()


def evaluate(self: Any, code: str, name: str) -> object:
    # Only a line that Python rejects is an escape, so one within a string stays as it is.
    while ESCAPE.search(code):
        try:
            compile(code, name, "exec", _ast.PyCF_ONLY_AST)
            break
        except SyntaxError as error:
            lines, at = code.split("\n"), (error.lineno or 1) - 1
            found = ESCAPE.match("".join(lines[at : at + 1]).rstrip("\r"))
            if not found:
                break
            lines[at] = f"{found[1]}__escape__({found[2]!r}, {found[3]!r})"
            code = "\n".join(lines)
    find_new_packages()
    return plain_evaluate(self, code, name)


class Display:
    """Where IPython is installed, its `display` is ours. It would only print."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "IPython.display":
            functions = importlib.import_module("IPython.core.display_functions")
            vars(functions)["display"] = vars(builtins)["display"]


bulkhead_cell.bundle, bulkhead_cell.Notebook.evaluate = bundle, evaluate
vars(builtins)["__escape__"] = escape
sys.meta_path.insert(0, Display())

"""Runs one function. This file is also sent into the sandbox, where Python may be as old as 3.8.

Values cross as JSON. An object in it has one key, which names one of a fixed set of types, so
reading a value runs no code of the sender's choice.
"""

from __future__ import annotations

import base64
import json
import linecache
import sys
import traceback
import types
from typing import Any

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any) -> Any:
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, (bytes, bytearray)):
        return {"bytes": base64.b64encode(value).decode()}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: [encode(item) for item in value]}
    if hasattr(value, "tolist"):
        return encode(value.tolist())
    raise TypeError(
        f"a {type(value).__name__} cannot cross the sandbox's wall; use None, numbers, str, bytes, "
        "lists, tuples, sets and dicts"
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    [(name, items)] = value.items()
    if name == "bytes":
        return base64.b64decode(items, validate=True)
    if name == "dict":
        return {decode(key): decode(item) for key, item in items}
    return _COLLECTIONS[name](decode(item) for item in items)


def _call(job: dict[str, Any]) -> Any:
    # Dataclasses and multiprocessing look a definition up by its module.
    module = sys.modules["sandboxed"] = types.ModuleType("sandboxed")
    vars(module).update(decode(job["values"]))
    source, file = job["source"], f"<{job['name']}>"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    exec(compile(source, file, "exec"), vars(module))  # noqa: S102
    value = getattr(module, job["name"])(*decode(job["args"]), **decode(job["named"]))
    if isinstance(value, types.CoroutineType):
        import asyncio

        return asyncio.run(value)
    return value


def main() -> None:
    try:
        answer = json.dumps({"value": encode(_call(json.load(sys.stdin)))})
    except Exception as error:  # noqa: BLE001
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        lines = traceback.format_exception(type(error), error, trace)
        failure = {"name": type(error).__name__, "message": str(error), "traceback": "".join(lines)}
        answer = json.dumps({"error": failure})
    with open(sys.argv[1], "w") as file:
        file.write(answer)


if __name__ == "__main__":
    main()

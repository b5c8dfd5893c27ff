"""What a sandbox is granted, as a request to a server and as the flags of a private one."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class Options(TypedDict, total=False):
    """What to ask for. What is left out is as the operator's policy has it."""

    tier: Literal["native", "gvisor", "microvm"]
    image: str
    snapshot: str
    """Start with this snapshot's files."""
    memory: int | str
    """Bytes, or a size such as `"2G"`."""
    cpus: float
    pids: int
    disk: int | str
    gpu: bool | Sequence[str]
    """Every GPU, or these devices."""
    allow: Sequence[str]
    deny: Sequence[str]
    secrets: Sequence[str]
    logins: Sequence[str]
    tools: Sequence[str]
    screen: str
    """The desktop's size, such as `"1920x1080"`."""
    env: Mapping[str, str]
    metadata: Mapping[str, str]
    lifetime: float
    """Seconds until it is removed or paused."""
    on_expiry: Literal["remove", "pause"]
    auto_resume: bool


_LISTS = {"allow": "allow", "deny": "deny", "secrets": "secret", "logins": "login", "tools": "tool"}


def millis(seconds: float | None) -> int | None:
    if seconds is not None and not 0 < seconds < float("inf"):
        raise ValueError(f"a time must be a positive number of seconds, not {seconds}")
    return None if seconds is None else max(1, round(seconds * 1000))


def given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _size(size: int | str) -> int:
    if isinstance(size, int):
        return size
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?", size.strip().lower())):
        raise ValueError(f"{size!r} is not a size; write it like 512M or 2G")
    return int(float(match[1]) * (1 << 10 * " kmgt".index(match[2] or " ")))


def as_list(items: Sequence[str]) -> list[str]:
    return [items] if isinstance(items, str) else list(items)


def wish(options: Options) -> dict[str, Any]:
    """The body of a request for a sandbox."""
    fields: dict[str, Any] = given(**options)
    if unknown := fields.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"there is no option `{min(unknown)}`; the options are {known}")
    for name in fields.keys() & {"memory", "disk"}:
        fields[f"{name}_bytes"] = _size(fields.pop(name))
    for name in fields.keys() & _LISTS:
        fields[name] = as_list(fields[name])
    for name in fields.keys() & {"env", "metadata"}:
        fields[name] = dict(fields[name])
    if (gpu := fields.get("gpu")) is not None:
        fields["gpu"] = ["all"] if gpu is True else as_list(gpu or [])
    lifetime, ending = fields.pop("lifetime", None), fields.pop("on_expiry", None)
    return fields | given(timeout_ms=millis(lifetime), on_timeout=ending)


def flags(options: Options) -> list[str]:
    """The smallest ceiling that grants `options`. Variables stay out of the process list."""
    fields = wish(options)
    names = {"tier": "tier", "image": "image", "cpus": "cpus", "pids": "pids"}
    names |= {"memory_bytes": "memory", "disk_bytes": "disk"}
    words = [f"--{flag}={fields[name]}" for name, flag in names.items() if name in fields]
    words += [f"--{flag}={it}" for name, flag in _LISTS.items() for it in fields.get(name, [])]
    return words + [
        "--gpu" if it == "all" else f"--gpu-device={it}" for it in fields.get("gpu", [])
    ]

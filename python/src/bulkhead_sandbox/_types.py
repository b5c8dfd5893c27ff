"""What calls return. All of it is plain data."""

from __future__ import annotations

import base64
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, TypeVar

from ._errors import CommandFailed

R = TypeVar("R")


def read(kind: type[R], fields: Mapping[str, Any]) -> R:
    """Builds a dataclass from the server's JSON, to which a later server may add."""
    names = {it.name for it in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in fields.items() if name in names})


@dataclass(frozen=True)
class Usage:
    wall_seconds: float = 0
    cpu_seconds: float = 0
    gb_seconds: float = 0
    gpu_seconds: float = 0
    sent_bytes: int = 0
    received_bytes: int = 0
    cost: float | None = None
    """Where the operator has set prices."""


@dataclass(frozen=True)
class Output:
    """A piece of a command's output. `text` never splits a character."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    text: str


@dataclass(frozen=True)
class Result:
    """How a command ended."""

    exit_code: int
    reason: str
    """`exited`, `signal`, `timeout`, `out_of_memory` and the like."""
    stdout_bytes: bytes
    stderr_bytes: bytes
    truncated: bool
    """Whether there was more output than is kept."""
    notes: list[str]
    """Bulkhead's own remarks, such as which limit was met."""
    usage: Usage

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def check(self) -> None:
        if not self.ok:
            lines = [f"exit status {self.exit_code} ({self.reason})", self.stderr[-2000:].strip()]
            error = CommandFailed("\n".join(filter(None, lines + self.notes)))
            error.result = self
            raise error


@dataclass(frozen=True)
class CodeError:
    name: str
    message: str
    traceback: str


@dataclass(frozen=True)
class CodeResult(Result):
    """How a piece of code ended."""

    value: str | None
    """The last expression, as text."""
    displays: list[dict[str, str]]
    """Rich results, each by media type. Images are in base64."""
    error: CodeError | None


@dataclass(frozen=True)
class Info:
    id: str
    tenant: str
    state: Literal["running", "paused"]
    tier: str
    created_ms: int
    expires_ms: int | None = None
    image: str | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    grants: dict[str, Any] = field(default_factory=dict)
    pod: str | None = None
    stored: bool = False
    """Whether it is paused and in its fleet's store, so that it outlives its pod."""
    moves: int = 0
    """How often it has gone to another pod, with its files and without its processes."""


@dataclass(frozen=True)
class Entry:
    """A file, folder or link."""

    name: str
    path: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    mode: int
    modified_ms: int


@dataclass(frozen=True)
class Port:
    """How to reach a port inside from outside."""

    url: str = field(repr=False)
    """For a browser. It carries the token."""
    host: str
    token: str = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        """What leads a request for the server's own address to this port, with no DNS name."""
        return {"Host": self.host, "X-Bulkhead-Token": self.token}


class ToolSpec(TypedDict):
    """A tool, as the `tools` of Anthropic's Messages API take it."""

    name: str
    description: str
    input_schema: dict[str, Any]


@dataclass(frozen=True)
class ToolResult:
    content: list[dict[str, Any]]
    """Text and image blocks, in the form of Anthropic's Messages API."""
    is_error: bool

    @property
    def text(self) -> str:
        return "\n".join(block["text"] for block in self.content if block["type"] == "text")

    @property
    def images(self) -> list[bytes]:
        blocks = (block for block in self.content if block["type"] == "image")
        return [base64.b64decode(block["source"]["data"]) for block in blocks]

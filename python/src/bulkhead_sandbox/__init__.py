"""Sandboxes for AI agents, on a Bulkhead server or with only its binary.

with Sandbox() as sandbox:
    print(sandbox.run("echo hello").stdout)
"""

from ._client import AsyncClient, Client
from ._errors import (
    ApiError,
    BulkheadError,
    Busy,
    CommandFailed,
    Conflict,
    Forbidden,
    FunctionFailed,
    Invalid,
    NotFound,
    Unauthorized,
    Unreachable,
)
from ._files import Download, Files
from ._function import Outcome, sandboxed
from ._link import Settings
from ._modes import Async, Sync
from ._options import Options
from ._process import Process
from ._sandbox import AsyncSandbox, Context, Sandbox
from ._tools import Browser, Computer
from ._types import (
    CodeError,
    CodeResult,
    Entry,
    Info,
    Output,
    Port,
    Result,
    ToolResult,
    ToolSpec,
    Usage,
)

__all__ = [
    "ApiError",
    "Async",
    "AsyncClient",
    "AsyncSandbox",
    "Browser",
    "BulkheadError",
    "Busy",
    "Client",
    "CodeError",
    "CodeResult",
    "CommandFailed",
    "Computer",
    "Conflict",
    "Context",
    "Download",
    "Entry",
    "Files",
    "Forbidden",
    "FunctionFailed",
    "Info",
    "Invalid",
    "NotFound",
    "Options",
    "Outcome",
    "Output",
    "Port",
    "Process",
    "Result",
    "Sandbox",
    "Settings",
    "Sync",
    "ToolResult",
    "ToolSpec",
    "Unauthorized",
    "Unreachable",
    "Usage",
    "sandboxed",
]

"""What can go wrong."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._types import Result, Usage


def printable(text: str) -> str:
    """Escapes what a terminal would act on, since a message may quote a sandbox."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


class BulkheadError(Exception):
    """The base of this package's errors."""

    def __str__(self) -> str:
        return printable(super().__str__())


class Unreachable(BulkheadError):
    """The server cannot be started or reached, or the connection broke."""


class ApiError(BulkheadError):
    """The server refused a call."""

    status: int
    code: str


class Invalid(ApiError):
    """An argument is wrong, or too large."""


class Unauthorized(ApiError):
    """The token is unknown, expired or revoked."""


class Forbidden(ApiError):
    """The call asks for more than was granted."""


class NotFound(ApiError):
    """There is no such sandbox, file, command, context or snapshot."""


class Conflict(ApiError):
    """The call does not fit the present state, as with a command in a paused sandbox."""


class Busy(ApiError):
    """A quota, a rate or the server's capacity is used up."""


class CommandFailed(BulkheadError):
    """A command that was checked did not exit with 0."""

    result: Result


class FunctionFailed(BulkheadError):
    """A sandboxed function raised an exception, or was ended by a limit."""

    name: str
    """The exception's class, or a reason such as `timeout` or `out_of_memory`."""
    traceback: str
    usage: Usage


_KINDS: dict[int, type[ApiError]] = {
    400: Invalid,
    401: Unauthorized,
    403: Forbidden,
    404: NotFound,
    409: Conflict,
    413: Invalid,
    422: Invalid,
    429: Busy,
    503: Busy,
}


def refusal(status: int, code: str, message: str) -> ApiError:
    error = _KINDS.get(status, ApiError)(message)
    error.status, error.code = status, code
    return error

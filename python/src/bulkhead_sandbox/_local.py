"""A private server, for a caller who has only the binary."""

from __future__ import annotations

import collections
import io
import json
import os
import shutil
import subprocess
import threading
import weakref
from collections.abc import Sequence

from ._errors import Unreachable

_servers: weakref.WeakSet[LocalServer] = weakref.WeakSet()


class LocalServer:
    """`bulkhead serve --ephemeral`. It removes its sandboxes and ends when its input closes, which
    the kernel sees to however this process dies."""

    def __init__(self, flags: Sequence[str]) -> None:
        binary = os.environ.get("BULKHEAD_BINARY") or "bulkhead"
        if not (found := shutil.which(binary)):
            raise Unreachable(
                f"cannot find `{binary}`: put it on PATH or in BULKHEAD_BINARY, or name a server "
                "with BULKHEAD_URL and BULKHEAD_TOKEN"
            )
        # In a session of its own, it outlives a signal to this group for long enough to clean up.
        self._process = subprocess.Popen(
            [found, "serve", "--ephemeral", *flags],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        _servers.add(self)
        assert self._process.stdout and self._process.stderr
        said: collections.deque[bytes] = collections.deque(maxlen=20)
        listener = threading.Thread(target=_keep, args=[self._process.stderr, said], daemon=True)
        listener.start()
        try:
            with self._process.stdout as stdout:
                line = stdout.readline()
        except BaseException:
            self.stop()
            raise
        if not line:
            self.stop()
            listener.join()
            why = b"".join(said).decode(errors="replace").strip()
            raise Unreachable(why or f"`{found} serve` ended with {self._process.returncode}")
        hello = json.loads(line)
        self.url: str = hello["url"]
        self.token: str = hello["token"]

    def let_go(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def stop(self) -> None:
        self.let_go()
        self._process.wait()


def _keep(lines: io.RawIOBase, last: collections.deque[bytes]) -> None:
    with io.BufferedReader(lines) as buffered:
        last.extend(buffered)


def _let_go_in_child() -> None:
    """A fork, such as one of `multiprocessing`, must not keep its parent's sandboxes alive."""
    for server in _servers:
        server.let_go()


os.register_at_fork(after_in_child=_let_go_in_child)

#!/usr/bin/env python3
"""A sandboxed Chromium's start, page loads and memory, beside bare headless Chromium.

The peers run the same program, with a fresh profile, no sandbox, and no name but localhost
resolving. `bare` has its background traffic off. `lean` also goes without the toolbar's and
the services' features, as Bulkhead's does.
"""

import base64
import hashlib
import itertools
import json
import os
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from harness import OURS, family, keeper, main, output, pss
from rig import NAME, Rig, nginx

CHROMIUM = shutil.which("chromium", path=f"/usr/lib/chromium:{os.environ['PATH']}") or "chromium"
BARE = [
    *["--headless", "--no-sandbox", "--no-first-run", "--disable-quic", "--disable-sync"],
    *["--disable-background-networking", "--disable-component-update"],
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost",
]
LEAN = [
    *["--disable-extensions", "--disable-component-extensions-with-background-pages"],
    *["--disable-field-trial-config", "--disable-default-apps", "--disable-breakpad"],
    (
        "--disable-features=InitialWebUI,PreloadTopChromeWebUI,WebUIOmniboxPopup,AimEnabled,"
        "WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,OptimizationHints,MediaRouter,Translate"
    ),
]
PEERS = {"bare": BARE, "lean": BARE + LEAN}
GIF = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
NUMBERS = itertools.count()


class Client:
    """Just enough of a WebSocket, and of the DevTools protocol, to load pages of one site."""

    def __init__(self, url: str, site: str) -> None:
        parts = urlsplit(url)
        self.site = site
        self.socket = socket.create_connection((parts.hostname, parts.port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(
            f"GET {parts.path} HTTP/1.1\r\nHost: {parts.netloc}\r\nUpgrade: websocket\r\n"
            "Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
            "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n".encode()
        )
        self.stream = self.socket.makefile("rb")
        while self.stream.readline().strip():
            pass
        self.session: dict[str, str] = {}
        tabs: list[Any] = []
        while not tabs:
            tabs = [t for t in self.call("Target.getTargets")["targetInfos"] if t["type"] == "page"]
        self.session = self.call(
            "Target.attachToTarget", targetId=tabs[0]["targetId"], flatten=True
        )

    def call(self, method: str, **params: Any) -> Any:
        number = next(NUMBERS) + 1
        command = {"id": number, "method": method, "params": params, **self.session}
        body = json.dumps(command).encode().ljust(126)
        self.socket.sendall(b"\x81\xfe" + len(body).to_bytes(2) + bytes(4) + body)
        while True:
            length = self.stream.read(2)[1]
            if length > 125:
                length = int.from_bytes(self.stream.read(2 if length == 126 else 8))
            answer = json.loads(self.stream.read(length))
            if answer.get("id") == number:
                return answer["result"]

    def load(self, page: str, images: int) -> float:
        """Milliseconds from the command until the load event."""
        start = time.monotonic()
        failure = self.call("Page.navigate", url=f"{self.site}/{page}").get("errorText")
        script = """new Promise(done => document.readyState == "complete" ? done() : onload = done)
            .then(() => [...document.images].filter(it => it.naturalWidth).length)"""
        shown = self.call("Runtime.evaluate", expression=script, awaitPromise=True)["result"]
        if failure or shown["value"] != images:
            raise SystemExit(f"{page} did not load: {failure} {shown}")
        return (time.monotonic() - start) * 1000


def page(rig: Rig, images: int) -> str:
    """A new page, whose images of 10 KiB no cache has."""
    number = next(NUMBERS)
    (rig.folder / "image.gif").write_bytes(GIF.ljust(10 << 10, b"\0"))
    tags = "".join(f'<img src="image.gif?{number}-{each}">' for each in range(images))
    (rig.folder / f"{number}.html").write_text(f"<link rel=icon href=data:,><p>hello</p>{tags}")
    return f"{number}.html"


def grants(rig: Rig, server: str) -> list[str]:
    return rig.sandbox(443, server)[4:-1]


@contextmanager
def peer(rig: Rig, flags: list[str]) -> Iterator[list[str]]:
    """Its command line. The profile is in memory, as Bulkhead's is."""
    key = ["openssl", "pkey", "-in", f"{rig.folder}/leaf.key", "-pubout", "-out", "key"]
    if not Path("key").exists():
        output(*key, "-outform", "der")
    pin = base64.b64encode(hashlib.sha256(Path("key").read_bytes()).digest()).decode()
    with tempfile.TemporaryDirectory(dir="/dev/shm", ignore_cleanup_errors=True) as profile:
        own = [f"--user-data-dir={profile}", f"--ignore-certificate-errors-spki-list={pin}"]
        yield ["env", f"HOME={profile}", CHROMIUM, *flags, *own]


@contextmanager
def bare(rig: Rig, server: str, flags: list[str]) -> Iterator[Client]:
    with (
        peer(rig, [*flags, "--remote-debugging-port=0", "about:blank"]) as argv,
        subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, process_group=0) as browser,
    ):
        try:
            url = next(line.split()[-1] for line in browser.stderr or [] if "ws://" in line)
            yield Client(url, f"https://localhost:{rig.ports[server]}")
        finally:
            os.killpg(browser.pid, 9)


@contextmanager
def sandboxed(rig: Rig, server: str, name: str = "bench") -> Iterator[Client]:
    url = output(rig.binary, "browser", "start", "--name", name, *grants(rig, server))
    try:
        yield Client(url.strip(), f"https://{NAME}")
    finally:
        output(rig.binary, "rm", name)


Opener = Callable[[], AbstractContextManager[Client]]


def openers(rig: Rig, server: str) -> dict[str, Opener]:
    peers: dict[str, Opener] = {k: partial(bare, rig, server, v) for k, v in PEERS.items()}
    return {**peers, OURS: partial(sandboxed, rig, server)}


def start(rig: Rig) -> None:
    def first_page(opener: Opener) -> float:
        name, began = page(rig, 0), time.monotonic()
        with opener() as client:
            client.load(name, 0)
            return time.monotonic() - began

    each = {name: partial(first_page, it) for name, it in openers(rig, "http2").items()}
    rig.report("`start` to the first page", "s", rig.turns(each, 7), peers=2)


def text(rig: Rig) -> None:
    def timed(*argv: str) -> float:
        began = time.monotonic()
        if "hello" not in subprocess.check_output(argv, text=True, stderr=subprocess.DEVNULL):
            raise SystemExit(f"{argv} printed no page")
        return time.monotonic() - began

    def dump(flags: list[str]) -> float:
        with peer(rig, flags) as argv:
            return timed(*argv, "--dump-dom", f"https://localhost:{rig.ports['http2']}/{name}")

    name = page(rig, 0)
    ours = [rig.binary, "browser", "text", *grants(rig, "http2"), f"https://{NAME}/{name}"]
    peers = {label: partial(dump, flags) for label, flags in PEERS.items()}
    samples = rig.turns({**peers, OURS: partial(timed, *ours)}, 5)
    rig.report("`text`, start to exit", "s", samples, peers=2)


def resources(rig: Rig) -> None:
    def median(client: Client) -> float:
        return statistics.median(client.load(page(rig, 100), 100) for _ in range(3))

    for server, version in [("http2", "HTTP/2"), ("https", "HTTP/1.1")]:
        with ExitStack() as stack:
            clients = {k: stack.enter_context(v()) for k, v in openers(rig, server).items()}
            each = {name: partial(median, client) for name, client in clients.items()}
            # The browsers are still starting up during their first loads.
            for measure in each.values():
                measure()
            rig.report(f"100 images over {version}", "ms", rig.turns(each, 5), peers=2)


def tasks(rig: Rig) -> None:
    names, began = [f"task-{number}" for number in range(rig.size(10))], time.monotonic()
    heavy = page(rig, 100)
    with ExitStack() as stack:

        def task(name: str) -> None:
            stack.enter_context(sandboxed(rig, "http2", name)).load(heavy, 100)

        with ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(task, names))
        took = time.monotonic() - began
        rig.note(f"{len(names)} tasks at once, until each has loaded 100 images", "s", took)
        stats = [json.loads(rig.do("stats", name, "--json")) for name in names]
        rig.note("The cgroup of each", "MB", *(it["memory_bytes"] / 1e6 for it in stats))
        rig.note("Its PSS, with its keeper", "MB", *(pss(family(keeper(it))) for it in names))


if __name__ == "__main__":
    main(__doc__, nginx, start, text, resources, tasks)

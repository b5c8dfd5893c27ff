#!/usr/bin/env python3
"""Inspected requests, downloads and uploads, beside direct TLS and mitmproxy.

Bulkhead swaps a handle in each request and searches each response for echoes. mitmproxy only
relays, with streaming on. It comes from bench/install-peers.
"""

import os
import socket
import ssl
import statistics
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from harness import OURS, ROOT, main, megabytes, output
from rig import NAME, Rig, free_port, nginx, server

MITMDUMP = ROOT / "target/bench-peers/mitmproxy/bin/mitmdump"
VERSIONS = {"https": "HTTP/1.1", "http2": "HTTP/2"}
SECRET = "--secret", f"BENCH_KEY@{NAME}"
# Runs the rest of its arguments with the key, or its handle, in a header.
WITH_KEY = ["sh", "-c", 'exec "$@" -H "Authorization: Bearer $BENCH_KEY"', "sh"]

Route = tuple[list[str], str, list[str]]


@contextmanager
def routes(rig: Rig, listener: str) -> Iterator[dict[str, Route]]:
    """For each contender: what comes before curl, the site, and curl's options."""
    port, home = free_port(), rig.folder / "mitmproxy"
    site, ca = f"https://localhost:{rig.ports[listener]}", f"{rig.folder}/ca.pem"
    settings = [f"confdir={home}", f"ssl_verify_upstream_trusted_ca={ca}", "stream_large_bodies=1m"]
    argv = [str(MITMDUMP), "-q", "--listen-host", "127.0.0.1", "-p", str(port)]
    proxied = ["-x", f"127.0.0.1:{port}", "--cacert", f"{home}/mitmproxy-ca-cert.pem"]
    with server([*argv, *(word for it in settings for word in ["--set", it])], port):
        yield {
            "direct": (WITH_KEY, site, ["--cacert", ca]),
            "mitmproxy": (WITH_KEY, site, proxied),
            OURS: ([*rig.sandbox(443, listener, *SECRET), *WITH_KEY], f"https://{NAME}", []),
        }


def latency(rig: Rig) -> None:
    def median(name: str, before: list[str], site: str, options: list[str]) -> float:
        count = rig.size(400 if name == "mitmproxy" else 2000)
        each = ["-o", "/dev/null", "-w", "%{time_total} ", f"{site}/small?[1-{count}]"]
        times = output(*before, "curl", "-fsS", *options, *each).split()
        return statistics.median(map(float, times)) * 1000

    for listener, version in VERSIONS.items():
        with routes(rig, listener) as ways:
            each = {name: partial(median, name, *route) for name, route in ways.items()}
            rig.report(f"A request over {version}", "ms", rig.turns(each, 3), peers=2)


def download(rig: Rig) -> None:
    def speed(name: str, before: list[str], site: str, options: list[str]) -> float:
        return rig.download(rig.size(64 if name == "mitmproxy" else 512), before, site, *options)

    for listener, version in VERSIONS.items():
        with routes(rig, listener) as ways:
            each = {name: partial(speed, name, *route) for name, route in ways.items()}
            rig.report(f"A download over {version}", "GB/s", rig.turns(each, 5), peers=2)


def sink(listener: socket.socket, context: ssl.SSLContext, mebibytes: int) -> None:
    """Takes one upload, and keeps none of it."""
    with context.wrap_socket(listener.accept()[0], server_side=True) as client:
        stream = client.makefile("rb")
        while stream.readline() != b"\r\n":
            pass
        length = sum(len(stream.read(1 << 20)) for _ in range(mebibytes))
        client.sendall(b"HTTP/1.0 200 OK\r\n\r\n%d\n" % length)
        client.unwrap()


def upload(rig: Rig) -> None:
    context, size = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), rig.size(2048)
    context.load_cert_chain(rig.folder / "leaf.pem", rig.folder / "leaf.key")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        rig.ports["sink"] = listener.getsockname()[1]
        threading.Thread(target=sink, args=(listener, context, size), daemon=True).start()
        curl = f'curl -fsS -T f -H Expect: -H "Authorization: $BENCH_KEY" https://{NAME}'
        script = f"truncate -s {size}M f && {curl} && cat"
        argv = [*rig.sandbox(443, "sink", *SECRET), "sh", "-c", script]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
            assert run.stdout and int(run.stdout.readline()) == size << 20
            peak = megabytes(f"{run.pid}/status", "VmHWM")
    rig.note(f"The supervisor's peak memory (RSS) over an upload of {size:,} MiB", "MB", peak)


if __name__ == "__main__":
    os.environ["BENCH_KEY"] = f"sk-ant-api03-{os.urandom(47).hex()}"
    main(__doc__, nginx, latency, download, upload)

#!/usr/bin/env python3
"""Inspected requests, downloads and uploads, beside direct TLS and mitmproxy.

Bulkhead swaps a handle in each request and searches each response for echoes. mitmproxy only
relays, with streaming on. It is installed into target/bench-venv on first use.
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
from pathlib import Path

import rig
from rig import GIB, NAME, ROOT, Rig, output

COUNT = 2000
SECRET = "--secret", f"BENCH_KEY@{NAME}"
# Runs the rest of its arguments with the key, or its handle, in a header.
WITH_KEY = ["sh", "-c", 'exec "$@" -H "Authorization: Bearer $BENCH_KEY"', "sh"]

Route = tuple[list[str], str, list[str]]


@contextmanager
def routes(setup: Rig, server: str) -> Iterator[dict[str, Route]]:
    """For each contender: what comes before curl, the site, and curl's options."""
    venv = ROOT / "target/bench-venv"
    if not (venv / "bin/mitmdump").exists():
        subprocess.run(["/usr/bin/python3", "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-q", "mitmproxy"], check=True)
    port, home = rig.free_port(), setup.folder / "mitmproxy"
    site, ca = f"https://localhost:{setup.ports[server]}", f"{setup.folder}/ca.pem"
    settings = [f"confdir={home}", f"ssl_verify_upstream_trusted_ca={ca}", "stream_large_bodies=1m"]
    argv = [f"{venv}/bin/mitmdump", "-q", "--listen-host", "127.0.0.1", "-p", str(port)]
    proxied = ["-x", f"127.0.0.1:{port}", "--cacert", f"{home}/mitmproxy-ca-cert.pem"]
    with rig.server([*argv, *(word for it in settings for word in ["--set", it])], port):
        yield {
            "direct": (WITH_KEY, site, ["--cacert", ca]),
            "bulkhead": ([*setup.sandbox(443, server, *SECRET), *WITH_KEY], f"https://{NAME}", []),
            "mitmproxy": (WITH_KEY, site, proxied),
        }


def latency(setup: Rig) -> None:
    def median(before: list[str], site: str, options: list[str], count: int) -> float:
        each = ["-o", "/dev/null", "-w", "%{time_total} ", f"{site}/small?[1-{count}]"]
        times = output(*before, "curl", "-fsS", *options, *each).split()
        return statistics.median(map(float, times)) * 1000

    for server, version in [("https", "HTTP/1.1"), ("http2", "HTTP/2")]:
        with routes(setup, server) as each:
            setup.compare(
                f"a request on a kept {version} connection, ms",
                {
                    name: partial(median, *route, COUNT // (5 if name == "mitmproxy" else 1))
                    for name, route in each.items()
                },
            )


def download(setup: Rig) -> None:
    def speed(before: list[str], site: str, options: list[str], is_slow: bool) -> float:
        name, size = ("medium", GIB // 8) if is_slow else ("big", GIB)
        return rig.download(before, f"{site}/{name}", *options, size=size)

    for server, version in [("https", "HTTP/1.1"), ("http2", "HTTP/2")]:
        with routes(setup, server) as each:
            setup.compare(
                f"a download over {version}, GB/s",
                {name: partial(speed, *it, name == "mitmproxy") for name, it in each.items()},
            )


def sink(listener: socket.socket, context: ssl.SSLContext) -> None:
    """Takes one upload of 2 GiB, and keeps none of it."""
    with context.wrap_socket(listener.accept()[0], server_side=True) as client:
        stream = client.makefile("rb")
        while stream.readline() != b"\r\n":
            pass
        length = sum(len(stream.read(1 << 20)) for _ in range(2 * GIB >> 20))
        client.sendall(b"HTTP/1.0 200 OK\r\n\r\n%d\n" % length)
        client.unwrap()


def upload(setup: Rig) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(setup.folder / "leaf.pem", setup.folder / "leaf.key")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        setup.ports["sink"] = listener.getsockname()[1]
        threading.Thread(target=sink, args=(listener, context), daemon=True).start()
        curl = f'curl -fsS -T f -H Expect: -H "Authorization: $BENCH_KEY" https://{NAME}'
        script = f"truncate -s 2G f && {curl} && cat"
        argv = [*setup.sandbox(443, "sink", *SECRET), "sh", "-c", script]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
            assert run.stdout and int(run.stdout.readline()) == 2 * GIB
            status = Path(f"/proc/{run.pid}/status").read_text()
    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    print(f"\nthe supervisor's peak memory (RSS) over a 2 GiB upload: {peak:.1f} MB")


if __name__ == "__main__":
    os.environ["BENCH_KEY"] = f"sk-ant-api03-{os.urandom(47).hex()}"
    rig.main(__doc__, latency, download, upload)

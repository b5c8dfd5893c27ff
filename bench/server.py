#!/usr/bin/env python3
"""The server, beside bubblewrap in one run."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

from harness import BLOCK, OURS, Bench, family, keeper, main, megabytes, pss, timed, write_noise
from start import AT_ONCE, BASELINE, bubblewrap


class Client:
    """One connection, which is kept open."""

    def __init__(self, address: str, key: str) -> None:
        self.connection = HTTPConnection(address)
        self.connection.connect()
        self.headers = {"Authorization": f"Bearer {key}"}

    def call(self, method: str, path: str, body: str = "") -> bytes:
        self.connection.request(method, f"/v1/sandboxes{path}", body.encode(), self.headers)
        answer = self.connection.getresponse()
        text = answer.read()
        if answer.status >= 300:
            raise SystemExit(f"{method} {path}: {answer.status} {text!r}")
        return text

    def start(self) -> tuple[str, float]:
        """A sandbox that has run a command, and the milliseconds that this took."""
        began = time.perf_counter()
        name = json.loads(self.call("POST", ""))["id"]
        lines = self.call("POST", f"/{name}/commands", '{"argv": ["/bin/true"]}')
        took = (time.perf_counter() - began) * 1000
        if json.loads(lines.splitlines()[-1])["code"] != 0:
            raise SystemExit(lines.decode())
        return name, took

    def cycle(self) -> float:
        name, took = self.start()
        self.call("DELETE", f"/{name}")
        return took

    def time_list(self) -> float:
        began = time.perf_counter()
        self.call("GET", "?limit=10")
        return (time.perf_counter() - began) * 1000


@dataclass
class Server(Bench):
    pid: int = 0
    address: str = ""
    key: str = ""

    def client(self) -> Client:
        return Client(self.address, self.key)


@contextmanager
def serve(bench: Bench) -> Iterator[Server]:
    key = bench.do("token", "create", "bench").strip()
    argv = [bench.binary, "serve", "--listen", "127.0.0.1:0"]
    with (
        open("log", "wb") as log,
        subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            assert server.stdout is not None
            address = server.stdout.readline().strip().rpartition("/")[2]
            yield Server(**vars(bench), pid=server.pid, address=address, key=key)
        finally:
            server.terminate()


def create(bench: Server) -> None:
    each = {BASELINE: partial(timed, bubblewrap()), OURS: partial(Client.cycle, bench.client())}
    bench.report("A start", "ms", bench.turns(each, 300, BLOCK, pause=0.1))


def crowd(bench: Server) -> None:
    count = bench.size(AT_ONCE)
    clients = [bench.client() for _ in range(count)]
    samples: dict[str, list[float]] = {BASELINE: [], OURS: []}
    with ThreadPoolExecutor(count) as pool:
        for _ in range(bench.rounds(6)):
            time.sleep(0.5)
            samples[BASELINE] += pool.map(timed, [bubblewrap()] * count)
            time.sleep(0.5)
            for name, took in list(pool.map(Client.start, clients)):
                samples[OURS].append(took)
                clients[0].call("DELETE", f"/{name}")
    bench.report(f"A start, {count} clients at once", "ms", samples)


def cpu_seconds(pids: list[int]) -> float:
    """By each process's own clock, as `clock_getcpuclockid` names it."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def idle(bench: Server) -> None:
    client, names, before = bench.client(), list[str](), megabytes("meminfo", "MemAvailable")
    creates: dict[str, list[float]] = {}
    lists: dict[str, list[float]] = {}
    for count in map(bench.size, [10, 1000]):
        names += [client.start()[0] for _ in range(count - len(names))]
        os.sync()
        creates[f"among {count:,}"] = [client.cycle() for _ in range(bench.rounds(100))]
        lists[f"among {count:,}"] = [client.time_list() for _ in range(bench.rounds(500))]
    bench.report("A start", "ms", creates, plot=False)
    bench.report("Listing a page of 10", "ms", lists, plot=False)
    # Each is measured once more, five seconds after its last call.
    time.sleep(7)
    pids = [bench.pid, *(pid for name in names for pid in family(keeper(name)))]
    began, used = time.perf_counter(), cpu_seconds(pids)
    time.sleep(bench.rounds(10))
    share = (cpu_seconds(pids) - used) / (time.perf_counter() - began)
    fall = before - megabytes("meminfo", "MemAvailable")
    bench.note(f"CPU of {len(names):,} idle sandboxes and the server", "% of a core", share * 100)
    bench.note("Memory (PSS) for each", "MB", pss(pids) / len(names))
    bench.note("The same with the kernel's, by `MemAvailable`", "MB", fall / len(names))
    client = bench.client()
    for name in names:
        client.call("DELETE", f"/{name}")


def files(bench: Server) -> None:
    name, size = bench.client().start()[0], bench.size(1024)
    write_noise(Path("big"), size)
    curl = ["curl", "-fsS", "-H", f"Authorization: Bearer {bench.key}"]
    curl.append(f"http://{bench.address}/v1/sandboxes/{name}/files?path=big")
    Path(f"/proc/{bench.pid}/clear_refs").write_text("5")
    for way, options in [("up", ["-T", "big"]), ("down, to a file", ["-o", "back"])]:
        bench.note(f"{size:,} MiB {way}", "GB/s", (size << 20) / timed([*curl, *options]) / 1e6)
    peak = megabytes(f"{bench.pid}/status", "VmHWM")
    bench.note("The server's peak memory (RSS) meanwhile", "MB", peak)
    subprocess.run(["cmp", "big", "back"], check=True)
    bench.client().call("DELETE", f"/{name}")


if __name__ == "__main__":
    main(__doc__, serve, create, crowd, idle, files)

#!/usr/bin/env python3
"""The server, beside bubblewrap in one run.

Usage: bench/server.py [--binary PATH] [--rounds N] [--idle N] [create] [crowd] [idle] [files]
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import start
from start import AT_ONCE, BASELINE, BLOCK, ROOT, compare, family, pss_kb, timed

GIB = 1 << 30
OURS = "create and first command"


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
class Bench:
    binary: str
    rounds: int
    idle: int
    pid: int
    address: str
    key: str

    def client(self) -> Client:
        return Client(self.address, self.key)

    def bubblewrap(self) -> list[str]:
        return [*start.wrappers(self.binary)[BASELINE], "/bin/true"]

    def processes(self) -> list[int]:
        """The server, the keepers, and all beneath those."""
        said = Path(os.environ["BULKHEAD_HOME"]).glob("store/sandboxes/*/running.json")
        keepers = [json.loads(file.read_text())["pid"] for file in said]
        return [self.pid, *(pid for keeper in keepers for pid in family(keeper))]


def create(bench: Bench) -> None:
    client = bench.client()
    samples: dict[str, list[float]] = {BASELINE: [], OURS: []}
    for _ in range(max(bench.rounds // BLOCK, 1)):
        time.sleep(0.1)
        samples[BASELINE] += [timed(bench.bubblewrap()) for _ in range(BLOCK)]
        time.sleep(0.1)
        samples[OURS] += [client.cycle() for _ in range(BLOCK)]
    compare("one at a time, ms", samples)


def crowd(bench: Bench) -> None:
    clients, argv = [bench.client() for _ in range(AT_ONCE)], bench.bubblewrap()
    samples: dict[str, list[float]] = {BASELINE: [], OURS: []}
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for _ in range(max(bench.rounds // AT_ONCE, 1)):
            time.sleep(0.5)
            samples[BASELINE] += pool.map(timed, [argv] * AT_ONCE)
            time.sleep(0.5)
            for name, took in list(pool.map(Client.start, clients)):
                samples[OURS].append(took)
                clients[0].call("DELETE", f"/{name}")
    compare(f"{AT_ONCE} clients at once, ms each", samples)


def available_kb() -> int:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("MemAvailable:"))


def cpu_seconds(pids: list[int]) -> float:
    """By each process's own clock, as `clock_getcpuclockid` names it."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def idle(bench: Bench) -> None:
    client, names, before = bench.client(), list[str](), available_kb()
    creates: dict[str, list[float]] = {}
    lists: dict[str, list[float]] = {}
    for count in [10, bench.idle]:
        names += [client.start()[0] for _ in range(count - len(names))]
        os.sync()
        creates[f"with {count}"] = [client.cycle() for _ in range(100)]
        lists[f"with {count}"] = [client.time_list() for _ in range(500)]
    compare(f"{OURS}, ms", creates)
    compare("list a page of 10, ms", lists)
    # Each is measured once more, five seconds after its last call.
    time.sleep(7)
    pids = bench.processes()
    began, used = time.perf_counter(), cpu_seconds(pids)
    time.sleep(10)
    share = (cpu_seconds(pids) - used) / (time.perf_counter() - began)
    print(f"\n{len(names)} idle sandboxes with the server: {share:.2%} of a core")
    print(f"PSS for each: {sum(map(pss_kb, pids)) / len(names) / 1000:.2f} MB")
    print(f"fall of MemAvailable for each: {(before - available_kb()) / len(names) / 1000:.2f} MB")
    client = bench.client()
    for name in names:
        client.call("DELETE", f"/{name}")


def files(bench: Bench) -> None:
    name = bench.client().start()[0]
    with open("big", "wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(GIB >> 20))
    curl = ["curl", "-fsS", "-H", f"Authorization: Bearer {bench.key}"]
    curl.append(f"http://{bench.address}/v1/sandboxes/{name}/files?path=big")
    Path(f"/proc/{bench.pid}/clear_refs").write_text("5")
    print()
    for way, options in [("up", ["-T", "big", "-o", "/dev/null"]), ("down", ["-o", "back"])]:
        began = time.perf_counter()
        subprocess.run([*curl, *options], check=True)
        speed = GIB / (time.perf_counter() - began) / 1e9
        status = Path(f"/proc/{bench.pid}/status").read_text().splitlines()
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM:"))
        print(f"1 GiB {way}: {speed:.2f} GB/s, and the server's peak RSS is {peak / 1000:.1f} MB")
    subprocess.run(["cmp", "big", "back"], check=True)
    bench.client().call("DELETE", f"/{name}")


def main() -> None:
    parts: list[Callable[[Bench], None]] = [create, crowd, idle, files]
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/bulkhead")
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--idle", type=int, default=1000)
    parser.add_argument("parts", nargs="*", metavar="|".join(named))
    arguments = parser.parse_args()
    binary = str(arguments.binary.resolve())
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.environ["BULKHEAD_HOME"] = f"{scratch}/state"
        os.chdir(scratch)
        key = subprocess.check_output([binary, "token", "create", "bench"], text=True).strip()
        argv = [binary, "serve", "--listen", "127.0.0.1:0"]
        with (
            open("log", "wb") as log,
            subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=log, text=True) as server,
        ):
            try:
                assert server.stdout is not None
                address = server.stdout.readline().strip().rpartition("/")[2]
                bench = Bench(binary, arguments.rounds, arguments.idle, server.pid, address, key)
                for name in arguments.parts or named:
                    named[name](bench)
            finally:
                server.terminate()
                left = subprocess.check_output([binary, "ls", "-q"], text=True).split()
                if left:
                    subprocess.run([binary, "rm", "--force", *left], check=False)


if __name__ == "__main__":
    main()

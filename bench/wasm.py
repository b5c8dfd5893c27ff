#!/usr/bin/env python3
"""A line of code beside the host's Python, and one module beside other engines, in one run.

The peers come from bench/install-peers. The guests are kept in target/bench-home.
For the times in process: cargo run --release --example in_process
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from harness import OURS, ROOT, Bench, main, timed

PEERS = ROOT / "target/bench-peers"

# The binary form, since not every engine reads text. `spin` is how often it mixes a word of memory.
HEAD = bytes.fromhex(
    "0061736d01000000 010401600000 03020100 0503010001071302 066d656d6f72790200 065f73746172740000"
)


def module(spin: int) -> bytes:
    count = bytes(spin >> shift & 0x7F | (0x80 if shift < 28 else 0) for shift in range(0, 35, 7))
    # n = spin; do { m[n & 0xffc] = m[n & 0xffc] * 31 + n } while (--n)
    place = "2000 41fc1f 71"
    loop = f"2100 0340 {place} {place} 280200 411f 6c 2000 6a 360200 2000 4101 6b 2200 0d00 0b 0b"
    body = bytes.fromhex("01017f 41") + count + bytes.fromhex(loop)
    return HEAD + bytes([0x0A, len(body) + 2, 1, len(body)]) + body


@contextmanager
def guests(bench: Bench) -> Iterator[Bench]:
    os.environ["BULKHEAD_HOME"] = str(ROOT / "target/bench-home")
    bench.do("setup", "wasm", "--from", str(ROOT / "target/test-wasm"))
    os.environ.update(XDG_CACHE_HOME=str(bench.folder), WASMER_DIR=str(bench.folder))
    os.chdir(bench.folder)
    yield bench


def line(bench: Bench) -> None:
    commands = {
        "`python3`": ["/usr/bin/python3", "-c", "print(1)"],
        "JavaScript": [bench.binary, "code", "-l", "javascript", "-c", "console.log(1)"],
        "Python": [bench.binary, "code", "-l", "python", "-c", "print(1)"],
    }
    bench.report("`code`, one line", "ms", bench.starts(commands, 300))


def engines(bench: Bench) -> None:
    wasmtime, wasmer = str(PEERS / "wasmtime_cli/wasmtime"), str(PEERS / "wasmer/bin/wasmer")
    (loader,) = (PEERS / "debian/usr/lib").glob("*-linux-gnu/ld-linux*")
    wasmedge = [str(loader), "--library-path", str(loader.parent)]
    wasmedge.append(str(PEERS / "debian/usr/bin/wasmedge"))
    commands = {
        "Wasmtime": [wasmtime, "run", "m.wasm"],
        "Wasmtime with fuel": [wasmtime, "run", "-W", f"fuel={2**62}", "m.wasm"],
        "Wasmer": [wasmer, "run", "m.wasm"],
        "WasmEdge": [*wasmedge, "run", "aot.so"],
        OURS: [bench.binary, "wasm", "--cpus", "none", "m.wasm"],
    }

    def prepare(spin: int) -> None:
        Path("m.wasm").write_bytes(module(spin))
        # The others cache what they compile. WasmEdge would interpret.
        subprocess.run([*wasmedge, "compile", "m.wasm", "aot.so"], check=True, capture_output=True)
        for argv in commands.values():
            timed(argv)

    prepare(1)
    bench.report("`wasm`, start to exit", "ms", bench.starts(commands, 100), peers=4)
    prepare(bench.size(3 * 10**8))
    each = {name: partial(timed, argv) for name, argv in commands.items()}
    bench.report("`wasm`, a tight loop", "ms", bench.turns(each, 3), peers=4)


if __name__ == "__main__":
    main(__doc__, guests, line, engines)

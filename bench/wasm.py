#!/usr/bin/env python3
"""A line of code beside the host's Python, and one module beside other engines, in one run.

Usage: bench/wasm.py [--binary PATH] [--home DIR] [--peers DIR] [line] [engines]

The peers come from bench/install-engines. `--home` is a BULKHEAD_HOME with the guests set up.
For the times in process: cargo run --release --example in_process
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from start import BLOCK, ROOT, compare, timed

Commands = dict[str, list[str]]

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


def race(title: str, commands: Commands, rounds: int, block: int) -> None:
    samples: dict[str, list[float]] = {name: [] for name in commands}
    for argv in commands.values():
        timed(argv)
    for _ in range(max(rounds // block, 1)):
        for name, argv in commands.items():
            time.sleep(0.1)
            samples[name] += [timed(argv) for _ in range(block)]
    compare(title, samples)


def line(binary: str, _peers: Path, rounds: int) -> None:
    commands = {
        "/usr/bin/python3": ["/usr/bin/python3", "-c", "print(1)"],
        "code --lang javascript": [binary, "code", "-l", "javascript", "-c", "console.log(1)"],
        "code --lang python": [binary, "code", "-l", "python", "-c", "print(1)"],
    }
    race("one line, ms", commands, rounds, BLOCK)


def engines(binary: str, peers: Path, rounds: int) -> None:
    wasmtime, wasmer = str(peers / "wasmtime_cli/wasmtime"), str(peers / "wasmer/bin/wasmer")
    (loader,) = (peers / "debian/usr/lib").glob("*-linux-gnu/ld-linux*")
    wasmedge = [str(loader), "--library-path", str(loader.parent)]
    wasmedge.append(str(peers / "debian/usr/bin/wasmedge"))
    for title, spin, count in [("start to exit, ms", 1, rounds // 3), ("busy, ms", 3 * 10**8, 3)]:
        Path("m.wasm").write_bytes(module(spin))
        # The other two cache what they compile. WasmEdge would interpret.
        subprocess.run([*wasmedge, "compile", "m.wasm", "aot.so"], check=True, capture_output=True)
        commands = {
            "wasmtime": [wasmtime, "run", "m.wasm"],
            "wasmtime, with fuel": [wasmtime, "run", "-W", f"fuel={2**62}", "m.wasm"],
            "wasmer": [wasmer, "run", "m.wasm"],
            "wasmedge, precompiled": [*wasmedge, "run", "aot.so"],
            "bulkhead wasm": [binary, "wasm", "--cpus", "none", "m.wasm"],
        }
        race(title, commands, count, BLOCK if spin == 1 else 1)


def main() -> None:
    parts = {part.__name__: part for part in (line, engines)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/bulkhead")
    parser.add_argument("--home", type=Path, default=ROOT / "target/bench-home")
    parser.add_argument("--peers", type=Path, default=ROOT / "target/bench-engines")
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    arguments = parser.parse_args()
    binary, peers = str(arguments.binary.resolve()), arguments.peers.resolve()
    os.environ["BULKHEAD_HOME"] = str(arguments.home.resolve())
    subprocess.run([binary, "setup", "wasm"], check=True)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.environ.update(XDG_CACHE_HOME=scratch, WASMER_DIR=scratch)
        os.chdir(scratch)
        for name in arguments.parts or parts:
            parts[name](binary, peers, arguments.rounds)


if __name__ == "__main__":
    main()

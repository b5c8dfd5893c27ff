#!/usr/bin/env python3
"""Rewrites crates/bulkhead/start.ld, the list of the code that `run`, `exec` and `code` execute.

The linker puts that code side by side, so the rest of the binary costs a start no page faults and
no memory. A stale list only loses some of that. Run this on x86-64, as root, when bench/start.py
shows it. It sets a breakpoint on every function of a release build, and notes which are hit.
"""

import argparse
import bisect
import ctypes
import os
import re
import signal
import struct
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RUNS = [
    "run -- /bin/echo",
    "run -- /bin/sleep 2",
    "run --allow @pypi --name a --timeout 9s --memory 1G --env A=b --report report -- /bin/true",
    "run --policy policy.toml -- /bin/true",
    "exec kept -- /bin/echo",
    "code -l javascript -c console.log(1)",
    "code -l python -c print(1)",
]
POLICY = 'version = 1\nprofile = "dev"\n[network]\nallow = ["a.test"]\n'
# In a dependency's symbols, only this tells one instance of a generic function from hundreds.
HASH = "17h[0-9a-f]{16}E"
TRACEME, PEEKTEXT, PEEKUSER, POKETEXT, POKEUSER, CONT, DETACH = 0, 1, 3, 4, 6, 7, 17
SETOPTIONS, FOLLOW_FORK_VFORK_CLONE_EXEC, EVENT_EXEC = 0x4200, 0x1E, 4
RIP, WAIT_ALL, BREAKPOINT = 128, 0x40000000, 0xCC

ptrace = ctypes.CDLL(None).ptrace
ptrace.argtypes, ptrace.restype = [ctypes.c_long] * 4, ctypes.c_long


def build(folder: Path) -> tuple[Path, Path]:
    """A release binary with its symbols, and the linker's map of it."""
    flags = ["-C", "strip=none", "-C", f"link-arg=-Wl,-Map={folder}/map"]
    cargo = ["cargo", "rustc", "--release", "-p", "bulkhead", "--bin", "bulkhead", "--", *flags]
    subprocess.run(cargo, cwd=ROOT, check=True)
    return ROOT / "target/release/bulkhead", folder / "map"


def functions(binary: Path) -> set[int]:
    table = subprocess.check_output(["readelf", "-sW", binary], text=True).splitlines()
    return {int(line.split()[1], 16) for line in table if " FUNC " in line} - {0}


def plant(image: bytes, addresses: set[int]) -> tuple[bytes, dict[int, int]]:
    """The image with a breakpoint at each address, and the bytes that they replace."""
    planted, replaced = bytearray(image), {}
    table, count = struct.unpack_from("<Q", image, 32)[0], struct.unpack_from("<H", image, 56)[0]
    for index in range(count):
        kind, _, offset, start, _, size = struct.unpack_from("<IIQQQQ", image, table + 56 * index)
        for address in addresses if kind == 1 else ():
            if start <= address < start + size:
                replaced[address] = image[address - start + offset]
                planted[address - start + offset] = BREAKPOINT
    return bytes(planted), replaced


def load_address(pid: int, program: Path) -> int | None:
    """Where a process has the program. In a sandbox that has another path, but the same inode."""
    rows = map(str.split, Path(f"/proc/{pid}/maps").read_text().splitlines())
    own = (row[0] for row in rows if int(row[4]) == program.stat().st_ino)
    return next((int(place.split("-")[0], 16) for place in own), None)


def trace(program: Path, words: list[str], replaced: dict[int, int]) -> set[int]:
    first = os.fork()
    if first == 0:
        # An agent's commands have a pipe for input, which stays open.
        reader, writer = os.pipe()
        os.dup2(reader, 0)
        os.set_inheritable(writer, True)
        ptrace(TRACEME, 0, 0, 0)
        os.execv(program, [str(program), *words])
    os.waitpid(first, 0)
    ptrace(SETOPTIONS, first, 0, FOLLOW_FORK_VFORK_CLONE_EXEC)
    bases: dict[int, int | None] = {}
    ptrace(CONT, first, 0, 0)
    hit: set[int] = set()
    while True:
        try:
            pid, status = os.waitpid(-1, WAIT_ALL)
        except ChildProcessError:
            return hit
        if not os.WIFSTOPPED(status):
            if pid == first and status != 0:
                raise SystemExit(f"failed: bulkhead {' '.join(words)}")
            continue
        number, event = os.WSTOPSIG(status), status >> 16
        if event == EVENT_EXEC or pid not in bases:
            bases[pid] = load_address(pid, program)
        base = bases[pid]
        if base is not None and number == signal.SIGTRAP and not event:
            at = ptrace(PEEKUSER, pid, RIP, 0) - 1
            hit.add(at - base)
            ptrace(POKETEXT, pid, at, ptrace(PEEKTEXT, pid, at, 0) & ~0xFF | replaced[at - base])
            ptrace(POKEUSER, pid, RIP, at)
        passed = 0 if number in (signal.SIGTRAP, signal.SIGSTOP) else number
        ptrace(DETACH if base is None else CONT, pid, 0, passed)


def patterns(linker_map: Path, hit: set[int]) -> list[str]:
    """A pattern for each input section that was hit, without the hashes that our changes alter."""
    row = re.compile(r" *([0-9a-f]+) +[0-9a-f]+ +([0-9a-f]+) +\d+ +(\S+):\((\.text\S*)\)$")
    rows = filter(None, map(row.match, linker_map.read_text().splitlines()))
    sections = sorted((int(it[1], 16), it[3], it[4]) for it in rows if int(it[2], 16))
    found = set()
    for address in hit:
        _, file, section = sections[bisect.bisect(sections, address, key=lambda it: it[0]) - 1]
        if re.search(r"/\w*crt\w*\.o$", file):
            found.add(f"*{Path(file).name}({section})")
        elif not file.endswith(")"):
            section = re.sub(f"({HASH}).*", r"\1*", section)
            found.add(f"*({re.sub(r'Cs[0-9A-Za-z]+_|B[0-9A-Za-z]{1,2}_', '*_', section)})")
        else:
            member = re.sub(r"^[0-9a-f]{16}-", "*-", file[:-1].split("(")[-1])
            found.add(f"*:{'*' if 'rcgu' in member else member}({section})")
    return sorted(found - {"*(.text)"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--built", nargs=2, type=Path, metavar=("BINARY", "MAP"))
    parser.add_argument("--home", type=Path, default=ROOT / "target/bench-home")
    arguments = parser.parse_args()
    os.environ["BULKHEAD_HOME"] = str(arguments.home.resolve())
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        folder = Path(scratch)
        binary, linker_map = [path.resolve() for path in arguments.built or build(folder)]
        image, replaced = plant(binary.read_bytes(), functions(binary))
        (folder / "bulkhead").write_bytes(image)
        (folder / "bulkhead").chmod(0o755)
        subprocess.run(["git", "init", "-q", folder / "project"], check=True)
        os.chdir(folder / "project")
        Path("policy.toml").write_text(POLICY)
        subprocess.run([binary, "setup", "wasm"], check=True)
        subprocess.run([binary, *RUNS[0].split()], check=True)
        subprocess.run([binary, "create", "--name", "kept", "--lifetime", "10m"], check=True)
        # What only a later run needs goes after all that the first does.
        ordered: dict[str, None] = {}
        for run in RUNS:
            hit = trace(folder / "bulkhead", run.split(), replaced)
            ordered |= dict.fromkeys(patterns(linker_map, hit))
        subprocess.run([binary, "rm", "kept"], check=True)
    # A new compiler or dependency changes those hashes, and these then catch the functions.
    ordered |= dict.fromkeys([re.sub(HASH, "17h", pattern) for pattern in ordered])
    (ROOT / "crates/bulkhead/start.ld").write_text(
        "/* Written by scripts/order-start.py: the code that `run`, `exec` and `code` execute. */\n"
        "SECTIONS { .text.start : {\n" + "\n".join(ordered) + "\n} } INSERT AFTER .rodata;\n"
    )


if __name__ == "__main__":
    main()

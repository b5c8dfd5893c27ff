#!/usr/bin/env python3
"""Long-lived sandboxes, beside bubblewrap and a plain start in one run.

Usage: bench/kept.py [--binary PATH] [--rounds N] [--scale N] [command] [snapshots] [review]
                     [renames] [disk] [cycles]
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import start
from start import BASELINE, ROOT, compare, timed

FILES = 50_000
FILL = """
import os, sys
block = os.urandom((1 << 30) // 50_000)
for folder in range(int(sys.argv[2]) // 500):
    os.makedirs(f"{sys.argv[1]}/{folder}", exist_ok=True)
    for name in range(500):
        with open(f"{sys.argv[1]}/{folder}/{name}", "wb") as file:
            file.write(block)
"""
RENAME = """
import os, time
open("/tmp/a", "w")
began = time.perf_counter()
for _ in range(5000):
    os.rename("/tmp/a", "/tmp/b"); os.rename("/tmp/b", "/tmp/a")
print((time.perf_counter() - began) * 100)
"""
ROOMY = ["--profile", "dev"]
PYTHON = ["/usr/bin/python3", "-c"]


@dataclass
class Bench:
    binary: str
    rounds: int
    scale: int

    def do(self, *words: str) -> str:
        return subprocess.check_output([self.binary, *words], text=True)

    def time(self, *words: str) -> float:
        """Milliseconds, once the kernel has cleared up after the last command."""
        time.sleep(0.05)
        return timed([self.binary, *words])

    def fill(self, name: str, folder: str, files: int) -> None:
        self.do("exec", name, "--", *PYTHON, FILL, folder, str(files))


def command(bench: Bench) -> None:
    bench.do("create", "--name", "a")
    bench.do("create", "--name", "b", "--cpus", "none")
    bwrap = start.wrappers(bench.binary)[BASELINE]
    execs = {"exec": "a", "exec, no CPU quota": "b"}
    contenders = {title: [bench.binary, "exec", name, "--"] for title, name in execs.items()}
    start.start({BASELINE: bwrap, **contenders}, bench.rounds)
    keeper = next(
        int(path.parent.name)
        for path in Path("/proc").glob("[0-9]*/cmdline")
        if is_keeper(path, "b")
    )
    pss = sum(map(start.pss_kb, start.family(keeper))) / 1000
    print(f"idle PSS of one of two, MB: {pss:.2f}")
    bench.do("rm", "a", "b")


def is_keeper(cmdline: Path, name: str) -> bool:
    try:
        home = f"BULKHEAD_HOME={os.environ['BULKHEAD_HOME']}\0".encode()
        is_named = cmdline.read_bytes().startswith(f"bulkhead-keeper\0{name}".encode())
        return is_named and home in cmdline.with_name("environ").read_bytes()
    except OSError:
        return False


def snapshots(bench: Bench) -> None:
    bench.do("create", "--name", "a", *ROOMY)
    bench.fill("a", "/home/user/big", FILES * bench.scale)
    first = bench.time("snapshot", "a", "big")
    os.sync()
    samples: dict[str, list[float]] = {}

    def note(title: str, *words: str) -> None:
        samples.setdefault(title, []).append(bench.time(*words))

    for _ in range(max(bench.rounds // 20, 3)):
        note("run -- /bin/true", "run", *ROOMY, "--", "/bin/true")
        note("create", "create", "--name", "b", *ROOMY)
        bench.do("rm", "b")
        note("fork", "fork", "a", "b")
        bench.do("exec", "b", "--", "sh", "-c", "echo x >~/big/0/0")
        note("restore", "restore", "b", "big")
        bench.do("exec", "b", "--", "sh", "-c", "echo x >~/big/0/0")
        note("snapshot, one file changed", "snapshot", "b", "next", "--force")
        bench.do("rm", "b")
    compare(f"{bench.scale} GiB in {FILES * bench.scale} files, ms", samples)
    print(f"the first snapshot, ms: {first:.0f}")

    bench.do("exec", "a", "-d", "--", "sleep", "3600")
    for files in [500, 5000, 50_000, 500]:
        bench.fill("a", "/home/user/more", files)
        os.sync()
        took = bench.time("snapshot", "a", "next", "--force")
        print(f"a snapshot while a process runs, {files} files changed, ms: {took:.0f}")
    bench.do("rm", "a")
    bench.do("snapshots", "rm", "big", "next")


def review(bench: Bench) -> None:
    subprocess.run([*PYTHON, FILL, "../full", str(FILES * bench.scale)], check=True)
    os.mkdir("../empty")
    os.sync()
    samples: dict[str, list[float]] = {}
    for _ in range(max(bench.rounds // 20, 3)):
        for mode, folder in [("rw", "empty"), ("review", "empty"), ("review", "full")]:
            flags = ["--workspace", f"../{folder}", "--workspace-mode", mode]
            took = bench.time("run", *flags, "--", "/bin/true")
            samples.setdefault(f"{mode}, {folder}", []).append(took)
    compare("run in a workspace, ms", samples)


def renames(bench: Bench) -> None:
    bench.do("create", "--name", "a", *ROOMY)
    samples: dict[str, list[float]] = {}
    for title in ["before a snapshot", "after"]:
        samples[title] = [float(bench.do("exec", "a", "--", *PYTHON, RENAME)) for _ in range(3)]
        bench.do("snapshot", "a", "s", "--force")
    compare("rename of a file, microseconds", samples)
    bench.do("rm", "a")
    bench.do("snapshots", "rm", "s")


def disk(bench: Bench) -> None:
    """How far a writer at full speed gets past a limit of 256 MiB. It stops at 2 GiB by itself."""
    beyond = []
    for _ in range(10):
        bench.do("create", "--name", "a", *ROOMY, "--disk", "256M")
        write = ["dd", "if=/dev/zero", "of=/tmp/f", "bs=1M", "count=2048"]
        subprocess.run([bench.binary, "exec", "a", "--", *write], capture_output=True, check=False)
        size = bench.do("exec", "a", "--", "stat", "-c", "%s", "/tmp/f")
        beyond.append(int(size) / (1 << 20) - 256)
        bench.do("rm", "a")
    compare("past the disk limit, MiB", {"dd": beyond})


def leftovers() -> dict[str, int]:
    state = Path(os.environ["BULKHEAD_HOME"])
    keepers = [path for path in Path("/proc").glob("[0-9]*/cmdline") if is_keeper(path, "")]
    cgroups = [path for path, _, _ in os.walk("/sys/fs/cgroup") if "/bulkhead-" in path]
    return {
        "keepers": len(keepers),
        "open files, machine-wide": int(Path("/proc/sys/fs/file-nr").read_text().split()[0]),
        "mounts": len(Path("/proc/self/mountinfo").read_text().splitlines()),
        "cgroups": len(cgroups),
        "files, audit logs aside": sum(1 for _ in (state / "store").rglob("*")),
    }


def cycles(bench: Bench) -> None:
    def cycle() -> float:
        steps = [["create", "--name", "a"], ["exec", "a", "--", "touch", "/tmp/f"], ["rm", "a"]]
        return sum(timed([bench.binary, *step]) for step in steps)

    cycle()
    time.sleep(1)
    before = leftovers()
    compare("500 cycles, ms", {"create, exec, rm": [cycle() for _ in range(500)]})
    time.sleep(1)
    for kind, count in leftovers().items():
        print(f"{kind}: {before[kind]} before, {count} after")


def main() -> None:
    parts: dict[str, Callable[[Bench], None]] = {
        part.__name__: part for part in (command, snapshots, review, renames, disk, cycles)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/bulkhead")
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--scale", type=int, default=1, help="GiB, in 50,000 files each")
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    arguments = parser.parse_args()
    bench = Bench(str(arguments.binary.resolve()), arguments.rounds, arguments.scale)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.environ["BULKHEAD_HOME"] = f"{scratch}/state"
        os.mkdir(f"{scratch}/project")
        os.chdir(f"{scratch}/project")
        subprocess.run(["git", "init", "-q"], check=True)
        try:
            for name in arguments.parts or parts:
                parts[name](bench)
        finally:
            for name in bench.do("ls", "-q").split():
                bench.do("rm", "--force", name)


if __name__ == "__main__":
    main()

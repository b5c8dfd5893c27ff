#!/usr/bin/env python3
"""Long-lived sandboxes, beside bubblewrap and a plain start in one run."""

import os
import subprocess
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from harness import Bench, family, keeper, main, pss, timed
from start import BASELINE, bubblewrap

FILES = 50_000
FILL = """
import os, sys
block = os.urandom((1 << 30) // 50_000)
for folder in range(-(-int(sys.argv[2]) // 500)):
    os.makedirs(f"{sys.argv[1]}/{folder}", exist_ok=True)
    for name in range(min(int(sys.argv[2]), 500)):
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


def settled(bench: Bench, *words: str) -> float:
    """Milliseconds, once the kernel has cleared up after the last command."""
    time.sleep(0.05)
    return timed([bench.binary, *words])


def fill(bench: Bench, folder: str, files: int) -> None:
    bench.do("exec", "a", "--", *PYTHON, FILL, folder, str(files))


def bulk(bench: Bench) -> str:
    return f"{bench.scale:g} GiB in {bench.size(FILES):,} files"


def command(bench: Bench) -> None:
    bench.do("create", "--name", "a")
    bench.do("create", "--name", "b", "--cpus", "none")
    names = {"`exec`": "a", "`exec`, no CPU quota": "b"}
    execs = {key: [bench.binary, "exec", name, "--", "/bin/true"] for key, name in names.items()}
    bench.report("Start to exit", "ms", bench.starts({BASELINE: bubblewrap(), **execs}, 500))
    bench.note("Idle memory (PSS) of one of two", "MB", pss(family(keeper("b"))))
    bench.do("rm", "a", "b")


def snapshots(bench: Bench) -> None:
    bench.do("create", "--name", "a", *ROOMY)
    fill(bench, "/home/user/big", bench.size(FILES))
    bench.do("snapshot", "a", "big")
    os.sync()
    samples: dict[str, list[float]] = {}

    def note(*words: str) -> None:
        samples.setdefault(f"`{words[0]}`", []).append(settled(bench, *words))

    for _ in range(bench.rounds(25)):
        note("run", *ROOMY, "--", "/bin/true")
        note("create", "--name", "b", *ROOMY)
        bench.do("rm", "b")
        note("fork", "a", "b")
        bench.do("exec", "b", "--", "sh", "-c", "echo x >~/big/0/0")
        note("restore", "b", "big")
        bench.do("exec", "b", "--", "sh", "-c", "echo x >~/big/0/0")
        note("snapshot", "b", "next", "--force")
        bench.do("rm", "b")
    bench.report(f"With {bulk(bench)}", "ms", samples, plot=False)

    bench.do("exec", "a", "-d", "--", "sleep", "3600")
    for files in map(bench.size, [500, 5000, FILES]):
        fill(bench, "/home/user/more", files)
        os.sync()
        took = settled(bench, "snapshot", "a", "next", "--force")
        bench.note(f"`snapshot` while a process runs, {files:,} files changed", "ms", took)
    bench.do("rm", "a")
    bench.do("snapshots", "rm", "big", "next")


def review(bench: Bench) -> None:
    def run(mode: str, folder: str) -> float:
        flags = ["--workspace", f"../{folder}", "--workspace-mode", mode]
        return settled(bench, "run", *flags, "--", "/bin/true")

    subprocess.run([*PYTHON, FILL, "../full", str(bench.size(FILES))], check=True)
    os.mkdir("../empty")
    os.sync()
    each = {
        "`rw` mode": partial(run, "rw", "empty"),
        "an empty workspace": partial(run, "review", "empty"),
        bulk(bench): partial(run, "review", "full"),
    }
    bench.report("A run in review mode", "ms", bench.turns(each, 25), plot=False)


def renames(bench: Bench) -> None:
    bench.do("create", "--name", "a", *ROOMY)
    samples: dict[str, list[float]] = {}
    for title in ["before", "after a snapshot"]:
        samples[title] = [float(bench.do("exec", "a", "--", *PYTHON, RENAME)) for _ in range(3)]
        bench.do("snapshot", "a", "s", "--force")
    bench.report("Renaming a file", "µs", samples, plot=False)
    bench.do("rm", "a")
    bench.do("snapshots", "rm", "s")


def disk(bench: Bench) -> None:
    """How far a writer at full speed gets past the limit. It stops at 2 GiB by itself."""
    beyond = []
    for _ in range(bench.rounds(10)):
        bench.do("create", "--name", "a", *ROOMY, "--disk", "256M")
        write = ["dd", "if=/dev/zero", "of=/tmp/f", "bs=1M", "count=2048"]
        subprocess.run([bench.binary, "exec", "a", "--", *write], capture_output=True, check=False)
        size = bench.do("exec", "a", "--", "stat", "-c", "%s", "/tmp/f")
        beyond.append(int(size) / (1 << 20) - 256)
        bench.do("rm", "a")
    bench.note(f"`dd` past a disk limit of 256 MiB, the worst of {len(beyond)}", "MiB", max(beyond))


def is_keeper(cmdline: Path) -> bool:
    try:
        home = f"BULKHEAD_HOME={os.environ['BULKHEAD_HOME']}\0".encode()
        is_named = cmdline.read_bytes().startswith(b"bulkhead-keeper\0")
        return is_named and home in cmdline.with_name("environ").read_bytes()
    except OSError:
        return False


def leftovers() -> dict[str, int]:
    state = Path(os.environ["BULKHEAD_HOME"])
    keepers = [path for path in Path("/proc").glob("[0-9]*/cmdline") if is_keeper(path)]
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
    bench.note("A cycle of `create`, `exec` and `rm`", "ms", *bench.turns({"": cycle}, 500)[""])
    time.sleep(1)
    after = leftovers()
    print(f"before: {before}\nafter:  {after}")
    left = sum(max(after[kind] - before[kind], 0) for kind in after if "machine" not in kind)
    bench.note("Keepers, mounts, cgroups and files that those leave, audit logs aside", "", left)


if __name__ == "__main__":
    main(__doc__, nullcontext, command, snapshots, review, renames, disk, cycles)

#!/usr/bin/env python3
"""Start-up time, idle memory and a real build, beside bubblewrap in one run.

Usage: bench/start.py [--binary PATH] [--rounds N] [start] [burst] [memory] [build]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BWRAP = (
    "--unshare-all --die-with-parent --cap-drop ALL --uid 1000 --gid 1000 --ro-bind /usr /usr "
    "--symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc "
    "--dev /dev --tmpfs /tmp"
)
BASELINE = "bubblewrap"
# Each contender runs this many times in a row, so that it pays for the clean-up that it leaves
# to the kernel. Blocks alternate, so that a slow moment hits all alike.
BLOCK = 25
AT_ONCE = 50

Wrappers = dict[str, list[str]]


def wrappers(binary: str) -> Wrappers:
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise SystemExit("bubblewrap is missing; scripts/install-needs installs it")
    return {
        BASELINE: [bwrap, *BWRAP.split()],
        "bulkhead run": [binary, "run", "--"],
        "bulkhead run --allow": [binary, "run", "--allow", "@pypi", "--"],
    }


def timed(argv: list[str], count: int = 1) -> float:
    """Milliseconds until `count` copies, started at once, have all exited."""
    env = dict(os.environb)
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]
    began = time.perf_counter()
    pids = [os.posix_spawn(argv[0], argv, env, file_actions=quiet) for _ in range(count)]
    statuses = [os.waitpid(pid, 0)[1] for pid in pids]
    took = (time.perf_counter() - began) * 1000
    if any(statuses):
        raise SystemExit(f"failed: {' '.join(argv)}")
    return took


def compare(title: str, samples: dict[str, list[float]]) -> None:
    print(f"\n{title:32}{'p50':>10}{'p99':>10}{'ratio':>8}")
    base = statistics.median(next(iter(samples.values())))
    for name, values in samples.items():
        p50, p99 = statistics.median(values), sorted(values)[len(values) * 99 // 100]
        print(f"{name:32}{p50:10.2f}{p99:10.2f}{p50 / base:8.2f}")


def start(contenders: Wrappers, rounds: int) -> None:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(max(rounds // BLOCK, 1)):
        for name, wrapper in contenders.items():
            time.sleep(0.1)
            samples[name] += [timed([*wrapper, "/bin/true"]) for _ in range(BLOCK)]
    compare("/bin/true, ms", samples)


def burst(contenders: Wrappers, rounds: int) -> None:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(max(rounds // AT_ONCE, 1)):
        for name, wrapper in contenders.items():
            time.sleep(0.3)
            samples[name].append(timed([*wrapper, "/bin/true"], AT_ONCE))
    compare(f"{AT_ONCE} at once, ms for all", samples)


def family(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for listed in lists for child in listed.read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


def pss_kb(pid: int) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def memory(contenders: Wrappers, _rounds: int) -> None:
    samples: dict[str, list[float]] = {}
    for name, wrapper in contenders.items():
        argv = [*wrapper, "/bin/cat"]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            time.sleep(2)
            members = family(process.pid)
            own = [pid for pid in members if Path(f"/proc/{pid}/comm").read_text() != "cat\n"]
            samples[name] = [sum(map(pss_kb, own)) / 1000]
    compare("idle PSS, MB", samples)


def build(contenders: Wrappers, _rounds: int) -> None:
    """Builds this project's policy crate and its dependencies from nothing."""
    for name in ["Cargo.toml", "Cargo.lock"]:
        shutil.copy(ROOT / name, name)
    shutil.copytree(ROOT / "crates", "crates")
    cargo = ["/usr/bin/env", "cargo", "build", "--offline", "-p", "bulkhead-policy"]
    lifted = ["--profile", "dev", "--memory", "none", "--pids", "none", "--"]
    both = {"no sandbox": [], "bulkhead run": [*contenders["bulkhead run"][:-1], *lifted]}
    samples: dict[str, list[float]] = {name: [] for name in both}
    for turn in range(6):
        for name in sorted(both, reverse=turn % 2 == 1):
            shutil.rmtree("target", ignore_errors=True)
            samples[name].append(timed([*both[name], *cargo]) / 1000)
    compare("cargo build, s", samples)


def main() -> None:
    parts: dict[str, Callable[[Wrappers, int], None]] = {
        part.__name__: part for part in (start, burst, memory, build)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/bulkhead")
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    arguments = parser.parse_args()
    contenders = wrappers(str(arguments.binary.resolve()))
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.environ["BULKHEAD_HOME"] = f"{scratch}/state"
        os.mkdir(f"{scratch}/project")
        os.chdir(f"{scratch}/project")
        subprocess.run(["git", "init", "-q"], check=True)
        for name in arguments.parts or parts:
            parts[name](contenders, arguments.rounds)


if __name__ == "__main__":
    main()

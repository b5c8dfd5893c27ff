#!/usr/bin/env python3
"""Start-up time, idle memory and a real build, beside bubblewrap in one run."""

import shutil
import subprocess
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from harness import OURS, ROOT, Bench, family, main, pss, timed

BWRAP = (
    "--unshare-all --die-with-parent --cap-drop ALL --uid 1000 --gid 1000 --ro-bind /usr /usr "
    "--symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc "
    "--dev /dev --tmpfs /tmp"
)
BASELINE = "bubblewrap"
AT_ONCE = 50


def bubblewrap(program: str = "/bin/true") -> list[str]:
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise SystemExit("bubblewrap is missing; scripts/install-needs installs it")
    return [bwrap, *BWRAP.split(), program]


def contenders(bench: Bench, program: str = "/bin/true") -> dict[str, list[str]]:
    return {
        BASELINE: bubblewrap(program),
        "`run`": [bench.binary, "run", "--", program],
        "`run --allow @pypi`": [bench.binary, "run", "--allow", "@pypi", "--", program],
        **{other: [other, "run", "--", program] for other in bench.others},
    }


def start(bench: Bench) -> None:
    bench.report("Start to exit", "ms", bench.starts(contenders(bench), 600))


def burst(bench: Bench) -> None:
    count = bench.size(AT_ONCE)
    each = {name: partial(timed, argv, count) for name, argv in contenders(bench).items()}
    bench.report(f"{count} starts at once", "ms", bench.turns(each, 15, pause=0.3))


def memory(bench: Bench) -> None:
    def idle(argv: list[str]) -> float:
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            time.sleep(1.3)
            members = family(process.pid)
            return pss([it for it in members if Path(f"/proc/{it}/comm").read_text() != "cat\n"])

    each = {name: partial(idle, argv) for name, argv in contenders(bench, "/bin/cat").items()}
    bench.report("Idle memory (PSS)", "MB", bench.turns(each, 3))


def build(bench: Bench) -> None:
    """Builds this project's policy crate and its dependencies from nothing."""
    for name in ["Cargo.toml", "Cargo.lock"]:
        shutil.copy(ROOT / name, name)
    for name in ["crates", "fuzz"]:
        shutil.copytree(ROOT / name, name)
    package = "bulkhead-policy" if bench.scale >= 1 else "libc"
    cargo = ["cargo", "build", "--offline", "-p", package]
    lifted = [bench.binary, "run", "--profile", "dev", "--memory", "none", "--pids", "none", "--"]
    both = {"no sandbox": [], OURS: lifted}
    samples: dict[str, list[float]] = {name: [] for name in both}
    for turn in range(bench.rounds(2)):
        for name in sorted(both, reverse=turn % 2 == 0):
            shutil.rmtree("target", ignore_errors=True)
            samples[name].append(timed([*both[name], *cargo]) / 1000)
    bench.report("A cold `cargo build`, limits lifted", "s", samples)


if __name__ == "__main__":
    main(__doc__, nullcontext, start, burst, memory, build)

#!/usr/bin/env python3
"""Runs every benchmark on one binary, then draws the tables and the plot of docs/performance.md.

Each result is kept as it comes, so the same command goes on where a run stopped. It needs root, an
idle machine, and bench/install-peers.
"""

import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import draw
from harness import ROOT, load, parser, save, stamp

FIGURES = ROOT / "bench/figures.json"


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.split(": ")[1] for line in lines if line.startswith("model name"))
    model, cores = next(models, platform.machine()), len(os.sched_getaffinity(0))
    cgroups = "v2" if Path("/sys/fs/cgroup/cgroup.controllers").exists() else "v1"
    linux = ".".join(platform.release().split(".")[:2])
    return f"{cores} cores of an {model}, with Linux {linux} and cgroup {cgroups}"


def main() -> None:
    flags = parser(__doc__)
    flags.set_defaults(json=str(FIGURES))
    flags.add_argument("--draw", action="store_true", help="measure nothing")
    flags.add_argument("names", nargs="*", metavar="|".join(draw.TITLES))
    arguments = flags.parse_args()
    if unknown := set(arguments.names) - set(draw.TITLES):
        flags.error(f"there is no benchmark {unknown.pop()}")
    failed = []
    if not arguments.draw:
        save(arguments.json, load(arguments.json) | {"on": machine(), "stamp": stamp(arguments)})
        words = [f"--{key}={vars(arguments)[key]}" for key in ["binary", "repeat", "scale", "json"]]
        words += [f"--beside={other}" for other in arguments.beside]
        for name in arguments.names or draw.TITLES:
            began = time.monotonic()
            if subprocess.call([sys.executable, ROOT / f"bench/{name}.py", *words]):
                failed.append(name)
            print(f"\n== {name} took {time.monotonic() - began:.0f} s", flush=True)
    if Path(arguments.json) == FIGURES:
        draw.page(load(arguments.json))
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}. The same command tries those parts again.")


if __name__ == "__main__":
    main()

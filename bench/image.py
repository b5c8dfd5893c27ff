#!/usr/bin/env python3
"""A start in a stored image, beside bubblewrap and runc in one run. runc needs root."""

import json
import os
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path

from harness import ROOT, Bench, main, timed
from start import BASELINE, bubblewrap

ROOTFS = ROOT / "target/test-rootfs/debian.tar"


def runc(bundle: Path) -> list[str]:
    """runc's default container, on the same files."""
    program = shutil.which("runc", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        raise SystemExit("runc is missing; scripts/install-needs installs it")
    (bundle / "rootfs").mkdir(parents=True)
    subprocess.run(["tar", "-C", bundle / "rootfs", "-xf", ROOTFS], check=True)
    subprocess.run([program, "spec", "--bundle", bundle], check=True)
    config = json.loads((bundle / "config.json").read_text())
    config["process"].update(terminal=False, args=["/bin/true"])
    # A relative path stays beneath our own cgroup.
    config["linux"]["cgroupsPath"] = f"bulkhead-bench-{os.getpid()}"
    (bundle / "config.json").write_text(json.dumps(config))
    return [program, "--root", f"{bundle}/state", "run", "--bundle", str(bundle), "bench"]


def start(bench: Bench) -> None:
    took = timed([bench.binary, "image", "import", str(ROOTFS), "bench"]) / 1000
    peers = {BASELINE: bubblewrap()}
    if os.geteuid() == 0:
        peers["runc"] = runc(bench.folder / "bundle")
    ours = {"`run --image`": [bench.binary, "run", "--image", "bench", "--", "/bin/true"]}
    os.sync()
    bench.report("Start to exit", "ms", bench.starts(peers | ours, 300), len(peers))
    bench.note(f"`image import` of {ROOTFS.stat().st_size >> 20} MiB", "s", took)


if __name__ == "__main__":
    main(__doc__, nullcontext, start)

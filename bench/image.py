#!/usr/bin/env python3
"""A start in a stored image, beside bubblewrap and runc in one run. runc needs root.

Usage: bench/image.py [--binary PATH] [--rounds N] [--rootfs TAR]
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from start import BASELINE, BLOCK, ROOT, compare, timed, wrappers


def runc(bundle: Path, rootfs: Path) -> list[str]:
    """runc's default container, on the same files."""
    program = shutil.which("runc", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        raise SystemExit("runc is missing; scripts/install-needs installs it")
    (bundle / "rootfs").mkdir(parents=True)
    subprocess.run(["tar", "-C", bundle / "rootfs", "-xf", rootfs], check=True)
    subprocess.run([program, "spec", "--bundle", bundle], check=True)
    config = json.loads((bundle / "config.json").read_text())
    config["process"].update(terminal=False, args=["/bin/true"])
    # A relative path stays beneath our own cgroup.
    config["linux"]["cgroupsPath"] = f"bulkhead-bench-{os.getpid()}"
    (bundle / "config.json").write_text(json.dumps(config))
    return [program, "--root", f"{bundle}/state", "run", "--bundle", str(bundle), "bench"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/bulkhead")
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--rootfs", type=Path, default=ROOT / "target/test-rootfs/debian.tar")
    arguments = parser.parse_args()
    binary, rootfs = str(arguments.binary.resolve()), arguments.rootfs.resolve()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.environ["BULKHEAD_HOME"] = f"{scratch}/state"
        os.mkdir(f"{scratch}/project")
        os.chdir(f"{scratch}/project")
        subprocess.run(["git", "init", "-q"], check=True)
        took = timed([binary, "image", "import", str(rootfs), "bench"]) / 1000
        print(f"import of {rootfs.stat().st_size >> 20} MiB: {took:.1f} s")
        contenders = {
            BASELINE: [*wrappers(binary)[BASELINE], "/bin/true"],
            "bulkhead run": [binary, "run", "--", "/bin/true"],
            "bulkhead run --image": [binary, "run", "--image", "bench", "--", "/bin/true"],
        }
        if os.geteuid() == 0:
            contenders["runc"] = runc(Path(scratch, "bundle"), rootfs)
        os.sync()
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(max(arguments.rounds // BLOCK, 1)):
            for name, argv in contenders.items():
                time.sleep(0.1)
                samples[name] += [timed(argv) for _ in range(BLOCK)]
        compare("/bin/true, ms", samples)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""How long `bulkhead check` and `harden` take on a folder of manifests, and how that grows.

Usage: bench/check.py [--binary PATH] [--rounds N] [--sizes N N]
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# All share a namespace and a label, so every policy is a candidate for every pod.
MANIFEST = """\
apiVersion: apps/v1
kind: Deployment
metadata:
  name: NAME
spec:
  selector:
    matchLabels: {app: NAME}
  template:
    metadata:
      labels: {all: agents, app: NAME}
    spec:
      initContainers:
        - name: setup
          image: example/setup
      containers:
        - name: agent
          image: example/agent
          env:
            - {name: MODEL, value: small}
          securityContext:
            runAsUser: 1000
            capabilities: {drop: [ALL]}
          resources:
            limits: {memory: 512Mi, cpu: 500m}
          volumeMounts:
            - {name: work, mountPath: /work}
      volumes:
        - name: work
          hostPath: {path: /srv/NAME}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: NAME
spec:
  podSelector:
    matchLabels: {all: agents, app: NAME}
  policyTypes: [Egress]
"""
COMMANDS = ["check", "check --json", "check --sarif"]


def fill(folder: Path, count: int) -> Path:
    for index in range(count):
        path = folder / f"team-{index // 100}" / f"agent-{index}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(MANIFEST.replace("NAME", path.stem))
    return folder


def timed(argv: list[str], expected: int) -> tuple[float, float]:
    """Milliseconds, and peak memory in MB. The status shows that every file was read."""
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]
    began = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(argv[0], argv, {}, file_actions=quiet), 0)
    took = (time.perf_counter() - began) * 1000
    if os.waitstatus_to_exitcode(status) != expected:
        raise SystemExit(f"failed: {' '.join(argv)}")
    return took, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/bulkhead")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sizes", type=int, nargs=2, default=[1000, 10000])
    arguments = parser.parse_args()
    binary, (few, many) = str(arguments.binary.resolve()), arguments.sizes
    print(f"{'median':16}{f'{few}, ms':>12}{f'{many}, ms':>12}{'ratio':>8}{'peak MB':>9}")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        folders = [fill(Path(scratch, str(count)), count) for count in (few, many)]
        for words in COMMANDS:
            # The sizes alternate, so that a slow moment hits both alike.
            runs = [
                timed([binary, *words.split(), str(folder)], 1)
                for _ in range(arguments.rounds)
                for folder in folders
            ]
            small, large = (statistics.median(run[0] for run in runs[i::2]) for i in (0, 1))
            print(f"{words:16}{small:12.0f}{large:12.0f}{large / small:8.1f}{runs[-1][1]:9.0f}")
        print(f"{'harden':16}{timed([binary, 'harden', str(folders[0])], 0)[0]:12.0f}")


if __name__ == "__main__":
    main()

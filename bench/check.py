#!/usr/bin/env python3
"""How long `bulkhead check` and `harden` take on a folder of manifests, and how that grows."""

import os
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from harness import Bench, main, spawn, timed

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


def check(bench: Bench) -> None:
    peaks = []

    def seconds(words: str, folder: Path) -> float:
        began = time.perf_counter()
        _, status, usage = os.wait4(spawn([bench.binary, *words.split(), str(folder)], {}), 0)
        # The status shows that every file was read.
        if os.waitstatus_to_exitcode(status) != 1:
            raise SystemExit(f"failed: {words}")
        peaks.append(usage.ru_maxrss * 1024 / 1e6)
        return time.perf_counter() - began

    sizes = [bench.size(1000), bench.size(10_000)]
    folders = {f"{count:,} files": fill(bench.folder / str(count), count) for count in sizes}
    for words in COMMANDS:
        each = {name: partial(seconds, words, folder) for name, folder in folders.items()}
        bench.report(f"`{words}`", "s", bench.turns(each, 3), plot=False)
    bench.note("The highest peak of memory among those", "MB", max(peaks))


def harden(bench: Bench) -> None:
    count = bench.size(1000)
    took = timed([bench.binary, "harden", str(fill(bench.folder / "harden", count))])
    bench.note(f"`harden`, {count:,} files", "s", took / 1000)


if __name__ == "__main__":
    main(__doc__, nullcontext, check, harden)

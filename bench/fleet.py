#!/usr/bin/env python3
"""What a fleet adds to a server. The pods are local processes, under a real API server."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import IO

from harness import BLOCK, ROOT, Bench, main, output, pss, timed, write_noise
from rig import free_port
from server import Client, cpu_seconds

TOOLS = ROOT / "target/test-conda/bin"
ADMIN = "admin-of-a-benchmark"
DIRECT, FORWARDED = "at the sandbox's pod", "through another pod"


@dataclass
class Pod:
    pid: int
    address: str


def until(holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 120
    while not holds():
        if time.monotonic() > deadline:
            raise SystemExit("the cluster or a pod did not start")
        time.sleep(0.1)


def answers(url: str, *options: str) -> bool:
    curl = ["curl", "-sfk", "-o", "/dev/null", "--oauth2-bearer", ADMIN, *options, url]
    return subprocess.run(curl, check=False).returncode == 0


@dataclass
class Fleet(Bench):
    stack: ExitStack = field(default_factory=ExitStack)
    cluster: list[int] = field(default_factory=list)
    pods: list[Pod] = field(default_factory=list)
    key: str = ""

    def spawn(self, words: str, **variables: str) -> tuple[int, IO[str]]:
        process = subprocess.Popen(
            words.split(),
            stdout=subprocess.PIPE,
            stderr=self.stack.enter_context((self.folder / "log").open("ab")),
            text=True,
            cwd=self.folder,
            env=os.environ | variables,
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        assert process.stdout is not None
        return process.pid, process.stdout

    def start_cluster(self) -> None:
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port = free_port()
        key = f"ecparam -name prime256v1 -genkey -noout -out {self.folder}/key.pem"
        output("openssl", *key.split())
        (self.folder / "tokens.csv").write_text(f"{ADMIN},admin,admin,system:masters")
        etcd = f"""{TOOLS}/etcd --data-dir etcd --listen-client-urls {clients}
            --advertise-client-urls {clients} --listen-peer-urls {peers}
            --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"""
        api = f"""{TOOLS}/kube-apiserver --etcd-servers {clients} --cert-dir certs
            --token-auth-file tokens.csv --authorization-mode RBAC --bind-address 127.0.0.1
            --secure-port {port} --advertise-address 127.0.0.1 --endpoint-reconciler-type none
            --service-cluster-ip-range 198.18.0.0/16 --service-account-issuer bench
            --service-account-key-file key.pem --service-account-signing-key-file key.pem"""
        self.cluster = [self.spawn(words)[0] for words in (etcd, api)]
        url, authority = f"https://127.0.0.1:{port}", f"{self.folder}/certs/apiserver.crt"
        secret = ["--json", json.dumps({"metadata": {"name": "bench-state"}})]
        until(lambda: answers(f"{url}/api/v1/namespaces/default/secrets", *secret))
        cluster = {"server": url, "certificate-authority": authority}
        config = {
            "current-context": "it",
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": ADMIN}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        }
        (self.folder / "kubeconfig").write_text(json.dumps(config))
        os.environ.update(KUBECONFIG=f"{self.folder}/kubeconfig", BULKHEAD_FLEET="bench")

    def grow(self, count: int) -> None:
        """Only the first pod has room, so every other passes its calls on."""
        for number in range(len(self.pods), count):
            words = (
                f"{self.binary} serve --listen 127.0.0.1:0 --peer-listen 127.0.0.1:0 --cpus none"
            )
            words += f" --pod pod-{number} --max-sandboxes {0 if number else 4096}"
            home = f"{self.folder}/pod-{number}" if number else os.environ["BULKHEAD_HOME"]
            pid, said = self.spawn(words, BULKHEAD_HOME=home)
            self.pods.append(Pod(pid, said.readline().strip().rpartition("/")[2]))
        for pod in self.pods:
            until(partial(answers, f"http://{pod.address}/ready"))

    def both(self) -> dict[str, Client]:
        ways = {DIRECT: self.pods[0], FORWARDED: self.pods[1]}
        return {way: Client(pod.address, self.key) for way, pod in ways.items()}


@contextmanager
def fleet(bench: Bench) -> Iterator[Fleet]:
    with ExitStack() as stack:
        it = Fleet(**vars(bench), stack=stack)
        it.start_cluster()
        it.grow(3)
        it.key = it.do("token", "create", "bench", "--rate", "100000").strip()
        # The API server is busy for a while after its start.
        time.sleep(bench.rounds(3))
        yield it


def took(client: Client, method: str, path: str, body: str = "") -> float:
    began = time.perf_counter()
    client.call(method, path, body)
    return (time.perf_counter() - began) * 1000


def forwarding(bench: Fleet) -> None:
    clients = bench.both()
    name = clients[DIRECT].start()[0]
    calls = {
        "Asking about a sandbox": (2000, ["GET", f"/{name}"]),
        "A command": (300, ["POST", f"/{name}/commands", '{"argv": ["/bin/true"]}']),
    }
    for title, (rounds, call) in calls.items():
        each = {way: partial(took, client, *call) for way, client in clients.items()}
        samples = bench.turns(each, rounds, BLOCK)
        bench.report(title, "ms", samples, plot=False)
        added = median(samples[FORWARDED]) - median(samples[DIRECT])
        bench.note("What passing it on adds", "ms", added)

    size = bench.size(256)
    write_noise(Path("big"), size)
    curl = ["curl", "-fsS", "-H", f"Authorization: Bearer {bench.key}"]
    path = f"/v1/sandboxes/{name}/files?path=big"
    timed([*curl, "-T", "big", f"http://{bench.pods[1].address}{path}"])

    def download(pod: Pod) -> float:
        return (size << 20) / timed([*curl, f"http://{pod.address}{path}"]) / 1e6

    speeds = {way: partial(download, pod) for way, pod in zip(clients, bench.pods, strict=False)}
    bench.report(f"A download of {size} MiB", "GB/s", bench.turns(speeds, 3), plot=False)
    clients[DIRECT].call("DELETE", f"/{name}")


def membership(bench: Fleet) -> None:
    figures: dict[tuple[str, str], dict[str, list[float]]] = {}
    for count in [3, max(bench.size(100), 4)]:
        bench.grow(count)
        time.sleep(bench.rounds(2))
        groups = [bench.cluster, [pod.pid for pod in bench.pods]]
        began, before = time.perf_counter(), [cpu_seconds(pids) for pids in groups]
        time.sleep(bench.rounds(6))
        cluster, pods = (
            (cpu_seconds(pids) - used) / (time.perf_counter() - began) * 100
            for pids, used in zip(groups, before, strict=True)
        )
        client = Client(bench.pods[1].address, bench.key)
        bench.do("token", "create", "doomed")
        measured = {
            ("CPU of the API server and etcd, idle", "% of a core"): [cluster],
            ("CPU of one pod, idle", "% of a core"): [pods / count],
            ("Memory (PSS) of one pod, idle", "MB"): [pss(groups[1]) / count],
            ("A list", "ms"): [client.time_list() for _ in range(bench.rounds(50))],
            ("A revocation, until every pod has confirmed it", "ms"): [
                timed([bench.binary, "token", "revoke", "doomed"])
            ],
        }
        for figure, values in measured.items():
            figures.setdefault(figure, {})[f"{count} pods"] = values
    for (title, unit), samples in figures.items():
        bench.report(title, unit, samples, plot=False)


if __name__ == "__main__":
    main(__doc__, fleet, forwarding, membership)

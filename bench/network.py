#!/usr/bin/env python3
"""A large download and many small requests through the gateway, beside the same without it."""

from functools import partial

from harness import OURS, main, output
from rig import NAME, Rig, nginx

# It looks the name up for each request, as most programs do.
PYTHON = """
import sys, time, urllib.request
began = time.perf_counter()
for _ in range(int(sys.argv[2])):
    assert urllib.request.urlopen(sys.argv[1]).read() == b"hello"
print(time.perf_counter() - began)
"""


def routes(rig: Rig) -> dict[str, tuple[list[str], str]]:
    return {
        "direct": ([], f"http://localhost:{rig.ports['http']}"),
        "relayed": (rig.sandbox(8000, "http"), f"http://{NAME}:8000"),
        "name checked": (rig.sandbox(80, "http"), f"http://{NAME}"),
    }


def download(rig: Rig) -> None:
    size = rig.size(1024)
    plain = {name: partial(rig.download, size, *route) for name, route in routes(rig).items()}
    rig.report(f"{size:,} MiB over HTTP", "GB/s", rig.turns(plain, 5))
    direct = f"https://localhost:{rig.ports['https']}", "--cacert", f"{rig.folder}/ca.pem"
    secure = {
        "direct": partial(rig.download, size, [], *direct),
        OURS: partial(rig.download, size, rig.sandbox(443, "https"), f"https://{NAME}"),
    }
    rig.report(f"{size:,} MiB over HTTPS", "GB/s", rig.turns(secure, 5))


def small(rig: Rig) -> None:
    count = rig.size(2000)

    def urllib(before: list[str], site: str) -> float:
        return float(output(*before, "/usr/bin/python3", "-c", PYTHON, f"{site}/small", str(count)))

    def curl(before: list[str], site: str) -> float:
        each = ["-H", "Connection: close", "-o", "/dev/null", "-w", "%{time_total} "]
        times = output(*before, "curl", "-fsS", *each, f"{site}/small?[1-{count}]")
        return sum(map(float, times.split()))

    for client in [urllib, curl]:
        each = {name: partial(client, *route) for name, route in routes(rig).items()}
        rig.report(f"{count:,} connections from {client.__name__}", "s", rig.turns(each, 5))


if __name__ == "__main__":
    main(__doc__, nginx, download, small)

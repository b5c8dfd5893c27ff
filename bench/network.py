#!/usr/bin/env python3
"""A 1 GiB download and 2,000 small requests through the gateway, beside the same without it."""

from functools import partial

import rig
from rig import NAME, Rig, output

COUNT = 2000
# It looks the name up for each request, as most programs do.
PYTHON = f"""
import sys, time, urllib.request
began = time.perf_counter()
for _ in range({COUNT}):
    assert urllib.request.urlopen(sys.argv[1]).read() == b"hello"
print(time.perf_counter() - began)
"""


def routes(setup: Rig, path: str) -> dict[str, tuple[list[str], str]]:
    return {
        "direct": ([], f"http://localhost:{setup.ports['http']}/{path}"),
        "bulkhead, port 8000 (relayed)": (setup.sandbox(8000, "http"), f"{NAME}:8000/{path}"),
        "bulkhead, port 80 (Host checked)": (setup.sandbox(80, "http"), f"{NAME}/{path}"),
    }


def download(setup: Rig) -> None:
    plain = {name: partial(rig.download, *route) for name, route in routes(setup, "big").items()}
    setup.compare("1 GiB over HTTP, GB/s", {**plain})
    direct = f"https://localhost:{setup.ports['https']}/big", "--cacert", f"{setup.folder}/ca.pem"
    inside = setup.sandbox(443, "https"), f"https://{NAME}/big"
    setup.compare(
        "1 GiB over HTTPS, GB/s",
        {"direct": partial(rig.download, [], *direct), "bulkhead": partial(rig.download, *inside)},
    )


def small(setup: Rig) -> None:
    def python(before: list[str], url: str) -> float:
        url = url if "://" in url else f"http://{url}"
        return float(output(*before, "/usr/bin/python3", "-c", PYTHON, url))

    def curl(before: list[str], url: str) -> float:
        each = ["-H", "Connection: close", "-o", "/dev/null", "-w", "%{time_total} "]
        return sum(map(float, output(*before, "curl", "-fsS", *each, f"{url}?[1-{COUNT}]").split()))

    for client in [python, curl]:
        setup.compare(
            f"{COUNT:,} new connections from {client.__name__}, s",
            {name: partial(client, *route) for name, route in routes(setup, "small").items()},
        )


if __name__ == "__main__":
    rig.main(__doc__, download, small)

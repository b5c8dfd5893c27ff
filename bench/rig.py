"""What the network benchmarks share: nginx on loopback, a certificate, and a table."""

import argparse
import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GIB = 1 << 30
NAME = "bench.test"
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
  access_log off; sendfile on; keepalive_requests 1000000; client_max_body_size 0;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t;
  scgi_temp_path t; ssl_certificate leaf.pem; ssl_certificate_key leaf.key; root .;
  ssl_protocols TLSv1.3; ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;
  server {{
    listen 127.0.0.1:{http}; listen 127.0.0.1:{https} ssl; listen 127.0.0.1:{http2} ssl http2;
    location = /small {{ return 200 "hello"; }}
  }}
}}
"""


@dataclass
class Rig:
    binary: str
    folder: Path
    ports: dict[str, int]
    rounds: int

    def sandbox(self, port: int, server: str, *flags: str) -> list[str]:
        """The start of a command line in which NAME:port leads to one of nginx's ports."""
        pin = f"{NAME}:{port}=127.0.0.1:{self.ports[server]}"
        grants = ["--allow", f"{NAME}:{port}", "--resolve", pin, "--ca", f"{self.folder}/ca.pem"]
        return [self.binary, "run", "--cpus", "none", *grants, *flags, "--"]

    def compare(self, title: str, contenders: dict[str, Callable[[], float]]) -> None:
        """Runs the contenders in turns, and prints medians against the first."""
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(self.rounds):
            for name, measure in contenders.items():
                samples[name].append(measure())
        print(f"\n{title:44}{'median':>10}{'least':>10}{'most':>10}{'ratio':>8}")
        base = statistics.median(next(iter(samples.values())))
        for name, values in samples.items():
            median, least, most = statistics.median(values), min(values), max(values)
            print(f"{name:44}{median:10.3f}{least:10.3f}{most:10.3f}{median / base:8.2f}")


def output(*argv: str) -> str:
    return subprocess.check_output(argv, text=True, stdin=subprocess.DEVNULL)


def download(before: list[str], url: str, *options: str, size: int = GIB) -> float:
    """GB/s, by curl's own clock."""
    report = ["-o", "/dev/null", "-w", "%{size_download} %{speed_download}"]
    received, speed = output(*before, "curl", "-fsS", *report, *options, url).split()
    if int(received) != size:
        raise SystemExit(f"{url} gave {received} bytes")
    return float(speed) / 1e9


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def server(argv: list[str], port: int) -> Iterator[None]:
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield
        finally:
            process.terminate()


def certify() -> None:
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 1"
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    names = f"-addext subjectAltName=DNS:{NAME},DNS:localhost"
    for command in [
        f"{new} -subj /CN=ca -keyout ca.key -out ca.pem",
        f"{new} -subj /CN=leaf -keyout leaf.key -out leaf.pem {signed} {names}",
    ]:
        subprocess.run(command.split(), check=True, capture_output=True)


def main(description: str | None, *parts: Callable[[Rig], None], large: bool = True) -> None:
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/bulkhead")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("parts", nargs="*", metavar="|".join(named))
    arguments = parser.parse_args()
    binary = str(arguments.binary.resolve())
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        folder = Path(scratch)
        os.environ["BULKHEAD_HOME"] = f"{folder}/state"
        os.chdir(folder)
        certify()
        for name, size in [("big", GIB), ("medium", GIB // 8)] if large else []:
            with open(name, "wb") as file:
                file.writelines(os.urandom(1 << 20) for _ in range(size >> 20))
        os.sync()
        ports = {name: free_port() for name in ["http", "https", "http2"]}
        Path("nginx.conf").write_text(NGINX.format(**ports))
        os.mkdir("project")
        os.chdir("project")
        with server(["/usr/sbin/nginx", "-p", scratch, "-c", "nginx.conf"], ports["http"]):
            for name in arguments.parts or named:
                named[name](Rig(binary, folder, ports, arguments.rounds))

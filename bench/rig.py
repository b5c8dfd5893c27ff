"""What the network benchmarks share: nginx on loopback, its certificate and its files."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from harness import Bench, output, write_noise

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
class Rig(Bench):
    ports: dict[str, int] = field(default_factory=dict)

    def sandbox(self, port: int, server: str, *flags: str) -> list[str]:
        """The start of a command line in which NAME:port leads to one of nginx's ports."""
        pin = f"{NAME}:{port}=127.0.0.1:{self.ports[server]}"
        grants = ["--allow", f"{NAME}:{port}", "--resolve", pin, "--ca", f"{self.folder}/ca.pem"]
        return [self.binary, "run", "--cpus", "none", *grants, *flags, "--"]

    def download(self, mebibytes: int, before: list[str], site: str, *options: str) -> float:
        """GB/s, by curl's own clock."""
        file = self.folder / f"{mebibytes}.bin"
        if not file.exists():
            write_noise(file, mebibytes)
            os.sync()
        report = ["-o", "/dev/null", "-w", "%{size_download} %{speed_download}"]
        url = f"{site}/{file.name}"
        received, speed = output(*before, "curl", "-fsS", *report, *options, url).split()
        if int(received) != mebibytes << 20:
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


def certify(folder: Path) -> None:
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 1"
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    names = f"-addext subjectAltName=DNS:{NAME},DNS:localhost"
    for command in [
        f"{new} -subj /CN=ca -keyout ca.key -out ca.pem",
        f"{new} -subj /CN=leaf -keyout leaf.key -out leaf.pem {signed} {names}",
    ]:
        subprocess.run(command.split(), check=True, capture_output=True, cwd=folder)


@contextmanager
def nginx(bench: Bench) -> Iterator[Rig]:
    certify(bench.folder)
    ports = {name: free_port() for name in ["http", "https", "http2"]}
    (bench.folder / "nginx.conf").write_text(NGINX.format(**ports))
    with server(["/usr/sbin/nginx", "-p", str(bench.folder), "-c", "nginx.conf"], ports["http"]):
        yield Rig(**vars(bench), ports=ports)

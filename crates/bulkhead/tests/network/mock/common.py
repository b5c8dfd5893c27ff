"""Certificates, the record of what was seen, and listening."""

import json
import os
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

VALUE = os.environ["VALUE"]
NAMES = ["a.test", "b.test", "db.test", "*.w.test", "localhost"]
PEM = serialization.Encoding.PEM
folder = Path()


def begin(where: Path) -> None:
    """Writes ca.pem, and NAME.pem with NAME.key for `good`, `expired` and `selfsigned`."""
    global folder
    folder = where
    (folder / "seen.jsonl").touch()
    root = ec.generate_private_key(ec.SECP256R1())
    for name in ["ca", "good", "expired", "selfsigned"]:
        is_root = name in ("ca", "selfsigned")
        key = root if name == "ca" else ec.generate_private_key(ec.SECP256R1())
        signer = key if is_root else root
        end = datetime.now(UTC) + timedelta(days=-1 if name == "expired" else 1)
        names = [*map(x509.DNSName, NAMES), x509.IPAddress(ip_address("127.0.0.1"))]
        certificate = (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN=mock {name}"))
            .issuer_name(x509.Name.from_rfc4514_string(f"CN=mock {name if is_root else 'ca'}"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(end - timedelta(days=3))
            .not_valid_after(end)
            .add_extension(x509.BasicConstraints(is_root, None), critical=True)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .sign(signer, hashes.SHA256())
        )
        (folder / f"{name}.pem").write_bytes(certificate.public_bytes(PEM))
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        (folder / f"{name}.key").write_bytes(key.private_bytes(PEM, *plain))


def tls(name: str = "good") -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / f"{name}.pem", folder / f"{name}.key")
    return context


def saw(**facts: object) -> None:
    with (folder / "seen.jsonl").open("a") as log:
        log.write(json.dumps(facts) + "\n")


def background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def listen(serve: Callable[[socket.socket], object], context: ssl.SSLContext | None = None) -> int:
    """Serves each connection on a thread, and returns the port."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)

    def one(raw: socket.socket) -> None:
        with suppress(OSError), raw:
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with context.wrap_socket(raw, server_side=True) if context else raw as client:
                serve(client)

    def accept() -> None:
        while True:
            background(one, listener.accept()[0])

    background(accept)
    return int(listener.getsockname()[1])

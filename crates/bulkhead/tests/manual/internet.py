"""A proxy that answers for every host by itself, so that the examples can name real ones."""

import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from pages import ROOT

NAMES = ["example.com", "*.example.com", "pypi.org", "api.anthropic.com", "api.github.com"]
PAGE = b"<title>Example Domain</title><h1>Example Domain</h1>\n"
# The examples' made-up key. A handle in its place is refused.
KEY = "made-up-0123456789abcdef"
WHEELS = ROOT / "target/test-wheels"


class Site(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        with suppress(OSError), self.server.tls.wrap_socket(self.request, True) as inner:
            type(self)(inner, self.client_address, self.server)
        self.close_connection = True

    def answer(self):
        host, name = self.headers["Host"], self.path.rpartition("/")[2]
        if host == "pypi.org" and name:
            return 200, (WHEELS / name).read_bytes()
        if host == "pypi.org":
            links = (f'<a href="{it.name}">{it.name}</a>' for it in WHEELS.glob("*.whl"))
            return 200, "".join(links).encode()
        if host.startswith("api."):
            sent = self.headers.get("X-API-Key") or self.headers.get("Authorization", "")
            return (200, b'{"ok": true}\n') if sent.endswith(KEY) else (401, b"wrong key\n")
        return 200, PAGE

    def do_GET(self):
        status, body = self.answer()
        self.send_response(status)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def start(folder: Path, site=Site):
    """Returns the variables that lead to it. This mount namespace then trusts it alone."""
    certificate, key = folder / "internet.pem", folder / "internet.key"
    names = ",".join(f"DNS:{name}" for name in NAMES)
    script = f"""set -e; cd {folder}
        make() {{ openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "$@"; }}
        make -subj /CN=authority -keyout ca.key -out ca.pem
        make -subj /CN=internet -CA ca.pem -CAkey ca.key -keyout {key} -out {certificate} \
            -addext basicConstraints=CA:false -addext subjectAltName='{names}'
        mount --bind ca.pem /etc/ssl/certs/ca-certificates.crt"""
    subprocess.run(["sh", "-c", script], check=True, capture_output=True)
    server = ThreadingHTTPServer(("127.0.0.1", 0), site)
    server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.tls.load_cert_chain(certificate, key)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return {
        "HTTPS_PROXY": f"http://127.0.0.1:{server.server_port}",
        "SSL_CERT_FILE": "/etc/ssl/certs/ca-certificates.crt",
    }

"""Starts the named servers on loopback, in the present folder, and prints their ports."""

import json
import re
import socket
import ssl
import subprocess
import sys
import threading
import time
from base64 import b64decode, b64encode, urlsafe_b64encode
from collections import Counter
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

LOGIN = "me:made-up pass:word"
REFRESH = "made-up-refresh"
ports = {}
asked = Counter()


def saw(line):
    with open("seen", "a") as log:
        print(line, file=log)


def certify():
    if Path("ca.pem").exists():
        return
    new = "openssl req -x509 -newkey rsa:2048 -noenc -days 1"
    names = "-addext subjectAltName=IP:127.0.0.1,DNS:registry.test,DNS:mirror.test"
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for command in [
        f"{new} -subj /CN=ca -keyout ca.key -out ca.pem",
        f"{new} -subj /CN=leaf -keyout leaf.key -out leaf.pem {signed} {names}",
    ]:
        subprocess.run(command.split(), check=True, capture_output=True)


def serve(handler, tls=False):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.handle_error = lambda *_: None
    if tls:
        certify()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("leaf.pem", "leaf.key")
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def registry(http=None, **more):
    """Debian's. All of them share one folder, so an image is pushed once."""
    storage = {"filesystem": {"rootdirectory": str(Path("registry").resolve())}}
    http = {"addr": "127.0.0.1:0", **(http or {})}
    config = Path(f"registry-{len(ports)}.yml")
    config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": http, **more}))
    log = config.with_suffix(".log")
    with log.open("w") as out:
        argv = ["setpriv", "--pdeathsig", "KILL", "docker-registry", "serve", config]
        process = subprocess.Popen(argv, stdout=out, stderr=out)
    while not (found := re.search(r"listening on 127.0.0.1:(\d+)", log.read_text())):
        assert process.poll() is None, log.read_text()
        time.sleep(0.01)
    return int(found[1])


class Quiet(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def parse_request(self):
        # Python's parser would wait for a line's end in a TLS hello.
        return self.raw_requestline[:1].isalpha() and super().parse_request()

    def handle(self):
        if self.rfile.peek(1)[:1] != b"\x16":
            super().handle()

    def answer(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)


class Tokens(Quiet):
    """Anyone may pull `base`. The rest needs a login."""

    def do_GET(self):
        login = b64decode(self.headers.get("Authorization", "Basic ")[6:]).decode()
        self.issue(parse_qs(urlsplit(self.path).query), login, LOGIN, "token")

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        assert form["grant_type"] == ["refresh_token"]
        self.issue(form, form["refresh_token"][0], REFRESH, "access_token")

    def issue(self, fields, given, right, field):
        if given not in ("", right):
            return self.answer(401)
        name = fields["scope"][0].split(":")[1]
        actions = ["pull"] if given or name == "base" else []
        now = int(time.time())
        claims = {"iss": "test", "aud": fields["service"][0], "nbf": now - 9, "exp": now + 600}
        claims["access"] = [{"type": "repository", "name": name, "actions": actions}]
        chain = [b64encode(ssl.PEM_cert_to_DER_cert(Path("leaf.pem").read_text())).decode()]
        parts = [json.dumps(part).encode() for part in ({"alg": "RS256", "x5c": chain}, claims)]
        signed = b".".join(urlsafe_b64encode(part).rstrip(b"=") for part in parts)
        key = serialization.load_pem_private_key(Path("leaf.key").read_bytes(), None)
        signature = urlsafe_b64encode(key.sign(signed, padding.PKCS1v15(), hashes.SHA256()))
        token = (signed + b"." + signature.rstrip(b"=")).decode()
        self.answer(200, json.dumps({field: token}).encode())


def token():
    certify()
    realm = f"http://127.0.0.1:{serve(Tokens)}/token"
    settings = {"realm": realm, "service": "shop", "issuer": "test", "rootcertbundle": "ca.pem"}
    return registry(auth={"token": settings})


def basic():
    subprocess.run(
        ["htpasswd", "-cbB", "users", *LOGIN.split(":", 1)], capture_output=True, check=True
    )
    return registry(auth={"htpasswd": {"realm": "shop", "path": "users"}})


def secure():
    certify()
    return registry({"tls": {"certificate": "leaf.pem", "key": "leaf.key"}})


class Faults(Quiet):
    """Serves the registry's NAME as FAULT/NAME. Most faults strike only large blobs."""

    def do_GET(self):
        _, _, fault, rest = self.path.split("/", 3)
        start, login = self.headers.get("Range", ""), self.headers.get("Authorization", "")
        saw(f"{fault} {rest.split('/')[1]} {start or '-'} {login[:5] or '-'}")
        asked[self.path] += 1
        turn = asked[self.path]
        if fault == "busy" and turn % 2:
            return self.answer(429 if "blobs" in rest else 503, Retry_After=0)
        if fault == "loop":
            return self.answer(307, Location=self.path)
        if fault == "rude":
            errors = {"errors": [{"message": "\x1b[2Jgone\n"}]}
            return self.answer(400, json.dumps(errors).encode())
        if fault == "away" and not login:
            return self.answer(401, WWW_Authenticate='Basic realm="shop"')
        if fault == "away" and "blobs" in rest:
            return self.answer(307, Location=f"http://127.0.0.1:{ports['other']}/v2/cdn/{rest}")
        headers = {"Accept": self.headers["Accept"]}
        if start and fault != "whole":
            headers["Range"] = start
        upstream = HTTPConnection("127.0.0.1", ports["registry"])
        upstream.request("GET", f"/v2/{rest}", headers=headers)
        response = upstream.getresponse()
        body = response.read()
        length, is_large = len(body), len(body) > 100_000
        if fault == "forged" and "manifests" in rest:
            body += b" "
        elif is_large and fault == "damaged":
            body = body[:-1] + bytes([body[-1] ^ 1])
        elif is_large and not start and fault in ("cut", "whole", "stall"):
            self.answer(200, body[: length // 2], length)
            return time.sleep(600 if fault == "stall" else 0)
        self.answer(response.status, body)


class Proxy(Quiet):
    """Every tunnel leads to the registry that speaks TLS."""

    def do_CONNECT(self):
        saw(f"CONNECT {self.path}")
        if self.headers["Proxy-Authorization"] != "Basic " + b64encode(b"me:p@ss").decode():
            return self.answer(407)
        server = socket.create_connection(("127.0.0.1", ports["secure"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")

        def relay(source, sink):
            while piece := source.recv(1 << 16):
                sink.sendall(piece)

        threading.Thread(target=relay, args=(server, self.connection), daemon=True).start()
        relay(self.connection, server)


class Mirror(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        saw(self.requestline)


SERVERS = {
    "registry": registry,
    "token": token,
    "basic": basic,
    "secure": secure,
    "faults": partial(serve, Faults),
    "other": partial(serve, Faults),
    "proxy": partial(serve, Proxy),
    "mirror": partial(serve, partial(Mirror, directory="mirror"), tls=True),
}
for wanted in sys.argv[1:]:
    ports[wanted] = SERVERS[wanted]()
print(json.dumps(ports), flush=True)
sys.stdin.read()

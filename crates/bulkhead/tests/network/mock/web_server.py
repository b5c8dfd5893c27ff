"""HTTP/1.1, with and without TLS, and a TCP server that speaks first."""

import gzip
import hashlib
import json
import os
import socket
import ssl
import struct
import subprocess
import threading
import zlib
from base64 import b64decode
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl

import common
from common import VALUE, listen, saw, tls

gate = threading.Semaphore(0)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def pieces(self) -> Iterator[bytes]:
        if self.headers["transfer-encoding"]:
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size)
                self.rfile.readline()
            self.rfile.readline()
        left = int(self.headers["content-length"] or 0)
        while piece := self.rfile.read(min(left, 1 << 20)):
            left -= len(piece)
            yield piece

    def reply(self, body: bytes, status: int = 200, **headers: str) -> None:
        self.send_response(status)
        for name, value in {"content_length": str(len(body)), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def stream(self, kind: str = "text/event-stream") -> None:
        self.send_response(200)
        self.send_header("content-type", kind)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()

    def chunk(self, text: str) -> None:
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def serve(self) -> None:
        route = self.path.split("?")[0].split("/")[1]
        if route == "sink":
            return self.reply(b"%d" % sum(map(len, self.pieces())))
        self.body = b"".join(self.pieces())
        saw(
            tls=isinstance(self.connection, ssl.SSLSocket),
            line=f"{self.command} {self.path}",
            headers={name.lower(): value for name, value in self.headers.items()},
            body=self.body[:999].decode(errors="replace"),
        )
        getattr(self, f"route_{route}", lambda: self.reply(b"hello\n"))()

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def route_big(self) -> None:
        self.reply(bytes(range(256)) * (1 << 17))

    def route_echo(self) -> None:
        """Returns the target and the credential, in the form that the path's last word names."""
        how = self.path.split("?")[0].split("/")[-1]
        credential = self.headers["authorization"] or ""
        text = f"{self.path} {credential}\n"
        packed = {"gzip": gzip.compress, "deflate": zlib.compress, "br": bytes}
        if how in packed:
            self.reply(packed[how](text.encode()), content_encoding=how)
        elif how == "chunked":
            self.stream("text/plain")
            for character in [*text, ""]:
                self.chunk(character)
        elif how == "head":
            self.send_response(200, credential)
            self.send_header("x-echo", credential)
            self.send_header("x" if "/" in VALUE else f"x-{VALUE}", "name")
            self.send_header("content-length", "0")
            self.end_headers()
        else:
            self.reply(text.encode())

    def route_cookies(self) -> None:
        """Echoes the cookies as a page, with each `page` of the query, and sets each `set`."""
        query = parse_qsl(self.path.partition("?")[2])
        pages = [text for name, text in query if name == "page"]
        body = "".join([self.headers["cookie"] or "none", *pages, "\n"]).encode()
        self.send_response(200)
        for line in (text for name, text in query if name == "set"):
            self.send_header("set-cookie", line)
        self.send_header("content-type", "text/html")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def route_events(self) -> None:
        """Sends the second event only when told to, by a request for /gate."""
        end = "" if self.path.endswith("bare") else "\n\n"
        self.stream()
        self.chunk(f"data: 1{end}")
        gate.acquire()
        self.chunk(f"data: 2{end}")
        if self.path.endswith("reset"):
            gate.acquire()
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = self.path.endswith(("close", "reset"))
        if not self.close_connection:
            self.chunk("")

    def route_gate(self) -> None:
        gate.release()
        self.reply(b"")

    def route_unframed(self) -> None:
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nup to the end\n")
        self.close_connection = True

    def route_v1(self) -> None:
        """The streaming calls of Anthropic's and OpenAI's APIs."""
        if (
            VALUE != self.headers["x-api-key"]
            and f"Bearer {VALUE}" != self.headers["authorization"]
        ):
            return self.reply(b"{}", 401)
        self.stream()
        for word in ["it ", "works"]:
            if "messages" in self.path:
                kind, delta = "content_block_delta", {"type": "text_delta", "text": word}
                event = json.dumps({"type": kind, "index": 0, "delta": delta})
                self.chunk(f"event: {kind}\ndata: {event}\n\n")
            else:
                event = json.dumps({"choices": [{"index": 0, "delta": {"content": word}}]})
                self.chunk(f"data: {event}\n\n")
        self.chunk("")

    def route_git(self) -> None:
        """Serves the repositories in the folder. One whose name has `private` wants a login."""
        login = b64decode((self.headers["authorization"] or "").removeprefix("Basic ")).decode()
        if "private" in self.path and login != f"me:{VALUE}":
            return self.reply(b"", 401, www_authenticate='Basic realm="git"')
        path, _, query = self.path.removeprefix("/git").partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(common.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "me",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers["content-type"] or "",
            "HTTP_CONTENT_ENCODING": self.headers["content-encoding"] or "",
        }
        output = subprocess.check_output(["git", "http-backend"], input=self.body, env=variables)
        head, _, body = output.partition(b"\r\n\r\n")
        self.reply(body, content_type=head.decode().split("Content-Type: ")[1].split("\r")[0])

    def route_aws(self) -> None:
        """Checks the signature with botocore's own signer and the real key."""
        from botocore.auth import S3SigV4Auth, SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        path, _, query = self.path.partition("?")
        items = [item for item in query.split("&") if not item.startswith("X-Amz-Signature=")]
        fields = {name.removeprefix("X-Amz-"): value for name, value in parse_qsl(query)}
        line = (self.headers["authorization"] or "").replace(",", " ")
        fields |= dict(word.split("=", 1) for word in line.split() if "=" in word)
        key_id, _, region, service, _ = fields["Credential"].split("/")
        headers = {name: self.headers[name] for name in fields["SignedHeaders"].split(";")}
        url = f"https://{self.headers['host']}{path}?{'&'.join(items)}"
        request = AWSRequest(self.command, url, headers, self.body)
        request.context["timestamp"] = fields.get("Date") or self.headers["x-amz-date"]
        kind = S3SigV4Auth if service == "s3" else SigV4Auth
        signer = kind(Credentials(key_id, VALUE), service, region)
        canonical = signer.canonical_request(request)
        if not line:
            canonical = canonical.replace(hashlib.sha256().hexdigest(), "UNSIGNED-PAYLOAD")
        expected = signer.signature(signer.string_to_sign(request, canonical), request)
        status = 200 if expected == fields["Signature"] else 403
        self.reply(b"" if self.command == "PUT" else b"{}", status, x_key_id=key_id)


def web(client: socket.socket) -> None:
    Handler(client, ("", 0), None)  # type: ignore[arg-type]


def greet(client: socket.socket) -> None:
    """Speaks first, and answers once the client has finished."""
    client.sendall(b"ready\n")
    length = len(client.makefile("rb").read())
    saw(line=f"{length} bytes")
    client.sendall(b"%d bytes\n" % length)


def start() -> dict[str, int]:
    others = {name: listen(web, tls(name)) for name in ["expired", "selfsigned"]}
    return {"http": listen(web), "https": listen(web, tls()), "greet": listen(greet), **others}

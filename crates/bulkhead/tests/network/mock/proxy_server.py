"""A company proxy with a password. Every name leads to a web server of its own."""

import select
import socket
import ssl
from base64 import b64encode

import web_server
from common import listen, saw, tls

LOGIN = "Basic " + b64encode(b"me:made-up p@ss").decode()


def start() -> dict[str, int]:
    ports = web_server.start()

    def serve(client: socket.socket) -> None:
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += client.recv(1) or b"\r\n\r\n"
        method, target, _ = head.decode().split(" ", 2)
        saw(line=f"proxy {method} {target}")
        if LOGIN.encode() not in head:
            return client.sendall(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
        if method != "CONNECT":
            # Like the error page of a real proxy, this quotes the request.
            return client.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + head)
        port = ports["https" if target.endswith(":443") else "greet"]
        with socket.create_connection(("127.0.0.1", port)) as server:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            other: dict[socket.socket, socket.socket] = {client: server, server: client}
            while server in other:
                for source in select.select(list(other), [], [])[0]:
                    if piece := source.recv(1 << 16):
                        other[source].sendall(piece)
                    elif not isinstance(sink := other.pop(source), ssl.SSLSocket):
                        sink.shutdown(socket.SHUT_WR)

    return {"proxy": listen(serve), "tls_proxy": listen(serve, tls())}

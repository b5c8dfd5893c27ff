"""A name server on port 53, for a network namespace of the test's own. All is at 127.0.0.1."""

import socket

from common import background, saw

ANSWER = bytes.fromhex("c00c 0001 0001 00000000 0004 7f000001")


def serve(listener: socket.socket) -> None:
    while True:
        query, sender = listener.recvfrom(512)
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        saw(line=f"lookup {'.'.join(labels).lower()}")
        count = int(query[at + 1 : at + 3] == b"\0\1")
        head = query[:2] + bytes([0x81, 0x80, 0, 1, 0, count, 0, 0, 0, 0])
        listener.sendto(head + query[12 : at + 5] + ANSWER * count, sender)


def start() -> dict[str, int]:
    listener = socket.socket(type=socket.SOCK_DGRAM)
    listener.bind(("127.0.0.1", 53))
    background(serve, listener)
    return {}

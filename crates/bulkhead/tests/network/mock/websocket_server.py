"""A WebSocket server that offers compression, with and without TLS."""

from contextlib import suppress

from common import VALUE, background, saw, tls
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import ServerConnection, serve


def talk(client: ServerConnection) -> None:
    assert client.request
    saw(line="websocket", headers={"authorization": client.request.headers.get("authorization")})
    with suppress(ConnectionClosed):
        for message in client:
            if message == "echo":
                client.send([f"<{VALUE[:20]}", f"{VALUE[20:]}>"])
            else:
                client.send(message)


def start() -> dict[str, int]:
    ports = {}
    for name, context in [("ws", None), ("wss", tls())]:
        server = serve(talk, "127.0.0.1", 0, ssl=context)
        background(server.serve_forever)
        ports[name] = server.socket.getsockname()[1]
    return ports

"""A WebSocket server that offers compression, with and without TLS."""

from contextlib import suppress

from common import VALUE, background, saw, tls
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve


def talk(client: ServerConnection) -> None:
    assert client.request
    headers = client.request.headers
    saw(line="websocket", headers={name: headers.get(name) for name in ["authorization", "cookie"]})
    with suppress(ConnectionClosed):
        for message in client:
            if message == "echo":
                client.send([f"<{VALUE[:20]}", f"{VALUE[20:]}>"])
            else:
                client.send(message)


def greet(client: ServerConnection, request: Request, response: Response) -> None:
    response.headers["set-cookie"] = "socket=open"


def start() -> dict[str, int]:
    ports = {}
    for name, context in [("ws", None), ("wss", tls())]:
        server = serve(talk, "127.0.0.1", 0, ssl=context, process_response=greet)
        background(server.serve_forever)
        ports[name] = server.socket.getsockname()[1]
    return ports

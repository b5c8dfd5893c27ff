"""gRPC over TLS, which speaks HTTP/2 alone."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import common
import grpc
from common import VALUE

server = grpc.server(ThreadPoolExecutor(4))


def chat(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
    credential = dict(context.invocation_metadata()).get("authorization")
    if credential != f"Bearer {VALUE}":
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "who?")
    context.set_trailing_metadata([("echo", credential)])
    for request in requests:
        if request == b"fail":
            context.abort(grpc.StatusCode.DATA_LOSS, f"lost {VALUE}")
        yield VALUE.encode() if request == b"echo" else request


def start() -> dict[str, int]:
    methods = {"Chat": grpc.stream_stream_rpc_method_handler(chat)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("mock", methods)])
    key, certificate = ((common.folder / f"good.{end}").read_bytes() for end in ["key", "pem"])
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)]))
    server.start()
    return {"grpc": port}

"""Four threads call a gRPC server on loopback, and pass zero-copy ZeroMQ messages."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import zmq

server = grpc.server(ThreadPoolExecutor(2))
server.add_generic_rpc_handlers(
    [
        grpc.method_handlers_generic_handler(
            "s",
            {
                "u": grpc.unary_unary_rpc_method_handler(lambda r, c: r),
                "b": grpc.stream_stream_rpc_method_handler(lambda it, c: it),
            },
        )
    ]
)
port = server.add_insecure_port("127.0.0.1:0")
server.start()
context = zmq.Context()


def work(i):
    with grpc.insecure_channel(f"ipv4:127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as ch:
        for _ in range(5):
            ch.unary_unary("/s/u")(b"x"), ch.unary_unary("/s/u").future(b"x").result()
        list(ch.stream_stream("/s/b")(iter([b"x"] * 5)))
    with context.socket(zmq.PAIR) as a, context.socket(zmq.PAIR) as b:
        b.connect(f"tcp://127.0.0.1:{a.bind_to_random_port('tcp://127.0.0.1')}")
        for _ in range(5):
            b.send(bytes(100_000), copy=False)
            a.recv(copy=False)


with ThreadPoolExecutor(4) as pool:
    list(pool.map(work, range(8)))
server.stop(None).wait()
context.term()
print("ok")

"""Healthy use of one library from several threads. The argument names it."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor


def arrays():
    import numpy as np
    import pandas as pd

    def job(seed):
        values = np.random.default_rng(seed).random((120, 120))
        np.linalg.svd(values @ values), np.fft.fft2(values), np.sort(values)
        table = pd.DataFrame({"key": np.arange(120) % 7, "value": values[0]})
        table = pd.read_csv(io.StringIO(table.to_csv(index=False)))
        return len(table.merge(table, on="key").groupby("key").sum())

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(job, range(24))) == {7}


def rpc():
    import grpc

    echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, context: request)}
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("test", echo)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    with channel, ThreadPoolExecutor(4) as pool:
        assert set(pool.map(channel.unary_unary("/test/Echo"), [b"x"] * 300)) == {b"x"}
    server.stop(None).wait()


globals()[sys.argv[1]]()

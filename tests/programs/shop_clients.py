"""Loads shop.py, and prints each path's p99. Run it as: python shop_clients.py PORT SECONDS"""

import http.client
import sys
import time
from concurrent.futures import ThreadPoolExecutor

CLIENTS = [("/health", 0.02), ("/pay", 1.5), *[("/item", 0.01)] * 8]  # each path, and the pause after it
port, end = int(sys.argv[1]), time.monotonic() + float(sys.argv[2])
delays = {path: [] for path, _ in CLIENTS}


def client(path, pause):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    while (start := time.monotonic()) < end:
        connection.request("GET", path)
        connection.getresponse().read()
        delays[path].append(time.monotonic() - start)
        time.sleep(pause)


with ThreadPoolExecutor(len(CLIENTS)) as pool:
    list(pool.map(client, *zip(*CLIENTS, strict=True)))
for path, times in delays.items():
    print(f"{path}: p99 {sorted(times)[len(times) * 99 // 100] * 1000:.0f} ms")

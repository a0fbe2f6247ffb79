"""A server that starts 200 short threads a second, each with a lock of its own under a shared one.

Prints "ready", and runs until it is killed.
"""

import threading
import time

shared = threading.Lock()
recent = []


def request():
    own = threading.Lock()
    with shared, own:
        recent.append(own)
    del recent[:-50]


print("ready", flush=True)
while True:
    threads = [threading.Thread(target=request) for _ in range(10)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    time.sleep(0.05)

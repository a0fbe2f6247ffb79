"""forked_workers.py N SECONDS: N forked workers, whose two threads each share a lock now and then."""

import os
import random
import sys
import threading
import time

WORKERS, SECONDS = int(sys.argv[1]), float(sys.argv[2])
cache = threading.Lock()


def refresh(end):
    while time.monotonic() < end:
        with cache:
            time.sleep(random.uniform(0.05, 0.2))
        time.sleep(random.uniform(0.1, 0.5))


def work():
    end = time.monotonic() + SECONDS
    helper = threading.Thread(target=refresh, args=(end,), name="helper")
    helper.start()
    refresh(end)
    helper.join()


for _ in range(WORKERS):
    if os.fork() == 0:
        work()
        os._exit(0)
for _ in range(WORKERS):
    os.wait()

"""A pool with many workers or a long queue: large_pools.py [--healthy] threads|processes WORKERS QUEUED"""

import multiprocessing
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

IS_HEALTHY = "--healthy" in sys.argv
WORKERS, QUEUED = map(int, sys.argv[-2:])
forking = multiprocessing.get_context("fork")
lock = forking.Lock()


def supervise(pool, filled, is_last):
    filled.wait()
    if IS_HEALTHY and is_last:
        time.sleep(1000)  # and then it will run the queue
    else:
        pool.submit(int).result()


def threads():
    """Each worker waits for a task at the end of its own pool's queue."""
    pool, filled = ThreadPoolExecutor(WORKERS), threading.Event()
    outer = [pool.submit(supervise, pool, filled, n == WORKERS - 1) for n in range(WORKERS)]
    for _ in range(QUEUED):
        pool.submit(int)
    filled.set()
    print("ready", flush=True)
    outer[0].result()


def store():
    with lock:
        pass


def processes():
    """Each worker needs the lock that the parent holds while it waits for the last task."""
    pool = ProcessPoolExecutor(WORKERS, forking)
    pool.submit(int).result()
    with lock:
        if IS_HEALTHY:
            pool.submit(time.sleep, 1000)
        futures = [pool.submit(store) for _ in range(WORKERS + QUEUED)]
        print("ready", flush=True)
        futures[-1].result()


globals()[sys.argv[-3]]()

"""Threads log and print while the main thread forks a multiprocessing pool and runs subprocesses."""

import io
import logging
import multiprocessing
import queue
import subprocess
import threading

logging.basicConfig(stream=io.StringIO(), level="INFO")
items, stop = queue.Queue(), threading.Event()


def chatter():
    while not stop.wait(0.001):
        items.put(1)
        logging.info("got %s", items.get())


threads = [threading.Thread(target=chatter) for _ in range(3)]
for thread in threads:
    thread.start()
for _ in range(4):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(abs, range(10))
    subprocess.run(["true"], check=True)
stop.set()
for thread in threads:
    thread.join()
print("ok")

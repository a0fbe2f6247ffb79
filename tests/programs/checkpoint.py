"""On SIGTERM or Ctrl-C, takes a second to save its work with the help of a worker process."""

import multiprocessing
import signal
import sys
import threading
import time

saving = threading.Lock()


def save(*_):
    for _ in range(10):
        with saving:
            time.sleep(0.1)
    print("saved", pool.apply(abs, [-1]), worker.is_alive())
    sys.exit(0)


pool = multiprocessing.get_context("fork").Pool(1, signal.signal, (signal.SIGINT, signal.SIG_IGN))
pool.apply(abs, [0])
(worker,) = multiprocessing.active_children()
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGINT, save)
print("training", flush=True)
while True:
    time.sleep(0.1)

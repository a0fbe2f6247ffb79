"""A pool's idle worker is killed while it holds the task queue's lock.

Report: https://github.com/python/cpython/issues/96062
Needs: the standard library
Observed: The pool replaces the worker, but the new one waits for that lock, a shared semaphore, for
good. --fixed kills nobody.
"""

import multiprocessing
import os
import signal
import sys
import time

if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1) as pool:
        worker = pool.apply(os.getpid)
        time.sleep(0.3)  # the worker goes back to the queue
        if "--fixed" not in sys.argv:
            os.kill(worker, signal.SIGKILL)
        time.sleep(0.3)
        print("ready", flush=True)
        pool.apply(abs, (-1,))
    print("done")

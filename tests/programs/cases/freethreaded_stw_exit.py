"""Finalization stops a daemon thread that has the stop-the-world mutex.

Report: https://github.com/python/cpython/issues/137433
Needs: free-threaded CPython 3.13.5
Observed: Prints its last line and never exits. A thread that is changing its profiler holds that mutex,
and the main thread's last garbage collection waits for it. --fixed stops the threads first.
"""

import sys
import threading
import time

stop = threading.Event()


def ignore(frame, event, argument):
    pass


def toggle():
    while not stop.is_set():
        sys.setprofile(ignore)
        sys.setprofile(None)


threads = [threading.Thread(target=toggle, name=f"profiler-{n}", daemon=True) for n in range(3)]
for thread in threads:
    thread.start()
time.sleep(0.2)
print("ready", flush=True)
if "--fixed" in sys.argv:
    stop.set()
    for thread in threads:
        thread.join()
print("done", flush=True)

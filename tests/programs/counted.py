"""A thread that takes the GIL exactly once for each of N system calls, between two PyGILState calls."""

import ctypes
import os
import sys
import threading

sys.setswitchinterval(100)  # no thread is made to let go
api = ctypes.pythonapi


def mark():
    api.PyGILState_Release(api.PyGILState_Ensure())


def count(calls):
    mark()
    for _ in range(calls):
        os.stat("/")  # noqa: PTH116
    mark()


for name, calls in (("none", 0), ("zähler-计数", int(sys.argv[1]))):
    thread = threading.Thread(target=count, args=(calls,), name=name)
    thread.start()
    thread.join()

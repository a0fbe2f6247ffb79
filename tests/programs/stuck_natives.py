"""Runs each function of stuck_natives.cc in a thread of its name. With `gil`, deadlocks on the GIL."""

import ctypes
import os
import sys
import threading

library = ctypes.CDLL(sys.argv[1])
library.prepare()


def start(name, function):
    threading.Thread(target=function, name=name, daemon=True).start()


def evaluate():
    library.want_mutex()
    taken.set()
    while True:
        pass


if "gil" in sys.argv:
    taken = threading.Event()
    start("evaluate", evaluate)
    taken.wait()
    print("ready", flush=True)
    ctypes.PyDLL(sys.argv[1]).want_mutex()  # keeps the GIL

for name in ["hold_mutex", "hold_rwlock", "hold_once", "hold_another_once", "hold_guard"]:
    start(name, getattr(library, name))
    library.until_held()
for name in ["mutex", "read", "write", "once", "guard"]:
    start(f"want_{name}", getattr(library, f"want_{name}"))
for name in ["bare_futex", "idle_condition", "idle_future", "idle_join"]:
    start(name, getattr(library, name))
print("ready", flush=True)
sys.stdin.read()
os._exit(0)

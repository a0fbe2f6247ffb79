"""Holds the GIL in one long C call, while a thread waits for it."""

import ctypes
import threading
import time


def heartbeat():
    while True:
        time.sleep(0.01)


threading.Thread(target=heartbeat, daemon=True).start()
time.sleep(0.1)
print("ready", flush=True)
ctypes.PyDLL(None).sleep(40)

"""`hog` keeps `ticker` from the GIL with long calls into C, until stdin is closed."""

import sys
import threading
import time


def crunch():
    while True:
        sum(range(5_000_000))
        time.sleep(0.05)


def tick():
    while True:
        time.sleep(0.001)


for name, target in (("hog", crunch), ("ticker", tick)):
    threading.Thread(target=target, name=name, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()

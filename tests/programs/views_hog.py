"""`hog` keeps `ticker` from the GIL with long calls into C, until stdin is closed."""

import sys
import threading
import time

began = time.thread_time()
sum(range(1_000_000))
COUNT = int(1_000_000 * 0.12 / (time.thread_time() - began))  # which takes 0.12 s on any machine


def crunch():
    while True:
        sum(range(COUNT))
        time.sleep(0.05)


def tick():
    while True:
        time.sleep(0.001)


for name, target in (("hog", crunch), ("ticker", tick)):
    threading.Thread(target=target, name=name, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()

"""parked_threads.py N: N threads wait for work that never comes. Prints "ready", and ends with its input."""

import queue
import sys
import threading

work = queue.Queue()


def worker():
    work.get()


for _ in range(int(sys.argv[1])):
    threading.Thread(target=worker, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()

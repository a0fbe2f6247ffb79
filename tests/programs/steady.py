"""Threads that take the GIL and locks without a rest, and check their own work, until stdin gives a line.

It says so if it is ever continued after a stop, or if a system call is interrupted.
"""

import ctypes
import errno
import hashlib
import os
import signal
import sys
import threading

signal.signal(signal.SIGCONT, lambda *_: print("continued", flush=True))
libc = ctypes.CDLL(None, use_errno=True)
mutex = ctypes.create_string_buffer(64)
guard, done = threading.Lock(), threading.Event()
block = bytes(range(256)) * 16
expected = hashlib.sha256(block).digest()
total, counts, faults = 0, [], []


def work():
    global total
    count = 0
    while not done.is_set():
        with guard:
            before = total
            if hashlib.sha256(block).digest() != expected:
                faults.append("digest")
            total = before + 1
        count += 1
        if libc.pthread_mutex_lock(mutex) or libc.pthread_mutex_unlock(mutex):
            faults.append("mutex")
        if libc.usleep(1000) and ctypes.get_errno() == errno.EINTR:
            faults.append("EINTR")
    counts.append(count)


threads = [threading.Thread(target=work, name=f"worker-{n}") for n in range(3)]
for thread in threads:
    thread.start()
print(os.getpid(), flush=True)
sys.stdin.readline()
done.set()
for thread in threads:
    thread.join()
print("right" if total == sum(counts) and not faults else faults, flush=True)
sys.exit(7)

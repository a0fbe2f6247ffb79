"""Forks while a thread holds a lock. The child's hook binds the name to a new lock, as threading's does."""

import os
import threading
import time

lock = threading.RLock()
held = threading.Event()


def renew():
    global lock
    lock = threading.RLock()


def hold():
    with lock:
        held.set()
        time.sleep(1)


os.register_at_fork(after_in_child=renew)
thread = threading.Thread(target=hold)
thread.start()
held.wait()
if os.fork() == 0:
    with lock:
        time.sleep(0.5)
    os._exit(0)
os.wait()
thread.join()

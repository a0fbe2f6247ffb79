"""200 threads queue for one lock, and then a native thread calls back into Python seven times."""

import ctypes
import threading
import time

counter_lock, barrier = threading.Lock(), threading.Barrier(200)


def count():
    barrier.wait()
    with counter_lock:
        time.sleep(0.001)


threads = [threading.Thread(target=count, name=f"worker-{number}") for number in range(200)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()

libc, handle = ctypes.CDLL(None), ctypes.c_ulong()
callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: time.sleep(0.02))
for _ in range(7):
    libc.pthread_create(ctypes.byref(handle), None, callback, None)
    libc.pthread_join(handle, None)

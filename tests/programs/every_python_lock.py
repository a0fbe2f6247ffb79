"""Calls each method of Lock and RLock a prime number of times. It starts at a line on stdin."""

import ctypes
import gc
import os
import threading

api = ctypes.pythonapi
api.PyThread_allocate_lock.restype = ctypes.c_void_p
raw = ctypes.c_void_p(api.PyThread_allocate_lock())
lock, busy, rlock = threading.Lock(), threading.Lock(), threading.RLock()
busy.acquire()
gc.disable()
objects = {"lock": id(lock), "busy": id(busy), "rlock": id(rlock), "raw": raw.value}
objects.update(true=id(True), false=id(False), none=id(None))
os.write(1, " ".join(f"{name}={address:#x}" for name, address in objects.items()).encode() + b"\n")
os.read(0, 1)

for _ in range(101):
    with lock:
        pass
for _ in range(7):
    lock.acquire(timeout=1)
    lock.release()
for _ in range(5):
    lock.acquire_lock()
    lock.release_lock()
for _ in range(11):
    busy.acquire(False)
for _ in range(13):
    with rlock:
        rlock.acquire()
        rlock._acquire_restore(rlock._release_save())
        rlock.release()
for _ in range(17):
    api.PyThread_acquire_lock(raw, 1)
    api.PyThread_acquire_lock_timed(raw, ctypes.c_longlong(0), 0)
    api.PyThread_release_lock(raw)
for _ in range(19):
    api.PyGILState_Release(api.PyGILState_Ensure())
for _ in range(3):
    gc.collect()
api.PyThread_free_lock(raw)
del lock, rlock

os.write(1, b"done\n")
os.read(0, 1)
os._exit(0)

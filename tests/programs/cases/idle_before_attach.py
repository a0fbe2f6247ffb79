"""Has one thread asleep on a native condition, and one on an Event."""

import ctypes
import threading
import time

libc = ctypes.CDLL(None)
cond, mutex = ctypes.create_string_buffer(64), ctypes.create_string_buffer(64)


def native():
    libc.pthread_mutex_lock(mutex)
    libc.pthread_cond_wait(cond, mutex)


threading.Thread(target=native, name="native", daemon=True).start()
threading.Thread(target=threading.Event().wait, name="event", daemon=True).start()
print("ready", flush=True)
time.sleep(40)

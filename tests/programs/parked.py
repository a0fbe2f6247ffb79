"""Parks many threads, and deadlocks two more in their midst: parked.py WAY THREADS [PROCESSES].

Prints "ready", and ends with its standard input.
"""

import ctypes
import os
import queue
import sys
import threading
import time

event, held, jobs = threading.Event(), threading.Lock(), queue.Queue()
left, right, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
libc = ctypes.CDLL(None)


def on_event(_number):
    event.wait()


def on_lock(_number):
    with held:
        pass


def on_queue(_number):
    jobs.get()


def asleep(_number):
    time.sleep(3600)


def deep(number, depth=100):
    return deep(number, depth - 1) if depth else event.wait()


def different(number, bits=16):
    """Each bit of the number picks the next call: a plain one, or one through C."""
    if not bits:
        event.wait()
    elif number & 1:
        different(number >> 1, bits - 1)
    else:
        list(map(different, [number >> 1], [bits - 1]))


def cross(first, second):
    with first:
        both.wait()
        with second:
            pass


def start(name, function, *arguments):
    threading.Thread(target=function, args=arguments, name=name, daemon=True).start()


WAYS = {"event": on_event, "lock": on_lock, "queue": on_queue, "sleep": asleep, "deep": deep}
WAYS["different"] = different
way, count = sys.argv[1], int(sys.argv[2])
reader, writer = os.pipe()
for _ in range(int(sys.argv[3]) - 1 if sys.argv[3:] else 0):
    if os.fork() == 0:
        for number in range(count):
            start(f"parked-{number}", WAYS[way], number)
        os.write(writer, b".")
        sys.stdin.read()
        os._exit(0)
    os.read(reader, 1)

held.acquire()
for number in range(count):
    if number == count * 3 // 4 and not os.environ.get("HEALTHY"):
        start("one", cross, left, right)
        start("other", cross, right, left)
    if way == "native":
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
    else:
        start(f"parked-{number}", WAYS[way], number)
time.sleep(0.1)
print("ready", flush=True)
sys.stdin.read()
os._exit(0)

"""Prints "ready" in one of several states that change, chosen by the first argument."""

import ctypes
import os
import sys
import threading
import time


def ready():
    print("ready", flush=True)


def start(name, function, *args):
    threading.Thread(target=function, args=args, name=name, daemon=True).start()


def spin():
    while True:
        sum(range(10**6))


def churn():
    """Makes and frees frames, code, threads and locks, under the feet of whoever reads them."""
    depth = 0
    while True:
        with threading.Lock():
            eval(compile(f"(lambda: [{depth}] * 9)()", f"file-{depth}", "eval"))
            thread = threading.Thread(target=dict)
            thread.start()
            thread.join()
        depth += 1


def hog():
    start("waiter", spin)
    ready()
    sum(range(10**15))


def churning():
    for number in range(3):
        start(f"churn-{number}", churn)
    ready()
    churn()


def deep(depth=3000):
    sys.setrecursionlimit(10_000)
    return deep(depth - 1) if depth else (ready(), time.sleep(1000))


def greenlets():
    import greenlet

    def inside():
        ready()
        time.sleep(1000)

    sorted([1], key=lambda _: greenlet.greenlet(inside).switch())


def own_gil():
    try:
        import _interpreters as interpreters
    except ImportError:
        import _xxsubinterpreters as interpreters
    start("guest", interpreters.run_string, interpreters.create(), "sum(range(10**15))")
    ready()
    time.sleep(1000)


def finalizing():
    class Last:
        def __del__(self, write=os.write, sleep=time.sleep):
            write(1, b"ready\n")
            sleep(1000)

    start("daemon", lambda sleep=time.sleep: [sleep(0.001) for _ in range(10**9)])
    sys.last = Last()


def mutex():
    lock, byte = ctypes.pythonapi.PyMutex_Lock, ctypes.c_uint8()
    lock(ctypes.byref(byte))
    start("waiter", lock, ctypes.byref(byte))
    ready()
    print(ctypes.addressof(byte), flush=True)
    time.sleep(1000)


def section():
    class Key:
        def __hash__(self):
            return 0

        def __eq__(self, other):
            # Blocking would suspend the section, so this thread says no more and never waits.
            inside.append(True)
            spin()

    def intrude():
        while not inside:
            pass
        ready()
        shared.clear()

    inside = []
    start("waiter", intrude)

    shared = {Key(): 1}
    shared[Key()] = 2


def import_lock():
    import _imp

    _imp.acquire_lock()
    start("waiter", _imp.acquire_lock)
    ready()
    time.sleep(1000)


globals()[sys.argv[1]]()

"""One run that shows what gilscope must read right on every build. Runs on 3.8."""

import _thread
import ctypes
import json
import os
import sys
import threading

HOLDS, DEPTH, BRIEF = 211, 150, 12

sys.setswitchinterval(100)  # no thread is made to let go
api = ctypes.pythonapi
plain, nested, marker, deep, deeper = (
    _thread.allocate_lock(),
    threading.RLock(),
    threading.Lock(),
    threading.Lock(),
    threading.Lock(),
)
lines = {}


def here(name):
    lines[name] = sys._getframe(1).f_lineno + 1


def hold_locks():
    for _ in range(HOLDS):
        with plain:
            assert not plain.acquire(False)
        plain.acquire(timeout=5)
        plain.release()
        with nested, nested:
            nested.acquire()
            nested.release()


def count_gil():
    api.PyGILState_Release(api.PyGILState_Ensure())
    for _ in range(HOLDS):
        os.stat("/")  # noqa: PTH116
    api.PyGILState_Release(api.PyGILState_Ensure())


def größe():
    here("größe")
    return sorted([0], key=计数)


def 计数(_):
    here("计数")
    return next(𠮷())


def 𠮷():
    here("𠮷")
    with marker:
        pass
    yield


def descend(depth, too_deep):
    if depth:
        descend(depth - 1, too_deep)
    elif too_deep:
        deeper.acquire(timeout=0.01)
    else:
        deep.acquire(timeout=0.01)


def run(name, target, *args):
    thread = threading.Thread(target=target, args=args, name=name)
    thread.start()
    thread.join()


run("locks", hold_locks)
run("gil", count_gil)
run("名前-𠮷", größe)
with deep, deeper:  # a wait's stack is kept whole, however far the recorder lags
    run("deep", descend, DEPTH, False)
    run("deeper", descend, 400, True)
for number in range(BRIEF):
    run(f"brief-{number}", int)
print(json.dumps({"version": sys.version.split()[0], "lines": lines}), flush=True)

"""Uses of threading.Lock, which any thread may release: FUNCTION [--busy].

Each runs once. With --busy, another thread can always run, as in a server.
"""

import gc
import os
import queue
import signal
import sys
import threading
import time
from contextlib import contextmanager

from scenario import thread

DELAY_S = float(os.environ.get("DELAY_S", 2))
first, second = threading.Lock(), threading.Lock()
both = threading.Barrier(2)


def later(action):
    threading.Timer(DELAY_S, action).start()


# These are healthy, and end after DELAY_S.


def latch():
    first.acquire()
    later(first.release)
    first.acquire()


def latch_that_is_released_again():
    first.acquire()
    later(first.release)
    first.acquire()
    first.release()


def latch_in_a_block():
    with first:
        later(first.release)
        first.acquire()


def pass_gate():
    with first:
        pass


def gate():
    first.acquire()
    later(first.release)
    thread(pass_gate).join()


def handed_over():
    thread(first.acquire).join()
    later(first.release)
    pass_gate()


def released_by_a_poller():
    def poll():
        while True:
            time.sleep(0.1)
            if first.locked() and time.monotonic() > deadline:
                first.release()

    deadline = time.monotonic() + DELAY_S
    first.acquire()
    thread(poll, daemon=True)
    first.acquire()


def released_by_a_handler():
    signal.signal(signal.SIGALRM, lambda *_: first.release())
    signal.setitimer(signal.ITIMER_REAL, DELAY_S)
    first.acquire()
    first.acquire()


def last_reader_releases():
    first.acquire()  # the first reader keeps the writers out, and then wants to write
    thread(lambda: (time.sleep(DELAY_S), first.release()))
    with first:
        pass


# These hang.


def reentered_by_a_handler():
    signal.signal(signal.SIGUSR1, lambda *_: pass_gate())
    with first:
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(1)


def update(then=int):
    first.acquire()
    try:
        then()
    finally:
        first.release()


def reentered_by_hand():
    signal.signal(signal.SIGUSR1, lambda *_: update())
    update(lambda: (os.kill(os.getpid(), signal.SIGUSR1), time.sleep(1)))


def reentered_by_a_finalizer():
    class Connection:
        def __del__(self):
            pool.put(None)

    class Pool(queue.Queue):
        def _put(self, item):
            gc.collect()

    pool, leaked = Pool(), Connection()
    leaked.itself = leaked
    gc.disable()
    del leaked
    pool.put(None)


def interrupt_often(action):
    """Runs an action in a loop, and in a signal's handler, until that comes while the action has its lock."""

    def handle(*_):
        action()
        signal.setitimer(signal.ITIMER_REAL, 0.01)

    signal.signal(signal.SIGALRM, handle)
    handle()
    while True:
        action()


def reentered_in_an_event():
    event = threading.Event()
    interrupt_often(lambda: event.wait(0))


def reentered_just_after_acquire():
    interrupt_often(update)


def cross_by_hand(ours, theirs):
    ours.acquire()
    try:
        both.wait()
        theirs.acquire()
        theirs.release()
    finally:
        ours.release()


def crossed_by_hand():
    thread(cross_by_hand, second, first)
    cross_by_hand(first, second)


@contextmanager
def locked(lock):
    with lock:
        yield


def cross_in_wrappers(ours, theirs):
    with locked(ours):
        both.wait()
        with locked(theirs):
            pass


def crossed_in_wrappers():
    thread(cross_in_wrappers, second, first)
    cross_in_wrappers(first, second)


def taken_twice():
    first.acquire()
    first.acquire()


def take_in_a_loop():
    while True:
        first.acquire()


def never_released_in_a_loop():
    thread(take_in_a_loop).join()


def leaked():
    thread(first.acquire).join()
    pass_gate()


def serve():
    while True:
        time.sleep(0.1)


if "--busy" in sys.argv:
    thread(serve, daemon=True)
print("ready", flush=True)
globals()[sys.argv[1]]()
print("done", flush=True)

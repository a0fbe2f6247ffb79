"""Two threads take two locks in opposite orders, one after the other: python_lock_orders.py WAY.

Each way calls the locks' methods through another C function, into which a build may have inlined them.
"""

import sys
import threading


def calls(first, second):
    first.acquire()
    second.acquire()
    second.release()
    first.release()


def arguments(outer, inner):
    outer.acquire(True)
    inner.acquire(True, -1)
    inner.release()
    outer.release()


def bound(first, second):
    for method in (first.acquire, second.acquire, second.release, first.release):
        method()


def blocks(left, right):
    with left, right:
        pass


def conditions(first, second):
    upper, lower = threading.Condition(first), threading.Condition(second)
    with upper, lower:
        pass


def tries(held, tried):
    """Gives no order, since it can't block."""
    with held:
        tried.acquire(False)
        tried.release()


def repeat(way, locks):
    for _ in range(50):  # so that the interpreter specializes the calls
        way(*locks)


for name in sys.argv[1:]:
    locks = [threading.Lock(), threading.Lock()]
    for order in (locks, locks[::-1]):
        thread = threading.Thread(target=repeat, args=(globals()[name], order), name=name)
        thread.start()
        thread.join()

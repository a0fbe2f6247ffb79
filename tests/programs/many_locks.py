"""Threads that hold many locks at once. Usage: many_locks.py CASE COUNT. The threads take turns."""

import logging
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack

count = int(sys.argv[2])
many, others = ([threading.Lock() for _ in range(size)] for size in (count, 100))
a, b, c, gate = (threading.Lock() for _ in range(4))


def nest(*locks):
    with ExitStack() as stack:
        for lock in locks:
            stack.enter_context(lock)


def in_turn(*jobs):
    """Runs each job on a thread of its own. A job is a function, or locks to nest."""
    for job in jobs:
        thread = threading.Thread(target=job) if callable(job) else threading.Thread(target=nest, args=job)
        thread.start()
        thread.join()


def futures():
    with ThreadPoolExecutor(2) as pool:
        tasks = [pool.submit(abs, number) for number in range(count)]
        wait(tasks[::2])
        assert sum(task.result() for task in as_completed(tasks)) == sum(range(count))


def handlers_at_fork():
    handlers = [logging.StreamHandler() for _ in range(count)]
    os.register_at_fork(
        before=lambda: [handler.acquire() for handler in handlers],
        after_in_parent=lambda: [handler.release() for handler in handlers],
    )
    if not os.fork():
        os._exit(0)
    os.wait()


def shuffled_release():
    for lock in many:
        lock.acquire()
    for lock in random.Random(1).sample(many, count):
        lock.release()


def release_then_ask(released):
    def job():
        for lock in many:
            lock.acquire()
        many[released].release()
        nest(a)
        for lock in many[:released] + many[released + 1 :]:
            lock.release()

    return job


def gate_released_early():
    gate.acquire()
    with ExitStack() as stack:
        for lock in many:
            stack.enter_context(lock)
        gate.release()
        nest(a, b)


def deadlock():
    both = threading.Barrier(2)

    def hold_many():
        for lock in many:
            lock.acquire()
        both.wait()
        a.acquire()

    def hold_one():
        a.acquire()
        both.wait()
        time.sleep(0.1)
        many[-20].acquire()

    threading.Thread(target=hold_many).start()
    hold_one()


half = count // 2
CASES = {
    # Healthy.
    "futures": [futures],
    "handlers at fork": [handlers_at_fork],
    "stripes": [shuffled_release, many, *([stripe, a] for stripe in many[:: count // 4]), [*many, a]],
    "released before the request": [release_then_ask(half), [a, many[half]]],
    "gate before": [[gate, *many, a, b], [gate, *others, b, a]],
    "gate among": [[*many, a, b], [many[half], b, a], [many[-20], b, a]],
    "gate around both directions": [[gate, *many], [gate, *reversed(many)]],
    # Inversions.
    "before": [[a, *many], [many[half], a]],
    "among": [many, [many[half + 30], many[half]]],
    "after": [[*many, a], [a, many[half]]],
    "before and after": [[a, *many, b], [b, a]],
    "short one first": [[b, a], [a, *many, b]],
    "both after": [[*many, a, b], [*others, b, a]],
    "both deep": [[a, *many, b], [b, *others, a]],
    "swapped": [many, [many[-9], *others, many[1]]],
    "reversed": [many, many[::-1]],
    "three threads": [[a, *many, b], [b, c], [c, *others, a]],
    "next to a released one": [release_then_ask(half), [a, many[half + 1]]],
    "gate released early": [gate_released_early, [gate, b, a]],
    "deadlock": [deadlock],
}
in_turn(*CASES[sys.argv[1]])

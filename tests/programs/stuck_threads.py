"""Threads that are stuck for good in every way that Python offers, each named for its way.

A comment `# at: NAME` marks the line where that thread stays. Runs on Python 3.8 and later.
"""

import concurrent.futures
import multiprocessing
import os
import queue
import sys
import threading
import time

first, second = threading.Lock(), threading.Lock()
bare, own, outer, borrowed, kept = (threading.Lock() for _ in range(5))
left, right = threading.RLock(), threading.RLock()
orphan = threading.RLock()
never = threading.Event()


def start(name, function, *args):
    thread = threading.Thread(target=function, args=args, name=name, daemon=True)
    thread.start()
    return thread


def forwards(barrier):
    with first:
        barrier.wait()
        with second:  # at: forwards
            pass


def backwards(barrier):
    with second:
        try:
            for _ in range(2):
                barrier.wait()
                inner()
        finally:
            pass


def inner():
    first.acquire()  # at: backwards


class Account:
    def __init__(self, lock):
        self.lock = lock

    def pay(self, other, barrier):
        self.lock.acquire()
        barrier.wait()
        other.receive()

    def receive(self):
        with self.lock:  # at: left right
            pass


def twice():
    with own:
        own.acquire()  # at: twice


def both():
    with outer, bare:  # at: both
        pass


def patient():
    bare.acquire(timeout=1000)  # at: patient


def heir():
    orphan.acquire()  # at: heir


def lender(ready):
    with kept, borrowed:
        ready.set()
        threading.Condition(borrowed).wait()


def wants(lock):
    lock.acquire()


def größe_测试():
    threading.current_thread().name = "naïve-线程-🧵"
    sorted([1], key=lambda _: Sleeper())


class Sleeper:
    def __init__(self):
        time.sleep(1000)  # at: naïve-线程-🧵


def main():
    bare.acquire()
    barrier = threading.Barrier(2)
    start("forwards", forwards, barrier)
    start("backwards", backwards, barrier)
    barrier = threading.Barrier(2)
    a, b = Account(left), Account(right)
    start("left", a.pay, b, barrier)
    start("right", b.pay, a, barrier)
    start("twice", twice)
    start("both", both)
    start("patient", patient)

    ready = threading.Event()
    start("lender", lender, ready)
    ready.wait()
    borrowed.acquire()
    start("wants-borrowed", wants, borrowed)
    start("wants-kept", wants, kept)

    reader, writer = os.pipe()
    file = os.fdopen(writer, "wb")
    start("writer", file.write, bytes(1 << 20))
    os.read(reader, 1)
    start("printer", lambda: file.flush())

    sleeper = start("unnamed", größe_测试)
    start("event", never.wait)
    start("queue", queue.Queue().get)
    start("simple-queue", queue.SimpleQueue().get)
    start("semaphore", threading.Semaphore(0).acquire)
    start("shared-semaphore", multiprocessing.get_context("fork").Semaphore(0).acquire)
    start("join", sleeper.join)
    pool = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="pool")
    pool.submit(int).result()

    # No thread starts after this one has ended, so none inherits its pthread_t and with that its lock.
    go = threading.Event()
    start("heir", lambda: go.wait() and heir())
    start("ended", orphan.acquire).join()
    go.set()

    print("ready", flush=True)
    sys.stdin.read()  # at: MainThread
    os._exit(0)


main()

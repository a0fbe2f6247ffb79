"""Each rule of lock order beside its twin, on locks of their own. Threads take turns, so nothing hangs."""

# Before 3.11, a lock is named by its variable only if it has a line to itself.
# ruff: noqa: SIM117

import ctypes
import faulthandler
import os
import queue
import sys
import threading
import time

from lock_tools import at, callback, forever, in_turn, libc, native, native_gil, start

sys.setswitchinterval(100)  # so that the GIL is let go only where this program says
let_go = callback(lambda: time.sleep(0))
nothing = ctypes.cast(libc.getppid, callback)


def run_plan(library, name, plan):
    locks = (ctypes.c_void_p * 3)(
        *(ctypes.cast(at(f"{name}_{x}"), ctypes.c_void_p) for x in "abc" if x in plan)
    )
    library.follow(plan.encode(), locks)


def plans(name, *each, library=native):
    for plan in each:
        start(run_plan, library, name, plan).join()


def guards_before_any_thread():
    native_gil.guard_early(let_go)
    native_gil.once_early(let_go)


def native_orders():
    plans("plain", "+a +b -b -a", "+b +a -a -b")
    plans("ordered", "+a +b -b -a", "+a +b -a -b")
    plans("three", "+a +b -b -a", "+a -a +b +c -c -b", "+b -b +c +a -a -c")
    plans("tried", "+a +b -b -a", "+b ?a -a -b")
    plans("timed", "+a +b -b -a", "+b ~a -a -b")
    plans("holding", "?a +b -b -a", "~b +a -a -b")
    plans("recursive", "+a +b +a -a -b -a", "+a +b +a -a -b -a")
    plans("gated", "+c +a +b -b -a -c", "+c +b +a -a -b -c")
    plans("ungated", "+c +a +b -b -a -c", "+c -c +b +a -a -b")
    plans("kept", "+a +b -b -a", "+b +a -a -b", library=native_gil)
    plans("dropped", "+a +b -b -a", library=native_gil)
    plans("dropped", "+b +a -a -b")
    plans("alone", "+a +b -b -a +b +a -a -b")
    plans("waited", "+a +b *b -b -a", "+a +b -b -a")
    plans("rewaited", "+a +b *a -b -a", "+a +b -b -a")
    plans("read", "Ra Rb Ub Ua", "Rb Ra Ua Ub")
    plans("written", "Ra Wb Ub Ua", "Rb Wa Ua Ub")


def gil_orders():
    native_gil.lock_then(at("gil_a"), let_go)  # one hold makes both edges
    native_gil.lock_then(at("gil_b"), nothing)
    in_turn(lambda: native.lock_then(at("gil_c"), let_go), lambda: native.lock_then(at("gil_c"), let_go))


def guards():
    native_gil.guard_drops(let_go)
    native_gil.once_drops(let_go)
    native_gil.guard_keeps(nothing)
    native_gil.once_keeps(nothing)
    native_gil.guard_that_imports()
    import guarded_import  # noqa: F401


KEPT = []  # so that no address is used twice


def new_mutex():
    KEPT.append(ctypes.create_string_buffer(64))
    return KEPT[-1]


def born_in_sight():
    a, b = new_mutex(), new_mutex()
    libc.pthread_mutex_init(a, None), libc.pthread_mutex_init(b, None)
    in_turn(lambda: native.lock_both(a, b), lambda: native.lock_both(b, a))


def born_again():
    a, b = new_mutex(), new_mutex()
    for pair in (a, b), (b, a):
        libc.pthread_mutex_init(a, None), libc.pthread_mutex_init(b, None)
        start(native.lock_both_anew, *pair).join()
        libc.pthread_mutex_destroy(a), libc.pthread_mutex_destroy(b)


def unproven():
    a, b = new_mutex(), new_mutex()
    in_turn(lambda: native.lock_both_once(a, b), lambda: native.lock_both_once(b, a))


def repeated():
    a, b = new_mutex(), new_mutex()

    def often(first, second):
        for _ in range(20):
            native.lock_both_often(first, second)

    in_turn(lambda: often(a, b), lambda: often(b, a))


def private_mutex():
    mutex = new_mutex()
    native_gil.lock_privately(mutex, let_go)


def contended():
    mutex = new_mutex()
    taken, tell = os.pipe()
    holder = start(lambda: native.hold_until_contended(mutex, callback(lambda: None), tell))
    os.read(taken, 1)
    native_gil.lock_contended(mutex, nothing)
    holder.join()


class Account:
    def __init__(self):
        self.lock = threading.RLock()


ledger, account = threading.Lock(), Account()
outer, inner = threading.Lock(), threading.Lock()
baton, table = threading.Lock(), threading.Lock()
polled, polling = threading.Lock(), threading.Lock()


def deposit():
    with ledger:
        with account.lock:
            pass


def audit():
    with account.lock:
        with ledger:
            pass


def nest():
    with outer:
        with inner:
            time.sleep(0)


def pass_baton():
    with table:
        baton.acquire()


def take_baton():
    baton.release()
    with baton, table:
        pass


def block_in_order():
    with polled:
        with polling:
            pass


def try_against_order():
    with polling:
        polled.acquire(False)
        polled.release()
        polled.acquire(timeout=5)
        polled.release()


def wait_idly():
    import multiprocessing
    from concurrent.futures import ThreadPoolExecutor
    from multiprocessing.pool import ThreadPool

    condition = threading.Condition()
    with condition:
        condition.wait(0.05)
    threading.Event().wait(0.05)
    threading.Semaphore(0).acquire(timeout=0.05)
    multiprocessing.Event().wait(0.05)
    for kind in queue.Queue, queue.SimpleQueue:
        line = kind()
        threading.Timer(0.05, line.put, [1]).start()
        line.get()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(time.sleep, 0.05).result()
        time.sleep(0.05)
    with ThreadPool(1) as pool:
        pool.apply(time.sleep, [0.05])
    native.join_sleeper(50_000)


def sleep_on_futex():
    native.sleep_on_futex(ctypes.byref(ctypes.c_int()), 50_000_000)


def throw():
    for _ in range(7):
        native.fail_and_catch(0)
    for _ in range(3):
        native_gil.fail_and_catch(1)
    native.exit_under_lock()
    time.sleep(0.2)


guards_before_any_thread()
faulthandler.dump_traceback_later(1000)  # the main thread holds its lock from here on, which is no gate
start(forever)
native_orders()
gil_orders()
guards()
for scenario in born_in_sight, born_again, unproven, repeated, private_mutex, contended:
    scenario()
in_turn(deposit, audit, nest, nest, pass_baton, take_baton, block_in_order, try_against_order)
in_turn(wait_idly, sleep_on_futex, throw)
print("finished", flush=True)

"""Forks, blocks and exits with locks held. The second argument names a scenario."""

import os
import signal
import subprocess
import sys
import threading
import time

from lock_tools import at, callback, forever, libc, native, native_gil, start

ignored, needed, renewed, replaced, spawned, own = (threading.Lock() for _ in range(6))
LEAVE = os.pipe()


def hold_ignored(body):
    with ignored:
        body()


def hold_needed(body):
    with needed:
        body()


def hold_renewed(body):
    with renewed:
        body()


def hold_replaced(body):
    with replaced:
        body()


def hold_spawned(body):
    with spawned:
        body()


def hold_mutex(name):
    return lambda body: native.lock_then(at(name), callback(body))


def while_held(holder, action):
    inside, done = threading.Event(), threading.Event()
    thread = start(holder, lambda: (inside.set(), done.wait()), name="holder")
    inside.wait()
    action()
    done.set()
    thread.join()


def fork(child, wait=True):
    def action():
        pid = os.fork()
        if not pid:
            child()
            os._exit(0)
        if wait:
            os.waitpid(pid, 0)

    return action


def linger():
    """The recorder reads a child's memory to see what its fork handlers did, so the child must be there."""
    os.read(LEAVE[0], 1)


def forks():
    start(forever)  # a thread in a wait holds two Locks that are only signals
    while_held(hold_ignored, fork(lambda: None))
    os.register_at_fork(after_in_child=renewed._at_fork_reinit)
    while_held(hold_renewed, fork(linger, wait=False))
    native.renew_in_child()
    while_held(hold_mutex("hung_b"), fork(linger, wait=False))
    while_held(hold_replaced, fork(lambda: os.execv("/bin/true", ["true"])))
    while_held(hold_spawned, lambda: subprocess.run(["/bin/true"]))
    with own:
        fork(lambda: None)()
    # These children are ended by an alarm, since they would wait for ever.
    while_held(hold_needed, fork(lambda: (signal.alarm(2), needed.acquire()), wait=False))
    while_held(hold_mutex("hung_a"), fork(lambda: (signal.alarm(2), libc.pthread_mutex_lock(at("hung_a")))))
    os.write(LEAVE[1], b"xx")
    os.wait(), os.wait(), os.wait()


def fork_hangs():
    while_held(hold_needed, fork(needed.acquire))


def tick():
    while True:
        time.sleep(0.001)


def blocks():
    native_gil.wait_behind(at("plain_a"), 100_000)  # nobody wants the GIL yet
    start(tick)
    native_gil.wait_behind(at("plain_b"), 200_000)
    native.wait_behind(at("plain_c"), 100_000)  # without the GIL
    sys.setswitchinterval(1)
    native_gil.wait_behind(at("three_a"), 500_000)  # within the new interval, which a snapshot now reads


class Slow:
    """Keeps finalization going until the thread has asked for the GIL."""

    def __del__(self, sleep=time.sleep):
        sleep(0.3)


def exit_beside(thread_main):
    inside = threading.Event()
    start(thread_main, callback(lambda: (inside.set(), tick())), name="late")
    inside.wait()
    sys.slow = Slow()


def exit_plain():
    exit_beside(lambda body: native.lock_then(at("gil_a"), body))


def exit_cleanup():
    exit_beside(native.with_cleanup)


def exit_needing_lock():
    exit_beside(lambda body: native.lock_then(at("gil_a"), body))
    libc.__cxa_atexit(libc.pthread_mutex_lock, at("gil_a"), None)


def exit_joined():
    start(native.with_cleanup, callback(lambda: time.sleep(0.01))).join()
    start(native.exit_under_lock).join()
    sys.slow = Slow()


globals()[sys.argv[2]]()

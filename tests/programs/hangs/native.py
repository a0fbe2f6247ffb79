"""Hangs in a native library whose locks record no holder. ENGINE in the environment is engine.c, built."""

import ctypes
import gc
import os
import threading
import time

from scenario import FIXED, main, process, thread

without_gil = ctypes.CDLL(os.environ["ENGINE"])
# The bug is mostly that a binding keeps the GIL during a call that may wait.
binding = without_gil if FIXED else ctypes.PyDLL(os.environ["ENGINE"])
callback = ctypes.CFUNCTYPE(None)
loading = threading.Event()


@callback
def load_entry():
    loading.set()
    time.sleep(0.1)


def read_during_refresh(refresh, get):
    def refresher():
        refresh(load_entry)

    loading.clear()
    other = thread(refresher)
    loading.wait()
    get()
    other.join()


def futex_lock():
    read_during_refresh(without_gil.cache_refresh, binding.cache_get)


def spin_lock():
    read_during_refresh(without_gil.table_refresh, binding.table_get)


def native_pool():
    without_gil.pool_start(3)
    binding.pool_run(load_entry)


def atfork_join():
    without_gil.exporter_start(load_entry)
    if FIXED:
        without_gil.exporter_stop()
    if os.fork() == 0:
        os._exit(0)
    os.wait()


@callback
def on_message():
    (without_gil.pool_post if FIXED else without_gil.pool_run)(load_entry)


def reentrant_callback():
    without_gil.pool_start(1)
    without_gil.pool_run(on_message)


def add_up():
    without_gil.parallel_sum(2)


def openmp_after_fork():
    if not FIXED:
        add_up()
    process(add_up).join()


@callback
def load_and_collect():
    loading.set()
    time.sleep(0.1)
    gc.collect()


def stop_the_world():
    """Without a GIL, a thread that waits while it is attached to the interpreter can't be stopped."""
    read_during_refresh(lambda _: without_gil.cache_refresh(load_and_collect), binding.cache_get)


main(globals())

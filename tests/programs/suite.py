"""Tests for `pytest --gilscope` to run. Two take locks in opposite orders, in pools, and some others hang."""

import ctypes
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

cache, log = threading.Lock(), threading.Lock()


def nested(first, second, between=lambda: None):
    with first:
        between()
        with second:
            pass


def flush():
    with log, cache:
        pass


def fill():
    with cache, log:
        pass


@pytest.mark.xdist_group("locks")
@pytest.mark.parametrize("work", [flush, fill])
def test_order(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def test_plain():
    assert sum(range(10)) == 45


def test_hangs_in_pool():
    a, b, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(nested, a, b, both.wait), pool.submit(nested, b, a, both.wait)]:
            future.result()


def test_hangs_with_the_gil():
    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def test_hangs_in_child():
    source = "import threading; lock = threading.Lock(); lock.acquire(); lock.acquire()"
    subprocess.run([sys.executable, "-c", source], check=True)


def test_last():
    assert threading.active_count()

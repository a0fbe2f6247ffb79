"""Runs each line of its input as Python, and answers with an empty line. Between lines it does nothing."""

import ctypes
import os
import sys
import threading

libc = ctypes.PyDLL(None)  # its calls keep the GIL
first, second, third = (ctypes.create_string_buffer(64) for _ in range(3))


def nest(*mutexes):
    for mutex in mutexes:
        libc.pthread_mutex_lock(mutex)
    for mutex in reversed(mutexes):
        libc.pthread_mutex_unlock(mutex)


def in_threads(count, function, *arguments):
    """They are all alive at once."""
    barrier = threading.Barrier(count)

    def run():
        barrier.wait()
        function(*arguments)

    threads = [threading.Thread(target=run) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


os.write(1, b"\n")
for line in sys.stdin:
    exec(line)
    os.write(1, b"\n")

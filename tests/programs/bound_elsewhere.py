"""Usage: bound_elsewhere.py FOLDER WAY invert|wait. Loads bound_elsewhere.cc in that way, and drives it."""

import ctypes
import os
import sys
import threading
import time

folder, way, what = sys.argv[1:]
path, program = f"{folder}/locks.so", ctypes.CDLL(None)


def native_load(flags):
    load = ctypes.CDLL(f"{folder}/loader.so").load
    load.restype = ctypes.c_void_p
    return load(flags)


def load_after_runtime():
    ctypes.CDLL("libstdc++.so.6")
    return ctypes.CDLL(path, os.RTLD_DEEPBIND)._handle


def load_in_namespace():
    program.dlmopen.restype = ctypes.c_void_p
    return program.dlmopen(ctypes.c_long(-1), path.encode(), os.RTLD_NOW)


handle = {
    "plain": lambda: ctypes.CDLL(path)._handle,
    "deep": lambda: ctypes.CDLL(path, os.RTLD_DEEPBIND)._handle,
    "late": load_after_runtime,
    "dependency": lambda: ctypes.CDLL(f"{folder}/front.so", os.RTLD_DEEPBIND)._handle,
    "native": lambda: native_load(os.RTLD_NOW | os.RTLD_DEEPBIND),
    "lazy": lambda: native_load(os.RTLD_LAZY | os.RTLD_DEEPBIND),
    "namespace": load_in_namespace,
}[way]()
assert handle
native, native_gil = ctypes.CDLL(None, handle=handle), ctypes.PyDLL(None, handle=handle)


def start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments)
    thread.start()
    return thread


def invert():
    for is_reversed in 0, 1:
        start(native.nest, is_reversed).join()
    start(native_gil.with_guard, ctypes.PYFUNCTYPE(ctypes.c_int)(lambda: time.sleep(0.001) or 1)).join()


def wait():
    mutexes = [ctypes.create_string_buffer(64) for _ in range(2)]
    for mutex in mutexes:
        program.pthread_mutex_init(mutex, None)

    def consume(*order):
        for index in order:
            native.get(index)
            program.pthread_mutex_lock(mutexes[index])
            native.unlock(mutexes[index])

    for order in (0, 1), (1, 0):
        thread = start(consume, *order)
        for index in order:
            while not native.put_if_awaited(index):
                time.sleep(0.001)
        thread.join()


globals()[what]()
print("finished")

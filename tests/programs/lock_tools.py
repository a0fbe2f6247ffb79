"""What the programs around lock_rules.cc share. The library's path is their first argument."""

import ctypes
import sys
import threading

native, native_gil = ctypes.CDLL(sys.argv[1]), ctypes.PyDLL(sys.argv[1])
libc, libc_gil = ctypes.CDLL(None), ctypes.PyDLL(None)
callback = ctypes.CFUNCTYPE(None)


def at(name):
    return ctypes.byref(ctypes.c_char.in_dll(native, name))


def start(function, *arguments, name=None):
    thread = threading.Thread(target=function, args=arguments, name=name or function.__name__, daemon=True)
    thread.start()
    return thread


def in_turn(*functions):
    for function in functions:
        start(function).join()


def forever():
    threading.Event().wait()

"""Uses the objects of objects.cc in both orders with the GIL. Threads take turns, so nothing hangs."""

import ctypes
import os
import sys

from lock_tools import forever, in_turn, native, native_gil, start

sys.setswitchinterval(100)  # so that the GIL is let go only where this program says


def new(name):
    make = native_gil[f"new_{name}"]
    make.restype = ctypes.c_void_p
    return ctypes.c_void_p(make())


def size(name, it):
    return lambda: native_gil[f"size_of_{name}"](it)


def notify(name, it):
    return lambda: native[f"notify_{name}"](it)


def one_object(name):
    it = new(name)
    in_turn(notify(name, it), size(name, it))


def two_classes_at_one_address(first, second):
    old = new(first)
    in_turn(size(first, old))
    assert native_gil.remake(old, native_gil[f"delete_{first}"], native_gil[f"construct_{second}"])
    in_turn(notify(second, old))


def two_objects(name, threads):
    one, other = new(name), new(name)
    in_turn(*[size(name, one)] * threads, notify(name, other))


def pool():
    for it in new("Pooled"), new("Pooled"):
        in_turn(size("Pooled", it), notify("Pooled", it), size("Pooled", it))


start(forever)
one_object("Shared")
one_object("plain")
two_classes_at_one_address("Apple", "Pear")
two_classes_at_one_address("earlier", "later")
two_objects("Twins", threads=2)
two_objects("Private", threads=1)
pool()
in_turn(native.commit, native_gil.look_up)
native_gil.guard_that_imports_os()
native_gil.guard_that_runs_python(ctypes.py_object(lambda: None))
native_gil.guard_that_runs_c(ctypes.py_object(os.getpid))
native_gil.once_that_runs_python(ctypes.py_object(lambda: 1))
print("finished", flush=True)

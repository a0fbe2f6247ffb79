"""Ways to hang. The second argument names one; each says "ready" just before its last step."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from lock_tools import at, callback, forever, libc, libc_gil, native, native_gil, start


def ready():
    os.write(1, b"ready\n")


red, green, blue = threading.Lock(), threading.Lock(), threading.RLock()
cache, state, work, registry = (threading.Lock() for _ in range(4))
left, right = threading.Lock(), threading.Lock()
abandoned = threading.RLock()
three, two, rw, importing = (threading.Barrier(n) for n in (3, 2, 2, 2))


def first():
    with red:
        three.wait()
        with green:
            pass


def second():
    with green:
        three.wait()
        with blue:
            pass


def third():
    with blue:
        three.wait()
        with red:
            pass


class Entry:
    def __del__(self):
        with cache:
            pass


def evict():
    with cache:
        Entry()


def on_signal(*_):
    with state:
        pass


def relock():
    libc.pthread_mutex_lock(at("hung_a"))
    libc.pthread_mutex_lock(at("hung_a"))


def after_mutex_holder():
    start(libc.pthread_mutex_lock, at("hung_b"), name="leaver").join()
    libc.pthread_mutex_lock(at("hung_b"))


def after_rlock_holder():
    abandoned.acquire()


def writer(one, other):
    libc.pthread_rwlock_wrlock(at(one))
    rw.wait()
    libc.pthread_rwlock_rdlock(at(other))


def patient():
    with left:
        two.wait()
        right.acquire(timeout=1000)


def behind_patient():
    with right:
        two.wait()
        with left:
            pass


def helper():
    with work:
        pass


def supervisor():
    with work:
        start(helper).join()


def many():
    """All that leave the GIL free."""
    threading.stack_size(
        1 << 18
    )  # glibc gives a stack of the usual size, and so its ident, to the next thread
    start(abandoned.acquire, name="leaver").join()
    threading.stack_size(0)
    for function in first, second, third, evict, relock, after_mutex_holder, after_rlock_holder:
        start(function)
    for function in patient, behind_patient, supervisor:
        start(function)
    start(writer, "written_a", "written_b", name="writer_a")
    start(writer, "written_b", "written_a", name="writer_b")
    signal.signal(signal.SIGUSR1, on_signal)
    with state:
        ready()
        signal.raise_signal(signal.SIGUSR1)
        forever()


def import_lock():
    def load():
        import locking_import  # noqa: F401

    def register():
        with registry:
            importing.wait()
            import locking_import  # noqa: F401

    start(load), start(register)
    ready()
    forever()


def pool():
    executor = ThreadPoolExecutor(1, "pool")
    ready()
    executor.submit(lambda: executor.submit(int).result()).result()


def native_thread():
    ready()
    native_gil.race_native_thread(at("hung_a"))


def join_with_gil():
    ready()
    native_gil.join_native_thread()


def constructor():
    """A library's constructor needs the GIL, whose holder needs the loader."""
    loading, tell = os.pipe()
    go, release = os.pipe()
    os.environ["PIPES"] = f"{tell} {go}"
    write, dlopen = libc_gil.write, libc_gil.dlopen
    start(libc.dlopen, sys.argv[3].encode(), os.RTLD_NOW, name="loader")
    os.read(loading, 1)
    ready()
    sys.setswitchinterval(1)
    write(release, b"x", 1)
    dlopen(b"libm.so.6", os.RTLD_NOW)


def once():
    inside = threading.Event()
    start(native.once_drops, callback(lambda: (inside.set(), forever_polling())), name="initializer")
    inside.wait()
    ready()
    native_gil.once_drops(callback(lambda: None))


def forever_polling():
    while True:
        time.sleep(0.01)


def hog():
    start(forever_polling)
    ready()
    libc_gil.sleep(1000)


print("started", flush=True)
sys.stdin.readline()
globals()[sys.argv[2]]()

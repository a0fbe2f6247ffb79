"""C code that takes about ten million uncontended locks a second, on a thread of a Python process.

Prints the seconds of its timed part. The first argument multiplies the work; the second is spin.c, built.
"""

import ctypes
import sys
import threading
import time

LOCKS = int(10_000_000 * float(sys.argv[1]))
ROUNDS = 60  # about 100 ns
spin = ctypes.CDLL(sys.argv[2]).spin
spin.argtypes = [ctypes.c_ulong, ctypes.c_ulong]

# A second thread, since glibc skips the atomic instructions while a process has only one.
thread = threading.Thread(target=spin, args=(LOCKS, ROUNDS), name="spinner")
start = time.perf_counter()
thread.start()
thread.join()
print(time.perf_counter() - start)

"""Two processes each hold one file lock and wait for the other's.

Needs: the standard library
Observed: Both hang in update, since Linux looks for no cycle among flock() locks. --fixed takes the
files in one order.
"""

import fcntl
import multiprocessing
import sys
import tempfile
from pathlib import Path


def update(first, second, together):
    with first.open("w") as one, second.open("w") as other:
        fcntl.flock(one, fcntl.LOCK_EX)
        if "--fixed" not in sys.argv:
            together.wait()
        fcntl.flock(other, fcntl.LOCK_EX)


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("index.lock", "cache.lock")]
        together = context.Barrier(2)
        child = context.Process(target=update, args=(*paths, together))
        child.start()
        print("ready", flush=True)
        update(*(paths if "--fixed" in sys.argv else paths[::-1]), together)
        child.join()
    print("done")

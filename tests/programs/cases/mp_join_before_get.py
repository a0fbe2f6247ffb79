"""A parent joins its child before it reads the child's large result.

Report: https://github.com/python/cpython/issues/91594
Needs: the standard library
Observed: Hangs. The child joins its QueueFeederThread, which is blocked on a full pipe that only the
parent would read. --fixed reads first.
"""

import multiprocessing
import sys


def render(results):
    results.put(bytes(500_000))


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=render, args=(results,), name="renderer")
    child.start()
    print("ready", flush=True)
    if "--fixed" in sys.argv:
        results.get()
    child.join()
    print("done")

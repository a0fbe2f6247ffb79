"""A module that uses a process pool in its body can't be imported.

Report: https://github.com/python/cpython/issues/155890
Needs: CPython 3.12
Observed: MainThread holds the module's import lock and waits for a future. QueueFeederThread must pickle
a function of that module, and so waits for the import lock. --fixed uses the pool after the import.
"""

import importlib
import pathlib
import sys
from concurrent.futures import ProcessPoolExecutor


def build_table(size):
    return list(range(size))


def load():
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(build_table, 4).result()


if __name__ == "__main__":
    print("ready", flush=True)
    module = importlib.import_module(pathlib.Path(__file__).stem)
    if "--fixed" in sys.argv:
        module.load()
    print("done")
elif "--fixed" not in sys.argv:
    TABLE = load()

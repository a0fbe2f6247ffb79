"""The GIL against the Rust RwLock of a data frame that two threads convert.

Report: https://github.com/pola-rs/polars/issues/27396
Needs: polars 1.40.1, pandas 2.2.3, pyarrow 23.0.1, numpy 2.1.3
Observed: Hangs. to_pandas lets go of the GIL while it holds the RwLock, and the other thread waits for
that lock with the GIL. --fixed gives each thread a clone.
"""

import sys
import threading

import polars as pl

shared = pl.DataFrame({"reading": range(50_000)})
shared.to_pandas()  # gets the imports out of the way


def serve():
    frame = shared.clone() if "--fixed" in sys.argv else shared
    for _ in range(300):
        frame.to_pandas()


print("ready", flush=True)
threads = [threading.Thread(target=serve, name=f"request-{n}") for n in range(2)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print("done")

"""Every worker of a pool waits for a task that is queued on that same pool.

Report: https://github.com/xorq-labs/xorq/issues/2243
Needs: the standard library (the report's pattern, without its package)
Observed: Hangs in supervise. --fixed gives the inner tasks a pool of their own.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

outer = ThreadPoolExecutor(2, thread_name_prefix="exchange")
inner = ThreadPoolExecutor(2, thread_name_prefix="transfer") if "--fixed" in sys.argv else outer
all_busy = threading.Barrier(2)


def supervise(batch):
    all_busy.wait()
    return inner.submit(len, batch).result()


print("ready", flush=True)
list(outer.map(supervise, ["first", "second"]))
print("done")

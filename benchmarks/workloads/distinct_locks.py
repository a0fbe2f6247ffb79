"""distinct_locks.py N: makes N locks and takes each once, as a cache with a lock for each entry does."""

import sys
import threading

locks = [threading.Lock() for _ in range(int(sys.argv[1]))]
for lock in locks:
    with lock:
        pass

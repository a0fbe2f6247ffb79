"""queue_on_lock.py N: N threads queue for one lock, as in a server with one database handle."""

import sys
import threading
import time

database = threading.Lock()


def request():
    for _ in range(2):
        with database:
            time.sleep(0.0001)


threads = [threading.Thread(target=request) for _ in range(int(sys.argv[1]))]
with database:
    for thread in threads:
        thread.start()
for thread in threads:
    thread.join()

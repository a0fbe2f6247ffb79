"""Makes a held lock anew, as test_threading does. Later another thread forks, when the old lock is gone."""

import os
import threading


def reinit():
    lock2 = threading.Lock()
    lock2.acquire()
    lock2._at_fork_reinit()


def fork():
    if os.fork() == 0:
        os._exit(0)
    os.wait()


reinit()
thread = threading.Thread(target=fork)
thread.start()
thread.join()

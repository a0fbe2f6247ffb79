"""One rank of a job. Every rank takes two locks in both orders; rank 1 alone also hogs its GIL.

With `gloo`, the ranks meet in torch.distributed first and last.
"""

import ctypes
import os
import sys
import threading

cache_lock, log_lock = threading.Lock(), threading.Lock()


def in_thread(name, work):
    thread = threading.Thread(target=work, name=name)
    thread.start()
    return thread


def fill_cache():
    with cache_lock, log_lock:
        pass


def write_log():
    with log_lock, cache_lock:
        pass


def beat():
    while not done.wait(0.005):
        pass


def decode_batch():
    ctypes.PyDLL(None).usleep(600_000)  # a PyDLL call keeps the GIL


if gloo := "gloo" in sys.argv:
    import torch.distributed as dist

    dist.init_process_group("gloo")
done = threading.Event()
heart = in_thread("heartbeat", beat)
in_thread("loader", fill_cache).join()
in_thread("logger", write_log).join()
if os.environ["RANK"] == "1":
    decode_batch()
else:
    done.wait(0.6)
done.set()
heart.join()
if gloo:
    dist.barrier()
    dist.destroy_process_group()

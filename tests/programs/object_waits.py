"""Has a thread asleep on each of the standard library's objects."""

import asyncio
import concurrent.futures as futures
import multiprocessing.pool
import queue
import threading
import time

never = threading.Event()


def start(name, target, *arguments, daemon=True):
    threading.Thread(name=name, target=target, args=arguments, daemon=daemon).start()


def in_condition(condition):
    with condition:
        condition.wait_for(lambda: False)


def in_loop(name):
    """Returns an event loop that runs in a new thread."""
    loop = asyncio.new_event_loop()
    start(name, loop.run_forever)
    return loop


def wait_for_coroutine(loop):
    asyncio.run_coroutine_threadsafe(asyncio.sleep(1000), loop).result()


def main():
    full = queue.Queue(1)
    full.put(1)
    start("get", queue.LifoQueue().get)
    start("simple-get", queue.SimpleQueue().get)
    start("put", full.put, 2)
    start("all-done", full.join)
    start("event", never.wait)
    start("condition", in_condition, threading.Condition())
    start("semaphore", threading.BoundedSemaphore(0).acquire)
    start("barrier", threading.Barrier(2).wait)
    lock = threading.Lock()
    lock.acquire()
    start("lock", lock.acquire)

    processes = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    start("in-process", processes.submit(time.sleep, 1000).result)
    pool = multiprocessing.pool.ThreadPool(1)
    other_pool = multiprocessing.pool.ThreadPool(1)
    start("apply", pool.apply, never.wait)
    start("imap", next, other_pool.imap(never.wait, [None]))

    threads = futures.ThreadPoolExecutor(2, "pool")
    for _ in range(100):  # so that the queue has had other items
        threads.submit(int).result()
    time.sleep(0.05)
    first, second, *queued = (threads.submit(never.wait) for _ in range(80))
    unrelated = futures.ThreadPoolExecutor(1, "unrelated")
    unrelated.submit(int).result()
    start("running", first.result)
    start("also-running", second.exception)
    start("queued", queued[-1].result)
    start("ownerless", futures.Future().result)
    start("several", futures.wait, queued)
    start("as-completed", next, futures.as_completed(queued))

    stuck, free = in_loop("stuck-loop"), in_loop("free-loop")
    for _ in range(150):  # so that the ready queue spans blocks
        stuck.call_soon_threadsafe(int)
    stuck.call_soon_threadsafe(wait_for_coroutine, stuck)
    for _ in range(150):
        stuck.call_soon_threadsafe(int)
    start("on-stuck-loop", wait_for_coroutine, stuck)
    start("on-free-loop", wait_for_coroutine, free)

    print("ready", flush=True)
    never.wait()


if __name__ == "__main__":
    main()

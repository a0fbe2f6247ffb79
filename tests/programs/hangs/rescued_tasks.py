"""Cycles of tasks that other code will break, or could: rescued_tasks.py NAME...

Only the names that begin with "bug_" never go on.
"""

import asyncio
import functools
import sys
import threading
import time

LONG_S = 1000
kept = []


def start(coroutine):
    kept.append(asyncio.create_task(coroutine))
    return kept[-1]


def release_unseen(lock):
    """Has a lock released by the callback of a future, which no task and no timer leads to."""
    kept.append(asyncio.get_running_loop().create_future())
    kept[-1].add_done_callback(lambda _: lock.release())


async def signal_by_hand():
    lock = asyncio.Lock()
    await lock.acquire()
    release_unseen(lock)
    await lock.acquire()
    lock.release()


async def signal_in_block():
    lock = asyncio.Lock()
    async with lock:
        release_unseen(lock)
        await lock.acquire()


class Client:
    def __init__(self):
        self.reply = asyncio.Lock()

    async def __aenter__(self):
        await self.reply.acquire()
        release_unseen(self.reply)
        return self

    async def __aexit__(self, *_):
        pass

    async def ask(self):
        await self.reply.acquire()


async def signal_in_manager():
    async with Client() as client:
        await client.ask()


async def write(lock):
    async with lock:
        pass


async def finish(lock):
    await asyncio.sleep(LONG_S)
    lock.release()


async def handed_over():
    lock = asyncio.Lock()
    await lock.acquire()
    start(finish(lock))
    await write(lock)
    await asyncio.sleep(0)
    if lock.locked():
        return
    lock.release()


class Limiter:
    def __init__(self):
        self.slots = asyncio.Semaphore(1)

    def grow(self):
        self.slots.release()

    async def adapt(self):
        await asyncio.sleep(LONG_S)
        self.grow()


async def growing_semaphore():
    limiter = Limiter()
    start(limiter.adapt())
    async with limiter.slots:
        await write(limiter.slots)


async def slot_from_callback():
    slots = asyncio.Semaphore(2)
    await slots.acquire()
    start(asyncio.sleep(LONG_S)).add_done_callback(lambda _: slots.release())
    await start(take_twice(slots))


async def take_twice(slots):
    async with slots:
        await write(slots)


async def relock():
    lock = asyncio.Lock()
    async with lock:
        await write(lock)


async def partial_timer():
    asyncio.get_running_loop().call_later(LONG_S, functools.partial(start(relock()).cancel))


async def supervisor():
    worker = start(relock())
    await asyncio.sleep(LONG_S)
    worker.cancel()


class Service:
    def stop(self):
        self.worker.cancel()


async def supervisor_through_method():
    service = Service()
    service.worker = start(relock())
    await asyncio.Event().wait()
    service.stop()


def cancel_all():
    for task in asyncio.all_tasks():
        task.cancel()


async def supervisor_as_timer():
    start(relock())
    asyncio.get_running_loop().call_later(LONG_S, cancel_all)


def watch(loop, worker):
    time.sleep(LONG_S)
    loop.call_soon_threadsafe(worker.cancel)


async def supervisor_as_thread():
    threading.Thread(target=watch, args=(asyncio.get_running_loop(), start(relock())), daemon=True).start()


async def borrow(lock, pause_s):
    await asyncio.sleep(pause_s)
    await lock.acquire()
    try:
        await write(lock)
    finally:
        lock.release()


async def bug_beside_a_borrower():
    lock = asyncio.Lock()
    start(borrow(lock, LONG_S))
    await borrow(lock, 0)


async def main(names):
    for name in names:
        start(globals()[name]())
    await asyncio.sleep(0.1)
    print("ready", flush=True)
    await asyncio.sleep(LONG_S)


asyncio.run(main(sys.argv[1:]))

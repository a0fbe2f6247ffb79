"""Runs coroutines of this file side by side, for good: tasks.py [--uvloop] [--python-tasks] NAME...

Each runs as a task with its name. A name that ends in "_twin" is much like a bug, and is none.
"""

import asyncio
import contextlib
import multiprocessing
import sys
import threading
import time

LONG_S = 1000


async def forever():
    await asyncio.sleep(LONG_S)


async def transfer(first, second):
    async with first:
        await asyncio.sleep(0.01)
        async with second:
            pass


def opposed():
    one, other = asyncio.Lock(), asyncio.Lock()
    return transfer(one, other), transfer(other, one)


async def two_locks():
    await asyncio.gather(*opposed())


async def two_locks_twin():
    one, other = asyncio.Lock(), asyncio.Lock()
    while True:
        await asyncio.gather(*(transfer(one, other) for _ in range(5)))


class Cache:
    def __init__(self):
        self.lock = asyncio.Lock()

    async def get(self):
        async with self.lock:
            await self.load()

    async def load(self):
        async with self.lock:
            pass


async def own_lock():
    await Cache().get()


async def ping(tasks):
    await tasks[1]


async def pong(tasks):
    await tasks[0]


async def each_other():
    tasks = []
    tasks += asyncio.create_task(ping(tasks)), asyncio.create_task(pong(tasks))
    await forever()


async def child(lock):
    async with lock:
        pass


async def through_gather():
    lock = asyncio.Lock()
    async with lock:
        await asyncio.gather(forever(), asyncio.gather(child(lock), child(lock)))


async def through_wait():
    lock = asyncio.Lock()
    async with lock:
        await asyncio.wait([asyncio.create_task(each) for each in (forever(), child(lock))])


async def through_wait_twin():
    lock = asyncio.Lock()
    async with lock:
        tasks = [asyncio.create_task(each) for each in (forever(), child(lock))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


async def through_group():
    lock = asyncio.Lock()
    async with lock, asyncio.TaskGroup() as group:
        group.create_task(child(lock))


async def await_self(lock):
    async with lock, lock:
        pass


async def in_sleeping_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(await_self(asyncio.Lock()))
        await forever()


async def crawl(slots):
    async with slots:
        await asyncio.sleep(0.01)
        async with slots:
            pass


async def all_slots():
    slots = asyncio.BoundedSemaphore(3)
    await asyncio.gather(*(crawl(slots) for _ in range(20)))


async def keep(slots):
    async with slots:
        await forever()


async def all_slots_twin():
    slots = asyncio.Semaphore(3)
    await asyncio.gather(keep(slots), *(crawl(slots) for _ in range(20)))


async def hidden_slot_twin():
    slots = asyncio.BoundedSemaphore(2)
    await slots.acquire()
    await crawl(slots)


async def bare_acquire():
    lock = asyncio.Lock()
    await lock.acquire()
    try:
        await child(lock)
    finally:
        lock.release()


class Guard:
    def __init__(self):
        self.lock = asyncio.Lock()

    async def __aenter__(self):
        await self.lock.acquire()

    async def __aexit__(self, *_):
        self.lock.release()


async def wrapped_lock():
    guard = Guard()
    async with guard:
        await asyncio.create_task(child(guard))


async def cancelled_in_the_end():
    with contextlib.suppress(asyncio.CancelledError):
        stuck = asyncio.ensure_future(two_locks())
        await asyncio.sleep(0.7)
        stuck.cancel()
        await stuck
    print("cancelled", flush=True)
    await forever()


async def lock_as_signal_twin():
    lock = asyncio.Lock()
    while True:
        await lock.acquire()


@contextlib.asynccontextmanager
async def locked(lock):
    async with lock:
        yield


async def rows(lock):
    yield await child(lock)


async def through_generators():
    lock = asyncio.Lock()
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(locked(lock))
        async for _ in rows(lock):
            pass


async def wait_for_twin():
    await asyncio.wait_for(asyncio.gather(*opposed()), LONG_S)


async def acquire_in_time_twin():
    lock = asyncio.Lock()
    async with lock:
        await asyncio.wait_for(lock.acquire(), LONG_S)


async def timeout_twin():
    async with asyncio.timeout(LONG_S), asyncio.TaskGroup() as group:
        for each in opposed():
            group.create_task(each)
        await forever()


class Nursery:
    """A group of tasks with an optional deadline, as another library might make it."""

    def __init__(self, *coroutines, seconds=None):
        loop = asyncio.get_running_loop()
        self.children = {asyncio.create_task(each, name="nursling") for each in coroutines}
        self.timer = seconds and loop.call_later(seconds, self.cancel)

    def cancel(self):
        for each in self.children:
            each.cancel()

    async def __aenter__(self):
        pass

    async def __aexit__(self, *_):
        all_done = asyncio.get_running_loop().create_future()
        asyncio.gather(*self.children).add_done_callback(all_done.set_result)
        await all_done


async def through_nursery():
    lock = asyncio.Lock()
    async with lock, Nursery(child(lock), forever()):
        pass


async def nursery_twin():
    async with Nursery(*opposed(), seconds=LONG_S):
        pass


async def no_timeout():
    async with asyncio.timeout(None):
        await Cache().get()


async def cancel_later_twin():
    asyncio.get_running_loop().call_later(LONG_S, asyncio.current_task().cancel)
    await Cache().get()


async def await_change(condition):
    async with condition:
        await condition.wait()


async def condition_twin():
    condition = asyncio.Condition()
    waiting = asyncio.create_task(await_change(condition))
    await asyncio.sleep(0)
    await condition.acquire()  # so the task in `async with condition` is not its holder
    await asyncio.gather(waiting, child(condition))


async def consume(jobs, turn):
    while True:
        async with turn:
            await jobs.get()


async def idle_twin():
    jobs, turn, stop = asyncio.Queue(), asyncio.Lock(), asyncio.Event()
    server = await asyncio.start_server(print, "127.0.0.1", 0)
    await asyncio.gather(server.serve_forever(), stop.wait(), *(consume(jobs, turn) for _ in range(4)))


async def take_turn(lock):
    while True:
        async with lock:
            await asyncio.sleep(0.01)


async def busy_lock_twin():
    lock = asyncio.Lock()
    await asyncio.gather(*(take_turn(lock) for _ in range(6)))


async def long_hold():
    index_lock = asyncio.Lock()
    await asyncio.gather(keep(index_lock), child(index_lock), child(index_lock))


async def query(pool):
    while True:
        connection = await pool.get()
        try:
            await asyncio.sleep(0.02)
        finally:
            pool.put_nowait(connection)
        await asyncio.sleep(0)


async def retry(jobs):
    while True:
        job = await jobs.get()
        try:
            await job
        except OSError:
            jobs.put_nowait(job)


async def pools():
    pool, slots = asyncio.Queue(), asyncio.Semaphore(2)
    pool.put_nowait("connection")
    await asyncio.gather(
        retry(asyncio.Queue()), *(f for _ in range(5) for f in (query(pool), take_turn(slots)))
    )


async def other_thread():
    threading.Thread(target=lambda: asyncio.run(own_lock()), name="second-loop", daemon=True).start()
    await forever()


async def computing():
    lock = asyncio.Lock()
    async with lock:
        waiting = asyncio.create_task(child(lock))
        await asyncio.sleep(0)
        print("ready", flush=True)
        time.sleep(LONG_S)
    await waiting


async def forked():
    lock = asyncio.Lock()
    async with lock:
        waiting = asyncio.create_task(child(lock))
        await asyncio.sleep(0)
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(LONG_S,), daemon=True).start()
    await waiting
    await forever()


async def main(names):
    tasks = [asyncio.create_task(globals()[name](), name=name) for name in names]
    await asyncio.sleep(0.1)  # which never ends beside `computing`
    print("ready", flush=True)
    await asyncio.gather(*tasks)


if __name__ == "__main__":
    if "--uvloop" in sys.argv:
        import uvloop

        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    if "--python-tasks" in sys.argv:
        asyncio.Task = asyncio.tasks.Task = asyncio.tasks._PyTask
        asyncio.Future = asyncio.futures.Future = asyncio.futures._PyFuture
    asyncio.run(main([name for name in sys.argv[1:] if not name.startswith("--")]))

"""Very many asyncio tasks, mostly with a deadlock among them: crowds.py [--uvloop] [--healthy] CROWD COUNT"""

import asyncio
import contextlib
import sys

LONG_S = 1000
IS_HEALTHY = "--healthy" in sys.argv


async def transfer(first, second):
    async with first:
        await asyncio.sleep(0.01)
        async with second:
            pass


async def deadlock():
    """Starts two tasks that take two locks, and returns them with the first lock."""
    one, other = asyncio.Lock(), asyncio.Lock()
    orders = (one, other), ((one, other) if IS_HEALTHY else (other, one))
    tasks = [asyncio.create_task(transfer(*order)) for order in orders]
    await asyncio.sleep(0)
    return tasks, one


async def client(event):
    await event.wait()


async def queued(lock):
    async with lock:
        pass


async def idle(count):
    event = asyncio.Event()
    return [asyncio.create_task(client(event)) for _ in range(count)], await deadlock()


async def behind(count):
    tasks, lock = await deadlock()
    await asyncio.sleep(0.05)
    return [asyncio.create_task(queued(lock)) for _ in range(count)], tasks


async def parent(count):
    lock = asyncio.Lock()
    async with lock:
        await asyncio.gather(*(queued(lock) for _ in range(count)))


async def children(count):
    """The crowd is part of the cycle."""
    return asyncio.create_task(parent(count))


async def siblings(count):
    event = asyncio.Event()
    return asyncio.gather(*(client(event) for _ in range(count)), *(await deadlock())[0])


async def connection():
    """Has a lock, a timer, a queue and children of its own."""
    async with asyncio.Lock():
        await asyncio.wait_for(asyncio.gather(asyncio.Queue().get(), asyncio.sleep(LONG_S)), LONG_S)


async def race():
    rivals = asyncio.create_task(asyncio.Event().wait()), asyncio.create_task(asyncio.sleep(LONG_S))
    await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)


async def families(count):
    parents = [asyncio.create_task(each()) for each in (connection, race) for _ in range(count // 6)]
    return parents, await deadlock()


async def hold(lock):
    async with lock:
        await asyncio.sleep(LONG_S)


@contextlib.asynccontextmanager
async def locked(lock):
    async with lock:
        yield


async def hold_indirectly(lock):
    async with locked(lock):
        await asyncio.sleep(LONG_S)


async def last_slot_twin(count):
    """The tasks that want a second slot are in no deadlock, since one of each crowd will give one back."""
    tasks = []
    for holder in hold, hold_indirectly:
        slots = asyncio.Semaphore(2)
        tasks += [asyncio.create_task(holder(asyncio.Semaphore())) for _ in range(count // 2)]
        tasks += [asyncio.create_task(holder(slots)), asyncio.create_task(transfer(slots, slots))]
    return tasks


async def last_timer_twin(count):
    """The timer that breaks the cycle is the last of many."""
    sleepers = [asyncio.create_task(asyncio.sleep(LONG_S)) for _ in range(count)]
    tasks, _ = await deadlock()
    asyncio.get_running_loop().call_later(2 * LONG_S, tasks[0].cancel)
    return sleepers, tasks


async def in_timed_group(has_cycle):
    async with asyncio.timeout(LONG_S), asyncio.TaskGroup() as group:
        if has_cycle:
            group.create_task(nested(0))
        await asyncio.sleep(LONG_S)


async def last_group_twin(count):
    """The block whose timeout breaks the cycle is that of one of many tasks."""
    return [asyncio.create_task(in_timed_group(number == count // 2)) for number in range(count)]


async def nested(depth):
    if depth:
        return await nested(depth - 1)
    lock = asyncio.Lock()
    return await transfer(lock, lock)


async def deep(count):
    sys.setrecursionlimit(count + 1000)
    return asyncio.create_task(nested(count))


async def pairs(count):
    return [await deadlock() for _ in range(count // 2)]


async def main(crowd, count):
    _tasks = await globals()[crowd](int(count))
    await asyncio.sleep(0.1)
    await asyncio.sleep(0.1)
    print("ready", flush=True)
    await asyncio.sleep(LONG_S)


if __name__ == "__main__":
    if "--uvloop" in sys.argv:
        import uvloop

        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    asyncio.run(main(*sys.argv[-2:]))

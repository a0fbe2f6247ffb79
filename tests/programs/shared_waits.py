"""Has threads that wait on multiprocessing's semaphores. The argument is the way to start processes."""

import multiprocessing
import sys
import threading
import time


def start(name, target, *arguments):
    threading.Thread(name=name, target=target, args=arguments, daemon=True).start()


def hold(lock, held):
    with lock:
        held.release()
        time.sleep(1000)


def enter(lock):
    with lock:
        pass


def enter_twice(lock):
    with lock:
        enter(lock)


def keeper(lock, held, *_others):
    start("holder", hold, lock, held)
    time.sleep(1000)


def main():
    context = multiprocessing.get_context(sys.argv[1])
    kept, orphaned, own, gate = context.RLock(), context.Lock(), context.Lock(), context.Lock()
    held, event, full, empty = context.Semaphore(0), context.Event(), context.Queue(1), context.SimpleQueue()
    context.Process(name="keeper", target=keeper, args=(kept, held, orphaned, event, full, gate)).start()
    victim = context.Process(target=hold, args=(orphaned, held))
    victim.start()
    held.acquire()
    held.acquire()
    victim.kill()
    victim.join()

    start("kept", enter, kept)
    start("orphaned", orphaned.acquire)
    start("own", enter_twice, own)
    start("gate", lambda: gate.acquire() and gate.acquire())
    start("event", event.wait)
    start("semaphore", held.acquire)
    full.put(1)
    start("put", full.put, 2)
    start("reader", empty.get)
    while not empty._rlock._semlock._is_zero():
        time.sleep(0.001)
    start("second-reader", empty.get)
    print("ready", flush=True)
    time.sleep(1000)


if __name__ == "__main__":
    main()

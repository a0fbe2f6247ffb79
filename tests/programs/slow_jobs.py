"""Jobs that wait a lot, and twins that wait in the same way and are healthy. The argument names one."""

import asyncio
import concurrent.futures
import http.server
import multiprocessing
import queue
import socket
import subprocess
import sys
import threading
import time


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))


def in_threads(*functions):
    threads = [threading.Thread(target=each, name=f"{each.__name__}-{n}") for n, each in enumerate(functions)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def every_wait():
    """Waits for 0.2 s on each of several things. A function is named after what it waits for."""
    near, far = socket.socketpair()
    items, done, lock = queue.Queue(), threading.Event(), threading.Lock()

    def for_socket():
        near.recv(1)

    def for_queue():
        items.get()

    def for_event():
        done.wait()

    def for_lock():
        with lock:
            pass

    def for_child():
        subprocess.Popen(["sleep", "0.2"]).wait()

    def for_pipe():
        with subprocess.Popen(["sh", "-c", "sleep 0.2; echo"], stdout=subprocess.PIPE) as child:
            child.stdout.readline()

    def releaser():
        time.sleep(0.4)
        far.send(b"x")
        items.put(1)
        done.set()
        lock.release()

    lock.acquire()
    in_threads(for_socket, for_queue, for_event, for_child, for_pipe, releaser)
    with lock:
        waiter = threading.Thread(target=for_lock)
        waiter.start()
        time.sleep(0.2)
    waiter.join()


def semaphore_pool():
    slots = threading.Semaphore(1)

    def query():
        with slots:
            time.sleep(0.05)

    def client():
        for _ in range(6):
            query()
            time.sleep(0.001)

    in_threads(*[client] * 4)


def decode(results):
    for number in range(20):
        compute(0.05)
        results.put(number)


def slow_producer():
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    context.Process(target=decode, args=(results,), name="decoder").start()
    for _ in range(20):
        results.get(timeout=30)


def idle_workers():
    """Has pools, a server and a consumer that all wait for work."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    items = queue.Queue()

    def consume():
        while True:
            items.get()

    threading.Thread(target=consume, daemon=True).start()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for number in range(20):
            items.put(pool.submit(abs, number).result())
            time.sleep(0.05)


def run_loop(main):
    if "uvloop" in sys.argv:
        import uvloop

        uvloop.run(main)
    else:
        asyncio.run(main)


async def render():
    compute(0.25)


async def lookup():
    threading.Event().wait(0.2)


async def blocking_tasks():
    for step in (render, lookup, render):
        await asyncio.sleep(0.02)
        await step()
    await asyncio.sleep(0.02)


async def busy_tasks():
    """Keeps the loop from ever sleeping, with steps that are all short."""

    async def handle():
        for _ in range(100):
            compute(0.002)
            await asyncio.sleep(0)

    await asyncio.sleep(0.02)
    await asyncio.gather(
        *(handle() for _ in range(4)), asyncio.get_running_loop().run_in_executor(None, time.sleep, 0.3)
    )


job = globals()[sys.argv[1]]
run_loop(job()) if sys.argv[1].endswith("_tasks") else job()

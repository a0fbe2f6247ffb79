"""Programs that wait for a long time, and are not hung."""

import asyncio
import ctypes
import multiprocessing.pool
import os
import queue
import signal
import socket
import socketserver
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from scenario import forking, main, process, thread

LONG_S = 600
LOOPBACK = "127.0.0.1", 0


def until_terminated():
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    stop.wait()


def threaded_server():
    server = socketserver.ThreadingTCPServer(LOOPBACK, socketserver.BaseRequestHandler)
    thread(server.serve_forever).join()


def handle(connections):
    while True:
        connections.get().close()


def server_with_workers():
    connections = queue.Queue()
    for _ in range(3):
        thread(handle, connections)
    with socket.create_server(LOOPBACK) as listener:
        while True:
            connections.put(listener.accept()[0])


def asyncio_server():
    async def serve():
        await asyncio.get_running_loop().run_in_executor(None, int)
        server = await asyncio.start_server(lambda _, writer: writer.close(), *LOOPBACK)
        await server.serve_forever()

    asyncio.run(serve())


def accept_in_turn(listener, turn):
    while True:
        with turn:
            connection, _ = listener.accept()
        connection.close()


def prefork_server():
    listener, turn = socket.create_server(LOOPBACK), forking.Lock()
    for worker in [process(accept_in_turn, listener, turn) for _ in range(3)]:
        worker.join()


def process_pool():
    with forking.Pool(2) as pool:
        pool.map(abs, range(4))
        until_terminated()


def executors():
    with ProcessPoolExecutor(2, forking) as processes, ThreadPoolExecutor(2) as threads:
        list(processes.map(abs, range(4)))
        list(threads.map(abs, range(4)))
        with multiprocessing.pool.ThreadPool(2):
            until_terminated()


def native_pools():
    engine = ctypes.CDLL(os.environ["ENGINE"])
    engine.pool_start(2)
    engine.parallel_sum(2)
    until_terminated()


def signal_handler():
    until_terminated()


def alarm_releases_lock():
    """A handler gives the work, while the main thread holds a lock that another thread wants."""
    rang, lock = threading.Event(), threading.Lock()
    signal.signal(signal.SIGALRM, lambda *_: rang.set())
    signal.alarm(LONG_S)
    with lock:
        thread(lock.acquire)
        rang.wait()


def timer():
    fired, lock = threading.Event(), threading.Lock()
    threading.Timer(LONG_S, fired.set).start()
    with lock:
        thread(lock.acquire)
        fired.wait()


def poller_sets_event():
    """A thread that looks like a heartbeat is the one that will end the wait."""
    appeared, deadline = threading.Event(), time.monotonic() + LONG_S

    def poll():
        while True:
            time.sleep(0.1)
            if time.monotonic() > deadline:
                appeared.set()

    thread(poll, daemon=True)
    thread(appeared.wait).join()


def slow_child():
    subprocess.run(["sh", "-c", f"sleep {LONG_S} | cat"], capture_output=True, check=True)


def crawl():
    for _ in range(LONG_S * 10):
        time.sleep(0.1)


def slow_workers():
    for worker in [process(crawl), thread(crawl), thread(crawl)]:
        worker.join()


def slow_pool():
    with forking.Pool(1) as pool:
        pool.map(time.sleep, [LONG_S] * 3)


def slow_pool_after_a_kill():
    """A child that the program itself has killed has nothing to do with the later wait."""
    helper = process(crawl)
    helper.kill()
    helper.join()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(crawl).result()


def sip(pipe):
    while os.read(pipe, 1):
        time.sleep(0.1)


def slow_reader():
    reading, writing = os.pipe()
    process(sip, reading)
    os.close(reading)
    with os.fdopen(writing, "wb") as pipe:
        pipe.write(bytes(1 << 20))


def slow_native_task():
    engine = ctypes.CDLL(os.environ["ENGINE"])
    engine.pool_start(2)
    engine.pool_run(ctypes.CFUNCTYPE(None)(crawl))


main(globals())

"""Hangs and stalls among the threads of one process. With --heartbeat, another thread keeps running."""

import queue
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from scenario import FIXED, main, thread

state_lock = threading.Lock()
held_across_the_wait = nullcontext() if FIXED else state_lock


def heartbeat():
    while True:
        time.sleep(0.1)


def update_state(then=int):
    with state_lock:
        then()


def lock_across_event():
    updated = threading.Event()
    with held_across_the_wait:
        thread(update_state, updated.set)
        updated.wait()


def lock_across_future():
    with ThreadPoolExecutor(2) as pool, held_across_the_wait:
        pool.submit(update_state).result()


def lock_across_join():
    with held_across_the_wait:
        thread(update_state).join()


def consume(tasks):
    while tasks.get():
        update_state()


def lock_across_full_queue():
    tasks = queue.Queue(1)
    consumer = thread(consume, tasks)
    with held_across_the_wait:
        for task in 1, 2, 3, None:
            tasks.put(task)
    consumer.join()


def forgotten_consumer():
    """The exit waits for a consumer that was never told to stop."""
    tasks = queue.Queue()
    thread(consume, tasks)
    tasks.put(1)
    if not FIXED:
        sys.exit()
    tasks.put(None)


def connect_with_retries(address):
    while True:
        try:
            return socket.create_connection(address).close()
        except ConnectionRefusedError:
            time.sleep(0.2)


def retry_loop():
    """A thread keeps the lock while it tries a port on which nobody listens."""

    def reconnect():
        update_state(lambda: connect_with_retries(server.getsockname()))

    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if FIXED:
            server.listen()
        other = thread(reconnect)
        time.sleep(0.1)
        update_state()
        other.join()


def ask(connection):
    connection.sendall(b"status\n")
    return connection.recv(100)


def silent_peer():
    """Standard input is a socket, whose other end is outside the job."""
    if FIXED:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.sendall(b"up\n")
            ask(ours)
    else:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(ask, socket.socket(fileno=0)).result()


if "--heartbeat" in sys.argv:
    thread(heartbeat, daemon=True)
main(globals())

"""Threads that wait for work, wait in the middle of work, or run, each named after its function."""

import contextlib
import ctypes
import http.server
import queue
import re
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

never = threading.Event()


def idle_consumer():
    work = queue.Queue()
    while True:
        work.get()


def idle_until_told_to_stop():
    never.wait()


def idle_event_loop():
    import asyncio

    asyncio.new_event_loop().run_forever()


def idle_server():
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    with socket.create_connection(server.server_address):
        server.serve_forever()


def idle_on_a_lock_used_as_a_signal():
    signal = threading.Lock()
    while True:
        signal.acquire()


def housekeeping_heartbeat():
    while not never.wait(0.02):
        pass


def working_collector():
    results = queue.Queue()
    for _ in range(3):
        results.get()


def working_client():
    ours, _theirs = socket.socketpair()
    while True:
        ours.sendall(b"?")
        ours.recv(1)


def working_deep(depth=5):
    return working_deep(depth - 1) if depth else idle_consumer()


def working_retry():
    attempts = 0
    while True:
        try:
            return 1 / 0
        except ZeroDivisionError:
            attempts += 1
            time.sleep(0.02)


def working_through_a_list():
    for _ in range(10**6):
        time.sleep(0.02)


def step():
    time.sleep(0.02)


def working_without_a_trace():
    while not never.is_set():
        step()


def working_on_equal_jobs():
    jobs = queue.SimpleQueue()
    while True:
        jobs.put(step)
        job = jobs.get()
        job()


def working_for_results():
    jobs = [step] * 10**6
    while True:
        job = jobs.pop()
        if job is None:
            return
        _result = job()


def receive(connection):
    with contextlib.suppress(TimeoutError, socket.timeout):
        connection.recv(1)


def working_on_equal_requests():
    ours, _theirs = socket.socketpair()
    ours.settimeout(0.02)
    while True:
        ours.sendall(b"")
        request = receive
        request(ours)


def one_call():
    re.match(r"(a+)+$", "a" * 64 + "b")


def many_calls():
    for _ in range(10**6):
        re.match(r"(a+)+$", "a" * 18 + "b")


if len(sys.argv) == 1:
    for name, function in list(globals().items()):
        if name.startswith(("idle_", "housekeeping_", "working_")):
            threading.Thread(target=function, name=name, daemon=True).start()
    ThreadPoolExecutor(1, "idle_pool").submit(int).result()
    ThreadPoolExecutor(1, "working_task").submit(never.wait)
    print("ready", flush=True)
    never.wait()
else:
    function = (
        getattr(ctypes.CDLL(sys.argv[2]), sys.argv[3]) if sys.argv[1] == "native" else globals()[sys.argv[1]]
    )
    print("ready", flush=True)
    function()

"""Hangs between processes."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

from scenario import FIXED, forking, main, process, thread

LARGE = 32 << 20  # more than the buffers of any pipe or socket


def full_stderr():
    """Reads all of a child's output, while the child is blocked on its error messages."""
    source = "import sys; sys.stderr.write('warning' * 50_000); print('result')"
    with subprocess.Popen([sys.executable, "-S", "-c", source], stdout=PIPE, stderr=PIPE) as child:
        child.communicate() if FIXED else child.stdout.read()


def write_to_cat():
    """Writes all the input before it reads any output."""
    with subprocess.Popen(["cat"], stdin=PIPE, stdout=PIPE) as child:
        (child.communicate if FIXED else child.stdin.write)(bytes(1 << 20))


def wait_for_shell():
    """Waits for a pipeline whose output nobody reads."""
    with subprocess.Popen(["sh", "-c", "seq 200000 | cat; true"], stdout=PIPE) as child:
        child.communicate() if FIXED else child.wait()


def unclosed_stdin():
    """Waits for a filter that waits for the end of its input."""
    with subprocess.Popen(["cat"], stdin=PIPE, stdout=subprocess.DEVNULL) as child:
        if FIXED:
            child.stdin.close()
        child.wait()


def silent_child():
    """Collects the output of a command that never ends."""
    subprocess.run(["sleep", "0" if FIXED else "600"], capture_output=True, check=True)


def receive(connection):
    left = LARGE
    while left:
        left -= len(connection.recv(min(left, 1 << 20)))


def exchange(connection, other_end):
    other_end.close()
    reader = thread(receive, connection) if FIXED else None
    connection.sendall(bytes(LARGE))
    reader.join() if reader else receive(connection)
    connection.close()


def both_send_first(ours, theirs):
    peer = process(exchange, theirs, ours)
    exchange(ours, theirs)
    peer.join()


def loopback_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


def unix_sockets():
    both_send_first(*socket.socketpair())


def loopback_sockets():
    both_send_first(*loopback_pair())


def answer(connection, other_end):
    other_end.close()
    connection.sendall(connection.makefile("rb").readline())


def missing_newline():
    """The client waits for an answer, and the server for the rest of the line."""
    ours, theirs = loopback_pair()
    server = process(answer, theirs, ours)
    theirs.close()
    with ours:
        ours.sendall(b"status\n" if FIXED else b"status")
        ours.recv(100)
    server.join()


def migrate(file):
    fcntl.lockf(file, fcntl.LOCK_EX)


def record_lock():
    """Waits for a child while it holds the fcntl lock that the child needs."""
    with tempfile.NamedTemporaryFile(suffix="-schema.lock") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        child = process(migrate, file)
        if FIXED:
            fcntl.lockf(file, fcntl.LOCK_UN)
        child.join()


def transfer(source, target):
    with source:
        time.sleep(0.3)
        with target:
            pass


def two_shared_locks():
    checking, savings = forking.Lock(), forking.Lock()
    orders = (checking, savings), (checking, savings) if FIXED else (savings, checking)
    for child in [process(transfer, *order) for order in orders]:
        child.join()


def resize(image):
    if image == 2 and not FIXED:
        os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does when memory runs out


def killed_in_task():
    with forking.Pool(2) as pool:
        pool.map(resize, range(4), chunksize=1)
        pool.close()
        pool.join()


def produce(results):
    resize(2)
    results.put("image")


def killed_producer():
    results = forking.Queue()
    child = process(produce, results)
    results.get()
    child.join()


def fetch(pool):
    (ThreadPoolExecutor(1) if FIXED else pool).submit(int).result()


def executor_after_fork():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        time.sleep(0.1)
        process(fetch, pool).join()


main(globals())

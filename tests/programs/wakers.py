"""On one CPU, timers wake threads while two bystanders are in system calls. Then a peer wakes others."""

import os
import select
import socket
import threading
import time
from contextlib import suppress

ROUNDS = 40
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
done = threading.Event()


def write_checkpoints():
    fd, block = os.memfd_create("checkpoint"), bytes(8 << 20)
    while not done.is_set():
        os.pwrite(fd, block, 0)
        os.lseek(fd, 0, os.SEEK_SET)
        os.write(fd, block)


def send_to_itself():
    """Spends much of its time in the softirq that delivers its own packets."""
    with socket.socket(type=socket.SOCK_DGRAM) as own:
        own.bind(("127.0.0.1", 0))
        own.connect(own.getsockname())
        while not done.is_set():
            own.send(b"x")
            own.recv(1)


def precise_timer():
    for _ in range(10 * ROUNDS):
        select.select([], [], [], 0.001)


def coarse_timer():
    """The kernel's timer wheel ends this wait, from a softirq."""
    mine, _silent = socket.socketpair()
    mine.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, bytes(8) + (5000).to_bytes(8, "little"))
    for _ in range(2 * ROUNDS):
        with suppress(BlockingIOError):
            mine.recv(1)


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        return server.accept()[0].detach(), client.detach()


def udp_pair():
    reader, writer = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
    reader.bind(("127.0.0.1", 0))
    writer.connect(reader.getsockname())
    return reader.detach(), writer.detach()


def peer():
    for round_ in range(ROUNDS):
        time.sleep(0.01)
        for _, writer in channels.values():
            os.write(writer, b"x")
        os.close(closed[round_][1])


def start(function, *arguments, name=None):
    thread = threading.Thread(target=function, args=arguments, name=name or function.__name__)
    thread.start()
    return thread


def read_each(descriptors):
    for fd in descriptors:
        os.read(fd, 1)


unix = [each.detach() for each in socket.socketpair()]
channels = {"pipe": os.pipe(), "unix": unix, "tcp": tcp_pair(), "udp": udp_pair()}
closed = [tcp_pair() for _ in range(ROUNDS)]
bystanders = start(write_checkpoints), start(send_to_itself)
for thread in start(precise_timer), start(coarse_timer):
    thread.join()
done.set()
# While softirqs are busy, Linux 6.1 leaves all packets to ksoftirqd. So the peer waits for the bystanders.
for thread in bystanders:
    thread.join()
for name, (reader, _) in channels.items():
    start(read_each, [reader] * ROUNDS, name=name)
start(read_each, [reader for reader, _ in closed], name="close")
start(peer)

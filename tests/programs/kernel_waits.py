"""Has a thread asleep in each kind of system call, and a forked child that has the other ends.

Its arguments are a folder, and the two ends of a pipe that its starter keeps open too.
"""

import ctypes
import fcntl
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time

os.chdir(sys.argv[1])
shared_pipe = int(sys.argv[2])
BIG = bytes(32 << 20)
WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
libc = ctypes.CDLL(None)


def opened(name):
    return os.open(name, os.O_RDWR | os.O_CREAT)


def flocked(name):
    fcntl.flock(descriptor := opened(name), fcntl.LOCK_EX)
    return descriptor


def listener(family, address, backlog=8):
    server = socket.socket(family)
    server.bind(address)
    server.listen(backlog)
    return server


def client(server):
    end = socket.socket(server.family)
    end.connect(server.getsockname())
    return end


def poll(descriptors, events=select.POLLIN, timeout=None):
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, events)
    poller.poll(timeout)


def epoll(descriptor, events=select.EPOLLIN, timeout=None):
    poller = select.epoll()
    poller.register(descriptor, events)
    poller.poll(timeout)


os.mkfifo("fifo")
os.mkfifo("lonely")
empty, full, both_ends = os.pipe(), os.pipe(), os.pipe()
pair, full_pair = socket.socketpair(), socket.socketpair()
servers = {
    "tcp": listener(socket.AF_INET, ("127.0.0.1", 0)),
    "unix": listener(socket.AF_UNIX, "server"),
    "busy": listener(socket.AF_UNIX, "busy", backlog=0),
}
inherited = flocked("inherited")
child_is_ready = os.pipe()
if (child := os.fork()) == 0:
    os.close(empty[0])
    os.close(full[1])
    flocked("flock")
    fcntl.lockf(opened("posix"), fcntl.LOCK_EX)
    fcntl.fcntl(opened("ofd"), fcntl.F_OFD_SETLK, WHOLE_FILE)
    opened("fifo")
    os.write(child_is_ready[1], b".")
    accepted = [servers[name].accept()[0] for name in ("tcp", "unix")]
    signal.pause()
os.read(child_is_ready[0], 1)
os.close(empty[1])
os.close(full[0])
pair[1].close()
full_pair[1].close()
clients = {name: client(server) for name, server in servers.items()}
unaccepted = {name: client(servers[name]) for name in ("tcp", "unix")}
for server in servers.values():
    server.close()
own_servers = listener(socket.AF_INET, ("127.0.0.1", 0)), listener(socket.AF_UNIX, "own")
own_clients = [client(server) for server in own_servers]
own_accepted = [server.accept()[0] for server in own_servers]
own_pipe, terminal, event = os.pipe(), os.openpty(), os.eventfd(0)
flocked("own lock")
sleeper = subprocess.Popen(["sleep", "600"])
signal.signal(signal.SIGUSR1, lambda *_: None)

WAITS = {
    "sleep": lambda: time.sleep(600),
    "select nothing": lambda: select.select([], [], [], 600),
    "pause": libc.pause,
    "sigwait": lambda: signal.sigwait([signal.SIGUSR2]),
    "sigtimedwait": lambda: signal.sigtimedwait([signal.SIGUSR2], 600),
    "futex": lambda: threading.Event().wait(),
    "timed futex": lambda: threading.Event().wait(600),
    "terminal": lambda: os.read(terminal[1], 1),
    "eventfd": lambda: os.read(event, 8),
    "read": lambda: os.read(empty[0], 1),
    "write": lambda: os.write(full[1], BIG),
    "both ends": lambda: os.read(both_ends[0], 1),
    "own pipe": lambda: os.read(own_pipe[0], 1),
    "shared pipe": lambda: os.read(shared_pipe, 1),
    "stdin": lambda: os.read(0, 1),
    "fifo": lambda: os.read(os.open("fifo", os.O_RDONLY), 1),
    "lonely fifo": lambda: os.open("lonely", os.O_RDONLY),
    "poll": lambda: poll([empty[0], 0]),
    "timed poll": lambda: poll([empty[0], 0], timeout=600_000),
    "select": lambda: select.select([empty[0], 0], [], []),
    "timed select": lambda: select.select([empty[0], 0], [], [], 600),
    "epoll": lambda: epoll(empty[0]),
    "timed epoll": lambda: epoll(empty[0], timeout=600),
    "poll many": lambda: poll([os.dup(own_pipe[0]) for _ in range(100)]),
    "poll listener": lambda: poll([own_servers[1]]),
    "poll socket": lambda: poll([pair[0]]),
    "recv": lambda: pair[0].recv(1),
    "send": lambda: full_pair[0].sendall(BIG),
    "accept": own_servers[0].accept,
    "connect": lambda: socket.socket(socket.AF_UNIX).connect("busy"),
    "tcp": lambda: clients["tcp"].recv(1),
    "unix": lambda: clients["unix"].recv(1),
    "tcp unaccepted": lambda: unaccepted["tcp"].recv(1),
    "unix unaccepted": lambda: unaccepted["unix"].recv(1),
    "tcp accepted": lambda: own_accepted[0].recv(1),
    "unix accepted": lambda: own_accepted[1].recv(1),
    "wait4": lambda: os.waitpid(sleeper.pid, 0),
    "waitid": lambda: os.waitid(os.P_PID, sleeper.pid, os.WEXITED),
    "waitid pidfd": lambda: os.waitid(os.P_PIDFD, os.pidfd_open(sleeper.pid), os.WEXITED),
    "poll pidfd": lambda: poll([os.pidfd_open(sleeper.pid)]),
    "any child": os.wait,
    "process group": lambda: os.waitpid(0, 0),
    "flock": lambda: flocked("flock"),
    "inherited flock": lambda: flocked("inherited"),
    "own flock": lambda: flocked("own lock"),
    "outside flock": lambda: flocked("outside"),
    "posix": lambda: fcntl.lockf(opened("posix"), fcntl.LOCK_EX),
    "ofd": lambda: fcntl.fcntl(opened("ofd"), fcntl.F_OFD_SETLKW, WHOLE_FILE),
}
for name, wait in WAITS.items():
    threading.Thread(target=wait, name=name).start()
print("ready", flush=True)
time.sleep(600)

"""A child is never held for its probes, so one that is to be counted exactly waits for them itself."""

import os
import socket
import time


def until_probed():
    """Asks tests/live/builds.py, which answers once the trace says so."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["PROBED"])
        connection.sendall(b"%d %d\n" % (os.getpid(), time.monotonic_ns()))
        connection.recv(1)

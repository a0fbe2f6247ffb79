"""A service that answers every 10 ms while another thread checks names. --fixed repairs its pattern."""

import re
import sys
import threading
import time

NAME = re.compile(r"\w+(\s\w+)*\s?" if "--fixed" in sys.argv else r"(\w+\s?)+")


def is_valid(name):
    return NAME.fullmatch(name) is not None


def import_customers():
    for name in ["Ada Lovelace", "Wolfeschlegelsteinhaus!", "Alan Turing"]:
        time.sleep(0.2)
        is_valid(name)


def serve():
    delays = [0.0]
    while importer.is_alive():
        due = time.monotonic() + 0.01
        time.sleep(0.01)
        delays.append(time.monotonic() - due)
    print(f"slowest answer: {max(delays) * 1000:.0f} ms")


importer = threading.Thread(target=import_customers, name="importer")
importer.start()
threading.Thread(target=serve, name="server").start()

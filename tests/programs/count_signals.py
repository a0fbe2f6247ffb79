"""Prints its PID, then the name of each signal that it is sent. Exits with 7 at the end of its input."""

import os
import select
import signal
import sys

# A handler runs once for signals that come close together, but this pipe gets a byte for each.
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2"):
    signal.signal(signal.Signals[f"SIG{name}"], lambda *_: None)
print(os.getpid(), flush=True)
while reader in select.select([reader, sys.stdin], [], [])[0]:
    print(signal.Signals(os.read(reader, 1)[0]).name, flush=True)
sys.exit(7)

"""Starts a helper: a small process of the recorder's, for work that must not stop when the recorder does."""

from __future__ import annotations

import signal
import socket
import subprocess
import sys
from pathlib import Path

from ...base import errors

# It runs these very files, however they were installed, and needs nothing else from site-packages.
_SERVE = """
import sys
package = sys.modules["gilscope"] = type(sys)("gilscope")
package.__path__ = sys.argv[2:]
from {} import serve
serve(int(sys.argv[1]))
"""


def start_helper(
    module: str, output: int = subprocess.DEVNULL
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Returns a new process that calls a module's `serve` with a socket's descriptor, and the other end."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    folders = Path(__file__).parents[2], Path(errors.__file__).parents[1]  # one folder, unless editable
    command = [sys.executable, "-ISB", "-c", _SERVE.format(module), str(theirs.fileno()), *map(str, folders)]
    # It inherits the mask, so that a signal for a whole job can't end it before its work is done.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with theirs:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL, cwd="/",
                pass_fds=[theirs.fileno()], start_new_session=True,
            )  # fmt: skip
    except OSError:
        ours.close()
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process, ours

"""Runs as the process that records its parent for `gilscope.tracing`, until SIGTERM or the parent's end.

It prints a line of JSON when it is recording, and one when it has finished. Each is null, or else an error.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import signals
from ..base.errors import GilscopeError, HostError
from ..session import Session
from ..tracefile.levels import Level
from ..tracer.options import Options
from ..tracer.recording.recorder import Recorder
from .record_messages import RecordMessages


class _BlockMessages(RecordMessages):
    """Prints deadlocks as they form, since a block that hangs never gets to its trace."""

    def __init__(self, options: Options, path: Path, received: list[signals.Received]) -> None:
        super().__init__(options, path, None)
        self._received, self._is_announced = received, False

    def on_step(self, recorder: Recorder) -> None:
        if recorder.ready and not self._is_announced:
            self._is_announced = True
            _answer(None)
        if os.getppid() not in self._options.pids and not self._received:
            self._received.append(signals.Received(signal.SIGTERM, time.monotonic_ns()))


def _answer(error: dict[str, object] | None) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), json.dumps(error).encode() + b"\n")


def main(request: dict[str, Any]) -> None:
    path = Path(request["path"])
    options = Options(
        pids=[os.getppid()],
        level=Level(request["level"]),
        max_overhead=request["max_overhead"],
        stall=request["stall"],
    )
    with signals.catching(signals.ENDING) as received:
        listener = _BlockMessages(options, path, received)
        session = Session(options, path, overwrite=request["overwrite"], listener=listener, received=received)
        try:
            session.run()
        except GilscopeError as error:
            lacks_ebpf = isinstance(error, HostError) and not session.recorder.ready
            _answer({"cause": error.cause, "remedy": error.remedy, "lacks_ebpf": lacks_ebpf})
        else:
            _answer(None)

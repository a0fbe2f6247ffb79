"""`gilscope.tracing`, which records one block of the calling process.

A process can't record itself, since the recorder must go on while it hangs. So another process records it:
one that is started for the block, or else the `gilscope record --engine preload` that this one runs under.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from . import labels
from .api import Trace, level_named, load
from .base import output as files
from .base.errors import GilscopeError, HostError
from .base.own_program import own_program
from .base.transaction import Transaction
from .tracefile.excerpt import Excerpt
from .tracefile.reader import open_trace
from .tracefile.recording import Recording
from .tracefile.resources import DEFAULT_STALL_S
from .tracer.options import TRACE_VARIABLE, Options

_POLL_S = 0.2
_STACKS_TIMEOUT_S = 3.0  # without a new stack, after which those that are still missing are taken to be lost
_RECORDER_TIMEOUT_S = 30.0
_HOW_TO_START = (
    "Start Python as root: sudo {python} ... Or, without root, start it or Jupyter with: "
    "gilscope record --engine preload --keep-last 600 -- {python} ..."
)


class TracedBlock:
    """What `with gilscope.tracing() as run` gives. `run.trace` is there once the block has ended."""

    def __init__(self) -> None:
        self._trace: Trace | None = None

    @property
    def trace(self) -> Trace:
        if self._trace is None:
            raise GilscopeError(
                "The block has no trace yet.", "Read `trace` after the `with` block has ended."
            )
        return self._trace

    def __repr__(self) -> str:
        return repr(self._trace) if self._trace else "<A block that is being traced>"

    def _repr_html_(self) -> str | None:
        return self._trace._repr_html_() if self._trace else None


@contextmanager
def tracing(
    output: str | os.PathLike[str] | None = None,
    *,
    level: Literal["waits", "gil", "locks"] = "locks",
    max_overhead: float = 0,
    stall: float = DEFAULT_STALL_S,
    overwrite: bool = False,
) -> Iterator[TracedBlock]:
    """Records this process and its children during a `with` block. Without `output`, no file is left."""
    options = Options(pids=[os.getpid()], level=level_named(level), max_overhead=max_overhead, stall=stall)
    folder = Path(tempfile.mkdtemp(prefix="gilscope-")) if output is None else None
    path = folder / "block.gilscope" if folder else Path(output or "").absolute()
    outer, block = os.environ.get(TRACE_VARIABLE), TracedBlock()
    try:
        with (
            _outer_recorder(outer, path, overwrite)
            if outer
            else _own_recorder(options, path, overwrite) as finish
        ):
            start = time.monotonic_ns()
            labels.announce()
            try:
                yield block
            finally:
                end = time.monotonic_ns()
                if os.getpid() in options.pids:  # and not a forked child that leaves the block too
                    excerpt = Excerpt(pid=os.getpid(), tid=threading.get_native_id(), start=start, end=end)
                    recording = finish(excerpt)
                    with Transaction() as new, new.create(path, overwrite=True) as file:
                        excerpt.write(recording, file)
                    block._trace = load(path, stall=stall)
    finally:
        if folder and os.getpid() in options.pids:  # An open trace holds its file.
            path.unlink(missing_ok=True)
            folder.rmdir()


@contextmanager
def _own_recorder(options: Options, path: Path, overwrite: bool) -> Iterator[Callable[[Excerpt], Recording]]:
    """Runs ui/block_recorder.py. It writes to `path`, so a trace is there even if this process dies."""
    request = {
        "path": os.fspath(path),
        "overwrite": overwrite,
        "level": options.level,
        "max_overhead": options.max_overhead,
        "stall": options.stall,
    }
    # In a session of its own, Ctrl-C and Jupyter's interrupt don't reach it.
    helper = subprocess.Popen(
        own_program("ui.block_recorder", request),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )

    def finish(_: Excerpt) -> Recording:
        helper.terminate()
        _expect_success(helper)
        return open_trace(path)

    try:
        _expect_success(helper)
        yield finish
    finally:
        if os.getpid() in options.pids:
            with helper:
                helper.terminate()


def _expect_success(helper: subprocess.Popen[bytes]) -> None:
    """Reads the helper's next line, and raises if that tells of an error."""
    assert helper.stdout
    line = helper.stdout.readline()
    if not line:
        raise GilscopeError("gilscope's recorder has ended.", "Its standard error may say why.")
    if error := json.loads(line):
        if error["lacks_ebpf"]:
            raise HostError(error["cause"], _HOW_TO_START.format(python=sys.executable))
        raise GilscopeError(error["cause"], error["remedy"])


@contextmanager
def _outer_recorder(outer: str, path: Path, overwrite: bool) -> Iterator[Callable[[Excerpt], Recording]]:
    def finish(excerpt: Excerpt) -> Recording:
        labels.ask_for_snapshots()
        deadline, stacks, stacks_due = time.monotonic() + _RECORDER_TIMEOUT_S, 0, 0.0
        while not (trace := open_trace(outer)).end:
            now, is_complete = time.monotonic(), excerpt.is_complete_in(trace)
            if not is_complete and now > deadline:
                break
            if not is_complete or len(trace.sites) != stacks:
                stacks, stacks_due = len(trace.sites), min(now + _STACKS_TIMEOUT_S, deadline)
            if is_complete and (now > stacks_due or not excerpt.lacks_stacks_in(trace)):
                if (trace.kept_from or 0) <= excerpt.start:
                    return trace
                raise GilscopeError(
                    "The block's start was not kept.", "Give gilscope record a longer --keep-last."
                )
            time.sleep(_POLL_S)
        raise GilscopeError(
            f"The recording to {outer} has ended, or doesn't reach this process.",
            _HOW_TO_START.format(python=sys.executable),
        )

    open_trace(outer)  # so that both fail before the block runs
    files.create(path, overwrite=overwrite).close()
    labels.repeat_orders()
    yield finish

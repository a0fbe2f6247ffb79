"""Recording to a file, and dumping: what the commands and the Python API share."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from .tracefile import output
from .tracefile.errors import GilscopeError
from .tracefile.recording import Recording, Sink, Table
from .tracefile.records import End, Header, Record
from .tracefile.writer import TraceWriter
from .tracer import dump as dumping
from .tracer.kernel.loaded import register_reader
from .tracer.options import Options
from .tracer.recorder import Recorder

_FLUSH_EVERY = 0.4


@dataclass(frozen=True)
class Outcome:
    reason: str  # "exited", "duration", or what the Observer gave
    exit_code: int | None  # of a launched command, or minus its signal
    ended_command: bool


class Observer:
    """Follows a recording. This one does nothing."""

    def sink(self, header: Header) -> Sink | None:
        """For a copy of all that is written."""
        return None

    def step(self, recorder: Recorder) -> str | None:
        """A reason to stop, if there is one."""
        return None

    def naming(self, stacks: int) -> None:
        """The recording has ended, and so many stacks are still to be given names."""


class _Tee:
    def __init__(self, *sinks: Sink) -> None:
        self._sinks = sinks

    def add(self, record: Record) -> None:
        for sink in self._sinks:
            sink.add(record)

    def add_events(self, events: Table) -> None:
        for sink in self._sinks:
            sink.add_events(events)

    def add_orders(self, orders: Table) -> None:
        for sink in self._sinks:
            sink.add_orders(orders)


def record_to_file(
    options: Options, path: str | os.PathLike[str], observer: Observer | None = None, overwrite: bool = False
) -> Outcome:
    """If no interpreter was ever probed, this raises and leaves no file."""
    if bool(options.command) == bool(options.pids):
        raise GilscopeError(
            "Name either processes or a command to record.",
            "For example: gilscope record -p 1234, or: gilscope record -- python train.py",
        )
    observer = observer or Observer()
    writers: list[TraceWriter] = []
    with ExitStack() as stack:

        def make_sink(header: Header) -> Sink:
            file = stack.enter_context(output.create(path, overwrite=overwrite))
            keep_last = None if options.keep_last is None else int(options.keep_last * 1e9)
            stack.callback(_remove_if_unused, file, Path(path), lambda: recorder.ready)
            writers.append(TraceWriter(file, header, keep_last))
            copy = observer.sink(header)
            return _Tee(writers[0], copy) if copy else writers[0]

        recorder = Recorder(options, make_sink)
        with recorder:
            reason = _follow(recorder, writers[0], observer)
            writers[0].close(End(recorder.finish(observer.naming), reason))
    return Outcome(reason, recorder.exit_code, recorder.ended_command)


def _follow(recorder: Recorder, writer: TraceWriter, observer: Observer) -> str:
    started = flushed = time.monotonic()
    duration = recorder.options.duration
    was_ready = False
    while True:
        if reason := observer.step(recorder):
            return reason
        now = time.monotonic()
        if recorder.ready and not was_ready:
            started, was_ready = now, True
        if duration is not None and now - started >= duration:
            return "duration"
        if now - flushed >= _FLUSH_EVERY:
            flushed = now
            writer.flush()
        if not recorder.step():
            observer.step(recorder)
            return "exited"


def _remove_if_unused(file: output.Output, path: Path, used: Callable[[], bool]) -> None:
    with suppress(OSError):
        if not used() and path.is_file() and os.path.samestat(path.lstat(), os.fstat(file.fileno())):
            path.unlink()


def dump(pids: Iterable[int]) -> Recording:
    kernel = register_reader()
    with kernel or ExitStack():
        return dumping.dump(pids, kernel.registers if kernel else None)

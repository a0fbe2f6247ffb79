"""The Python API: load, record or dump a trace, and read it as DataFrames, findings and a figure."""

from __future__ import annotations

import math
import os
import tempfile
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .analysis.findings import Finding
from .analysis.findings.verdict import Verdict
from .analysis.report import Report, build
from .analysis.views import plot
from .analysis.views.exports import export
from .analysis.views.json_report import to_json
from .analysis.views.lanes.choice import has_timeline
from .analysis.views.text import render
from .analysis.words import counted, duration
from .base.errors import GilscopeError
from .tracefile.levels import Level
from .tracefile.reader import open_traces
from .tracefile.resources import DEFAULT_STALL_S

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Trace:
    """One or more traces on one clock. Get one from `load`, `record` or `dump`."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def __repr__(self) -> str:
        run = self._report.run
        counts = f"{counted(len(run.threads), 'thread')}, {counted(len(self.findings), 'finding')}"
        return f"<Trace of {duration(run.watched_ns)}: {counts}{'' if self.complete else ', incomplete'}>"

    def _repr_html_(self) -> str:
        """Returns what Jupyter shows: the verdict, the findings and the plot."""
        from .analysis.views.html.notebook import summary

        has_plot = has_timeline(self._report.run)
        return summary(self._report, plot.picture(self._report) if has_plot else None, self.report())

    @property
    def verdict(self) -> Verdict:
        """Its `state`, such as "hung", and a `summary` of what is stuck or slow, behind whom, and where."""
        return self._report.verdict

    @property
    def findings(self) -> list[Finding]:
        """The findings, with the worst first."""
        return self._report.findings

    @property
    def complete(self) -> bool:
        """Whether every trace is whole. It is False if one was cut short or damaged."""
        return self._report.run.complete

    @property
    def lost_events(self) -> int:
        """How many events were lost while recording, or to damage in a file."""
        return self._report.run.lost_events

    @cached_property
    def intervals(self) -> DataFrame:
        """A table of every hold and wait, in order of start. It alone grows with the number of events."""
        from .analysis.views.exports import tables

        return tables.all_intervals(self._report.run)

    @cached_property
    def threads(self) -> DataFrame:
        """A table of the threads, with their totals."""
        from .analysis.views.exports import tables

        return tables.threads(self._report.run)

    @cached_property
    def locks(self) -> DataFrame:
        """A table of the locks, with their totals."""
        from .analysis.views.exports import tables

        return tables.locks(self._report.run)

    @cached_property
    def blame(self) -> DataFrame:
        """A table of who made whom wait, with the longest wait first."""
        from .analysis.views.exports import tables

        return tables.blame(self._report.run)

    @cached_property
    def waits(self) -> DataFrame:
        """A table of the places where threads or tasks waited, for anything, with the longest total first."""
        from .analysis.views.exports import tables

        return tables.waits(self._report.run)

    @cached_property
    def labels(self) -> DataFrame:
        """A table of the spans that the program named with `gilscope.label`, in order of start."""
        from .analysis.views.exports import tables

        return tables.labels(self._report.run)

    def plot(
        self, start: float | None = None, end: float | None = None, threads: Sequence[str] | None = None
    ) -> Figure:
        """Draws the timeline from `start` to `end`, in seconds. `threads` are names, globs or thread ids."""
        return plot.figure(self._report, start, end, threads)

    def report(self, *, full_stacks: bool = False) -> str:
        """Returns the text that `gilscope report` prints."""
        return render(self._report, full_stacks=full_stacks)

    def to_dict(self) -> dict[str, Any]:
        """Returns the data that `gilscope report --json` prints."""
        return to_json(self._report)

    def export(
        self,
        format: Literal["html", "perfetto", "parquet", "folded", "flamegraph"],
        path: str | os.PathLike[str],
    ) -> None:
        """Writes the trace in another tool's format, as `gilscope export` does."""
        export(self._report, format, Path(path))


def _check_stall(stall: float) -> None:
    if not isinstance(stall, int | float) or not 0 < stall < math.inf:
        raise GilscopeError(f"stall can't be {stall!r}.", "Give a number of seconds above 0.")


def level_named(name: str) -> Level:
    if name not in ("waits", "gil", "locks"):
        raise GilscopeError(f"There is no level {name!r}.", "Choose waits, gil or locks.")
    return Level[name.upper()]


def load(*paths: str | os.PathLike[str], stall: float = DEFAULT_STALL_S) -> Trace:
    """Opens and analyzes one or more traces. Several are lined up by wall clock.

    `stall` is how many seconds one wait or one call may last before it is a stall.
    """
    _check_stall(stall)
    if not paths:
        raise GilscopeError("No trace was named.", 'Give one or more paths: gilscope.load("run.gilscope").')
    return Trace(build(open_traces(paths), stall_s=stall))


def record(
    command: Sequence[str | os.PathLike[str]] | None = None,
    *,
    pids: Sequence[int] = (),
    output: str | os.PathLike[str] | None = None,
    level: Literal["waits", "gil", "locks"] = "locks",
    duration: float | None = None,
    max_overhead: float | None = None,
    keep_last: float | None = None,
    grace: float = 30,
    stall: float = DEFAULT_STALL_S,
    throws: bool = False,
    engine: Literal["auto", "builtin", "bcc", "preload"] = "auto",
) -> Trace:
    """Records `command` or `pids`, as `gilscope record` does. Without `output`, no file is left."""
    from .session import Session
    from .signals import deferring_keyboard_interrupt
    from .tracer.options import Options

    if isinstance(command, str | os.PathLike):
        raise GilscopeError("The command must be a list of words.", 'For example: ["python", "train.py"].')
    if bool(command) == bool(pids):
        raise GilscopeError("Give either a command or pids.", "A command is launched; pids are attached to.")
    options = Options(
        command=[os.fspath(word) for word in command or ()],
        pids=tuple(pids),
        level=level_named(level),
        max_overhead=max_overhead,
        duration=duration,
        keep_last=keep_last,
        grace=grace,
        stall=stall,
        throws=throws,
        engine=engine,
    )
    # An open trace holds its file, so the folder can go at once.
    with tempfile.TemporaryDirectory(prefix="gilscope-") as folder:
        path = Path(folder, "run.gilscope") if output is None else Path(output)
        with deferring_keyboard_interrupt() as received:
            outcome = Session(options, path, received=received).run()
        if outcome.shortfall:
            warnings.warn(f"Some processes were not probed. {outcome.shortfall}", stacklevel=2)
        return load(path, stall=stall)


def dump(pid: int, *, stall: float = DEFAULT_STALL_S) -> Trace:
    """Reads what a process and its descendants are doing now, without stopping them."""
    from .dumping import take_dump

    _check_stall(stall)
    return Trace(build([take_dump([pid], stall)], stall_s=stall))

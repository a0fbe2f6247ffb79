"""Adds a period's figures to a Run, with the Run's ids and clock, and None for what wasn't measured.

period.py       What the other files read: the analysis, and the translation of its numbers.
processes.py    Processes and threads, and what was watched of them.
locks.py        Locks, with their names and figures.
blame.py        The rows of blame.
details.py      What only findings read: the lock order, rare events, snapshots and stalls.
waits.py        Every wait, by its place, with whom it was for.
cpu_time.py     Each thread's whole time, holders without a CPU, and blocked event loops.
tasks.py        asyncio's tasks: their snapshots, and their sampled waits.
labels.py       The spans that the program has named itself.
"""

from __future__ import annotations

from ...model import Run
from ...timeline.stream import Step
from ..analysis import Analysis
from .blame import add_blame
from .cpu_time import add_cpu_time
from .details import add_details
from .labels import add_labels
from .locks import add_locks
from .period import Period
from .processes import add_coverage, add_processes, add_threads
from .tasks import add_tasks
from .waits import add_waits


def add_to_run(run: Run, analysis: Analysis, last: Step, shift_ns: int) -> Period:
    """Adds the period that ended with the step `last`. The recording began `shift_ns` after the Run."""
    period = Period(run, analysis, last, shift_ns)
    basics = add_processes, add_threads, add_locks, add_blame, add_coverage, add_details
    for add in *basics, add_waits, add_cpu_time, add_tasks, add_labels:
        add(run, period)
    return period

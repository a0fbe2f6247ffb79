"""Progress bars on stderr, for work that takes long. They appear only on a terminal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..analysis.model import Run
    from ..tracefile.recording import Table

# With fewer events than these, the work is too short for a bar.
MIN_EVENTS_TO_READ = 2_000_000
MIN_EVENTS_TO_REPLAY = 500_000


@contextmanager
def reading_progress(events: int) -> Iterator[Callable[[int, int], None] | None]:
    """Yields a function that shows how many events have been read, or None if there is no bar."""
    if events < MIN_EVENTS_TO_READ or not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(f"Reading {events:,} events", total=events)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def interval_progress(run: Run, label: str) -> Iterator[None]:
    """Shows a bar that follows each pass over the run's intervals, which is most of a view's work."""
    if run.event_count < MIN_EVENTS_TO_REPLAY or not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress

    replay = run.replay

    def followed(start: int, end: int) -> Iterator[Table]:
        for batch in replay(start, end):
            yield batch
            if len(batch):  # the traces come one after another, each in rough order of time
                share = min(1, (int(batch["end"].max()) - start) / max(1, end - start))
                bar.update(task, completed=run.process_of(int(batch["thread"][0])).trace + share)

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task, run.replay = bar.add_task(label, total=len(run.headers)), followed
        try:
            yield
        finally:
            run.replay = replay

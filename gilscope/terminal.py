"""The terminal: single keys, put back as it was however the program ends, and a bar for long work."""

from __future__ import annotations

import os
import select
import sys
import termios
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from .tracer.process import procfs

if TYPE_CHECKING:
    from .analysis.model import Run
    from .tracefile.recording import Table

LONG_VIEW = 500_000  # events


def terminal_size() -> tuple[int, int]:
    """Columns and rows, from the terminal itself: an inherited COLUMNS goes stale at a resize."""
    with suppress(OSError):
        if all(size := os.get_terminal_size(sys.stdout.fileno())):
            return size.columns, size.lines
    return 80, 24


@contextmanager
def interval_progress(run: Run, words: str) -> Iterator[None]:
    """A bar on stderr that follows each pass over the run's intervals, which is most of a view's work."""
    if run.event_count < LONG_VIEW or not sys.stderr.isatty():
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
        task, run.replay = bar.add_task(words, total=len(run.headers)), followed
        try:
            yield
        finally:
            run.replay = replay


def has_terminal_to_itself(pids: Iterable[int]) -> bool:
    """Whether stderr is a terminal that neither these processes nor a shell's prompt write to."""
    if not sys.stderr.isatty() or _is_in_background(sys.stderr.fileno()):
        return False
    ours, pid = set(), os.getpid()
    while pid:  # sudo gives us a terminal of its own, and copies it to its caller's
        ours.add(procfs.terminal(pid))
        pid = procfs.parent(pid) or 0
    return (ours - {0}).isdisjoint(map(procfs.terminal, pids))


def _is_in_background(terminal: int) -> bool:
    with suppress(OSError):  # it is not our controlling terminal
        return os.tcgetpgrp(terminal) != os.getpgrp()
    return False


@contextmanager
def restoring_modes(is_needed: Callable[[], bool]) -> Iterator[None]:
    """Puts back the terminal's modes, such as echo. A shell does so only if a signal kills its child."""
    fd = next((fd for fd in range(3) if os.isatty(fd) and not _is_in_background(fd)), None)
    modes = None if fd is None else termios.tcgetattr(fd)
    try:
        yield
    finally:
        if fd is not None and modes and is_needed() and not _is_in_background(fd):
            with suppress(termios.error):  # the terminal has hung up
                termios.tcsetattr(fd, termios.TCSANOW, modes)


@contextmanager
def single_keys() -> Iterator[Callable[[], str]]:
    """Yields a function that returns what was typed since its last call, without blocking."""
    if not (sys.stdin and sys.stdin.isatty()):
        yield lambda: ""
        return
    fd = sys.stdin.fileno()
    before, mode = termios.tcgetattr(fd), termios.tcgetattr(fd)
    mode[0] &= ~termios.IXON  # Ctrl-S would block our output, and so the reading of events
    mode[3] &= ~(termios.ICANON | termios.ECHO)
    mode[6][termios.VMIN], mode[6][termios.VTIME] = 0, 0
    mode[6][termios.VSUSP] = 0  # stopped by Ctrl-Z, we would leave probes on with nobody to limit their cost

    def typed() -> str:
        with suppress(OSError):  # the terminal has hung up
            if select.select([fd], [], [], 0)[0]:
                return os.read(fd, 64).decode(errors="ignore")
        return ""

    termios.tcsetattr(fd, termios.TCSANOW, mode)
    try:
        yield typed
    finally:
        with suppress(termios.error):
            termios.tcsetattr(fd, termios.TCSAFLUSH, before)

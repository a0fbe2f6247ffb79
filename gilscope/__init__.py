"""gilscope traces GIL and lock contention in CPython. Only the names in `__all__` are public.

They are imported on first use, since every command imports this module and most need little of it.

The layers follow, from the lowest up. Each imports only from earlier ones, which scripts/lint checks.

base/              Errors, and safe ways to write files.

tracefile/         The records of a trace, and its file.

tracer/            Watches processes, and writes traces. It loads the probes in bpf/.
analysis/          Turns traces into figures, findings and views. It and tracer/ don't import each other.

api.py             The Python API.
block.py           `tracing`, for one block of the calling process.
labels.py          `label`.
session.py         Runs one recording to a file.
live_findings.py   Looks for findings while that recording goes on.
dumping.py         Takes a dump.
signals.py         Catches the signals that would end gilscope in the middle of a recording.
terminal.py        The user's terminal.
stdio.py           Standard output and standard error that may fail.

ui/                Flags, messages and screens, from which the commands are built.
watching/          The parts of `gilscope watch`.

commands/          One module for each command.

cli.py             The `gilscope` program.
pytest_plugin/     `pytest --gilscope`.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .analysis.findings.finding import Evidence, Finding
    from .api import Trace, dump, load, record
    from .base.errors import GilscopeError
    from .block import tracing
    from .labels import label
    from .tracefile.records import Frame

__all__ = [
    "Evidence",
    "Finding",
    "Frame",
    "GilscopeError",
    "Trace",
    "dump",
    "label",
    "load",
    "record",
    "tracing",
]

_MODULE_OF = {
    **dict.fromkeys(("Trace", "dump", "load", "record"), ".api"),
    **dict.fromkeys(("Evidence", "Finding"), ".analysis.findings.finding"),
    "label": ".labels",
    "tracing": ".block",
    "Frame": ".tracefile.records",
    "GilscopeError": ".base.errors",
}

if not TYPE_CHECKING:  # to a type checker, this would make every misspelt name valid

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULE_OF[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

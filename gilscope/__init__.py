"""gilscope traces GIL and lock contention in CPython. Only the names in `__all__` are public.

They are imported on first use, since every command imports this module and most need little of it.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .analysis.findings.finding import Evidence, Finding
    from .api import Trace, dump, load, record
    from .base.errors import GilscopeError
    from .tracefile.records import Frame

__all__ = ["Evidence", "Finding", "Frame", "GilscopeError", "Trace", "dump", "load", "record"]

_HOMES = {
    **dict.fromkeys(("Trace", "dump", "load", "record"), ".api"),
    **dict.fromkeys(("Evidence", "Finding"), ".analysis.findings.finding"),
    "Frame": ".tracefile.records",
    "GilscopeError": ".base.errors",
}

if not TYPE_CHECKING:  # to a type checker, this would make every misspelt name valid

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

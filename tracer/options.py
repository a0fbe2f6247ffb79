"""What to record, and how."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..tracefile.records import Level

DEFAULT_OVERHEAD = 10.0


@dataclass(frozen=True, kw_only=True)
class Options:
    command: Sequence[str] = ()
    pids: Sequence[int] = ()
    level: Level = Level.LOCKS
    max_overhead: float | None = None  # percent; 0 for no limit, None for the default
    duration: float | None = None  # seconds
    keep_last: float | None = None  # seconds
    throws: bool = False
    engine: str = "auto"
    ignored_signals: Sequence[int] = ()  # for the command to inherit
    sizes: Mapping[str, int] = field(default_factory=dict)  # in place of those in engines/base.py

    @property
    def overhead_limit(self) -> float:
        if self.max_overhead is None:
            return DEFAULT_OVERHEAD if self.pids else 0.0
        return self.max_overhead

"""What to record, and how."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from ..base.errors import GilscopeError
from ..tracefile.levels import Level
from ..tracefile.resources import DEFAULT_STALL_S

DEFAULT_OVERHEAD_PERCENT = 10.0
DEFAULT_GRACE_S = 30.0
TRACE_VARIABLE = "GILSCOPE_TRACE"  # under the preload engine, it tells `gilscope.tracing` where the trace is


@dataclass(frozen=True, kw_only=True)
class Options:
    command: Sequence[str] = ()
    pids: Sequence[int] = ()
    level: Level = Level.LOCKS
    max_overhead: float | None = None  # percent; 0 for no limit, None for the default
    duration: float | None = None  # seconds
    keep_last: float | None = None  # seconds
    grace: float = DEFAULT_GRACE_S  # from telling a command to end until SIGKILL; 0 for no limit
    stall: float = DEFAULT_STALL_S  # how long one wait or one call may last
    throws: bool = False
    engine: str = "auto"
    ignored_signals: Sequence[int] = ()  # for the command to inherit
    environment: Mapping[str, str] | None = None  # the command's, if not our own
    trace_path: str = ""  # the file that is written, if it is one

    def __post_init__(self) -> None:
        amounts = {"max_overhead": self.max_overhead, "grace": self.grace}
        lengths = {"duration": self.duration, "keep_last": self.keep_last, "stall": self.stall}
        for name, value in (amounts | lengths).items():
            if value is None and name not in ("grace", "stall"):
                continue
            if not (isinstance(value, Real) and 0 <= value < 1e9) or (name in lengths and not value):
                least = "above 0" if name in lengths else "from 0 up"
                raise GilscopeError(f"{name} can't be {value!r}.", f"Give a number {least}.")

    @property
    def overhead_limit(self) -> float:
        if self.max_overhead is None:
            return DEFAULT_OVERHEAD_PERCENT if self.pids else 0.0
        return self.max_overhead

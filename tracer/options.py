"""What to record, and how."""

from __future__ import annotations

import json
import mmap
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from ..base.errors import GilscopeError
from ..tracefile.levels import Level
from .sources.ebpf.engines import ENGINES
from .sources.ebpf.engines.base import RINGS, SIZES

DEFAULT_OVERHEAD = 10.0
DEFAULT_GRACE_S = 30.0
_MAX_RING, _MAX_ENTRIES = 1 << 30, 1 << 22


def _sizes_from_environment() -> dict[str, int]:
    def refusal(cause: str) -> GilscopeError:
        remedy = f'Write it like {{"events": 67108864}}. The names are: {", ".join(SIZES)}.'
        return GilscopeError(f"GILSCOPE_SIZES {cause}.", remedy)

    try:
        sizes = json.loads(os.environ.get("GILSCOPE_SIZES") or "{}")
    except (ValueError, RecursionError):
        sizes = None
    if not isinstance(sizes, dict):
        raise refusal("is not a JSON object")
    for name, size in sizes.items():
        if name not in SIZES:
            raise refusal(f"has the unknown name {name!r}")
        if name in RINGS:
            if type(size) is not int or not mmap.PAGESIZE <= size <= _MAX_RING or size.bit_count() != 1:
                raise refusal(f"must give {name} a power of two from {mmap.PAGESIZE} to {_MAX_RING} bytes")
        elif type(size) is not int or not 1 <= size <= _MAX_ENTRIES:
            raise refusal(f"must give {name} from 1 to {_MAX_ENTRIES} entries")
    return sizes


@dataclass(frozen=True, kw_only=True)
class Options:
    command: Sequence[str] = ()
    pids: Sequence[int] = ()
    level: Level = Level.LOCKS
    max_overhead: float | None = None  # percent; 0 for no limit, None for the default
    duration: float | None = None  # seconds
    keep_last: float | None = None  # seconds
    grace: float = DEFAULT_GRACE_S  # from telling a command to end until SIGKILL; 0 for no limit
    throws: bool = False
    engine: str = "auto"
    ignored_signals: Sequence[int] = ()  # for the command to inherit
    environment: Mapping[str, str] | None = None  # the command's, if not our own
    sizes: Mapping[str, int] = field(default_factory=_sizes_from_environment)  # in place of SIZES

    def __post_init__(self) -> None:
        if self.engine not in ("auto", *ENGINES):
            raise GilscopeError(
                f"There is no engine {self.engine!r}.", f"Choose auto, {' or '.join(ENGINES)}."
            )
        amounts = {"max_overhead": self.max_overhead, "grace": self.grace}
        lengths = {"duration": self.duration, "keep_last": self.keep_last}
        for name, value in (amounts | lengths).items():
            if value is None and name != "grace":
                continue
            if not (isinstance(value, Real) and 0 <= value < 1e9) or (name in lengths and not value):
                least = "above 0" if name in lengths else "from 0 up"
                raise GilscopeError(f"{name} can't be {value!r}.", f"Give a number {least}.")

    @property
    def overhead_limit(self) -> float:
        if self.max_overhead is None:
            return DEFAULT_OVERHEAD if self.pids else 0.0
        return self.max_overhead

"""What to record, and how."""

from __future__ import annotations

import json
import mmap
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..tracefile.errors import GilscopeError
from ..tracefile.records import Level
from .engines.base import RINGS, SIZES

DEFAULT_OVERHEAD = 10.0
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
    throws: bool = False
    engine: str = "auto"
    ignored_signals: Sequence[int] = ()  # for the command to inherit
    sizes: Mapping[str, int] = field(default_factory=_sizes_from_environment)  # in place of SIZES

    @property
    def overhead_limit(self) -> float:
        if self.max_overhead is None:
            return DEFAULT_OVERHEAD if self.pids else 0.0
        return self.max_overhead

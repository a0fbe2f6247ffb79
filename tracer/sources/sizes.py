"""Sets the sizes of the kernel's maps and rings, which GILSCOPE_SIZES can change."""

from __future__ import annotations

import json
import mmap
import os

from ...base.errors import GilscopeError
from ...tracefile.levels import Level
from ..options import Options

# Entries of maps, and bytes of rings, which must be powers of two.
RINGS = {"events": 16 << 20, "orders": 4 << 20, "notes": 2 << 20, "captures": 16 << 20}
SIZES = {"processes": 8192, "targets": 4096, "threads": 12288, "locks": 1 << 16, "seen": 1 << 17, **RINGS}
_LARGE_SIZES = {"captures": 64 << 20, "locks": 1 << 18}
_MAX_RING_BYTES, _MAX_ENTRIES = 1 << 30, 1 << 22


def configured_sizes(options: Options) -> dict[str, int]:
    """Returns every size, with those of GILSCOPE_SIZES in place of the defaults."""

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
            if type(size) is not int or not mmap.PAGESIZE <= size <= _MAX_RING_BYTES or size.bit_count() != 1:
                raise refusal(
                    f"must give {name} a power of two from {mmap.PAGESIZE} to {_MAX_RING_BYTES} bytes"
                )
        elif type(size) is not int or not 1 <= size <= _MAX_ENTRIES:
            raise refusal(f"must give {name} from 1 to {_MAX_ENTRIES} entries")
    # A library's first calls take locks at thousands of new places in a tenth of a second. And a lock
    # that is forgotten is a new one when it is next taken, so that an inversion of it would be missed.
    has_floods = options.level == Level.LOCKS and not options.overhead_limit and options.keep_last is None
    return SIZES | (_LARGE_SIZES if has_floods else {}) | sizes

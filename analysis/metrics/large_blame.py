"""Sums the blame where so many threads queue that a row for each waiter and holder would be too many.

Each waiter keeps rows of its own, and no total changes. What is summed is the other side: first the holders
that cost the least, and then the stacks that do.
"""

from __future__ import annotations

import numpy as np

from ..timeline.arrays import Array, number_distinct, repeats, sums, time_order
from ..timeline.tables import Spans, ThreadSpans
from .blame_tables import MIXED, SEVERAL, BlameSums, HoldParts, is_held
from .overlap import FEW_SPANS, longest_at, reach, waiting_in

MAX_ROWS = 10_000  # A trace's blame is summed if it has more rows than this.
MAX_UNMERGED_ROWS = 500_000  # This is the limit before like stacks and short-lived locks are merged.

# A holder or a stack with this share of a lock's waiting is never summed.
_HOLDER_SHARE, _STACK_SHARE = 0.25, 0.1
# Of the others, the costliest are kept while they take no more rows than this.
_HOLDER_ROWS, _STACK_ROWS = 500, 500
# While the waits are blamed, one batch of events tells apart so many of each lock's holders and stacks.
_BATCH_HOLDERS, _BATCH_STACKS = 8, 32


def is_too_large(blame: BlameSums) -> bool:
    """Returns whether these rows must be summed, however their stacks and locks are merged later."""
    if len(blame) <= MAX_ROWS:
        return False
    return len(blame) > MAX_UNMERGED_ROWS or len(number_distinct(blame.waiter, blame.holder)[1]) > MAX_ROWS


def with_fewer_holders(parts: HoldParts, cost: Array) -> HoldParts:
    """Returns the parts of holds, relabelled so that each lock has only a few holders and stacks."""
    parts = HoldParts.of(parts)
    named = _among_costliest(parts.lock, cost, _BATCH_HOLDERS, parts.thread)
    parts.thread = np.where(named, parts.thread, SEVERAL)
    shown = _among_costliest(parts.lock, cost, _BATCH_STACKS, parts.thread, parts.site, parts.basis)
    parts.thread = np.where(shown, parts.thread, SEVERAL)
    shown |= _among_costliest(parts.lock, cost * ~shown, _BATCH_STACKS, parts.thread, parts.site, parts.basis)
    parts.site, parts.basis = parts.site * shown, np.where(shown, parts.basis, MIXED)
    return parts


def _among_costliest(lock: Array, cost: Array, count: int, *keys: Array) -> Array:
    """Returns whether each row's keys are among the `count` that cost its lock the most."""
    group, first = number_distinct(lock, *keys)
    order = np.lexsort((-sums(group, cost, len(first)), lock[first]))
    locks, rank = lock[first[order]], np.empty(len(first), np.int64)
    rank[order] = np.arange(len(first)) - np.searchsorted(locks, locks)
    result: Array = rank[group] < count
    return result


def summed(blame: BlameSums) -> BlameSums:
    """Returns the blame with a bounded number of rows for each lock and waiter."""
    held = is_held(blame.holder)
    rows = blame[held]
    named = _worth_rows(rows, _HOLDER_SHARE, _HOLDER_ROWS, rows.holder) & (rows.holder != SEVERAL)
    holder = np.where(named, rows.holder, SEVERAL)
    shown = _worth_rows(rows, _STACK_SHARE, _STACK_ROWS, holder, rows.site, rows.basis)
    # A named holder's lesser stack may yet be a great one when the other holders are counted in.
    holder = np.where(shown, holder, SEVERAL)
    shown |= _worth_rows(rows, _STACK_SHARE, 0, holder, rows.site, rows.basis)
    group, first = number_distinct(
        rows.lock, rows.waiter, holder, rows.site * shown, np.where(shown, rows.basis, -1)
    )

    def differs(column: Array) -> Array:
        result: Array = np.bincount(group[column != column[first][group]], minlength=len(first)) > 0
        return result

    # What the summed rows agree in is still true of their sum.
    result, mixed = rows[first], differs(rows.site) | differs(rows.basis)
    result.value = sums(group, rows.value, len(first))
    result.holder[differs(rows.holder)] = SEVERAL
    result.site[mixed], result.basis[mixed] = 0, MIXED
    return result + blame[~held]


def _worth_rows(blame: BlameSums, share: float, max_rows: int, *keys: Array) -> Array:
    """Returns whether each row's keys have `share` of its lock's waiting, or else fit in `max_rows` rows."""
    group, first = number_distinct(blame.lock, *keys)
    lock, locks = number_distinct(blame.lock)
    cost = sums(group, blame.value, len(first))
    kept = cost >= share * sums(lock, blame.value, len(locks))[lock[first]]
    sizes = np.bincount(group[number_distinct(group, blame.waiter)[1]], minlength=len(first))
    order = np.flatnonzero(~kept)
    order = order[np.argsort(-cost[order], kind="stable")]
    kept[order[np.cumsum(sizes[order]) <= max_rows]] = True
    result: Array = kept[group]
    return result


def with_fewer_waiters(waits: ThreadSpans, parts: HoldParts) -> tuple[ThreadSpans, Array]:
    """Returns enough of the waits to tell each hold's longest, and the waiting in each part that is left out.

    A wait that lasted through many holds counts for the first, and for those in which no other went further.
    """
    holds = Spans(lock=parts.lock, start=parts.since, end=parts.until)[~repeats(parts.lock, parts.since)]
    waits = ThreadSpans.of(waits)
    first, stop = reach(waits, holds)
    is_wide = stop - first > FEW_SPANS
    if not is_wide.any():
        return waits, np.zeros(len(parts), np.int64)
    wide = waits[is_wide]
    begun = ThreadSpans.of(wide)
    begun.end = holds.end[first[is_wide]]
    wide = wide[time_order(wide.lock, wide.start)]
    found = longest_at(wide, holds.lock, holds.start - 1)
    lasting, during = wide[found[found >= 0]], holds[found >= 0]
    lasting.start, lasting.end = during.start, np.minimum(lasting.end, during.end)
    # A wait's first hold is counted already.
    hit = found >= 0
    later = (wide.start[found[hit]] < np.roll(holds.end, 1)[hit]) & repeats(holds.lock)[hit]
    chosen = begun + lasting[later & (lasting.end > lasting.start)]
    return waits[~is_wide] + chosen, waiting_in(parts, wide) - waiting_in(parts, chosen)

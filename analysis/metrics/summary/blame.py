"""Adds a period's blame to a Run: merges like stacks, estimates missing ones, and sums a large table."""

from __future__ import annotations

from dataclasses import replace
from itertools import starmap

import numpy as np

from ...model import Basis, Blame, Cause, Run
from ...naming import common_stacks
from ...timeline.arrays import has
from ...timeline.rows import Tally, tuples
from .. import large_blame
from ..blame_tables import DURING, ESTIMATED, HANDOFF, MIXED, SEVERAL, BlameSums, is_held
from ..estimates import with_estimated_stacks
from .period import Period

_CAUSES = np.array([Cause.UNKNOWN, Cause.HELD, Cause.HANDOFF], object)
_BASES = np.array([Basis.NONE, Basis.TAKEN, Basis.DURING], object)


def add_blame(run: Run, period: Period) -> None:
    ids, rows = period.ids, BlameSums.of(period.blame)
    rows.site = ids.sites[np.where(has(rows.basis, DURING), period.merged_sites[rows.site], rows.site)]
    rows.basis = np.where(rows.site, rows.basis, rows.basis & ~DURING)
    rows = with_estimated_stacks(rows)
    rows.basis = rows.basis & (DURING | ESTIMATED | MIXED)
    totals = Tally(BlameSums)
    totals.add(rows)
    rows = totals.rows()
    if len(rows) > large_blame.MAX_ROWS or (rows.holder == SEVERAL).any():
        rows = large_blame.summed(_with_common_stacks(run, rows))
    rows = rows[np.argsort(-rows.value, kind="stable")]
    # These are in the order of Blame's fields. There may be many rows, and keywords are slower.
    fields = tuples(
        ids.locks[rows.lock],
        ids.threads[rows.waiter],
        _CAUSES[is_held(rows.holder) + 2 * (rows.holder == HANDOFF)],
        np.where(rows.holder >= 0, ids.threads[rows.holder.clip(0)], np.array(None)),
        rows.site,
        _BASES[(rows.site != 0).astype(np.int64) + has(rows.basis, DURING)],
        rows.value,
        has(rows.basis, ESTIMATED),
        has(rows.basis, MIXED),
    )
    run.blame += starmap(Blame, fields)


def _with_common_stacks(run: Run, rows: BlameSums) -> BlameSums:
    """Returns the blame with one new site for all the stacks of each place in the program."""
    sites = run.sites
    stands_for = np.arange(len(sites))
    for members, site in common_stacks({n: sites[n] for n in np.unique(rows.site).tolist() if n}):
        stands_for[members] = len(sites)
        sites.append(replace(site, id=len(sites)))
    rows.basis = rows.basis | (stands_for[rows.site] != rows.site) * MIXED
    rows.site = stands_for[rows.site]
    return rows

"""Finds the one-time initializers that kept the GIL, but did something that can let go of it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Set

from ....tracefile.events import Flag
from ....tracefile.kinds import trait_array
from ...model import Run
from .edges import Order
from .severity import CycleRater

_INITIALIZER = trait_array(lambda traits: traits.initializer)


def risky_initializers(run: Run, rater: CycleRater, reported: Set[Hashable]) -> Iterator[Order]:
    """Yields an order for each guard whose `lasting_key` is not among the `reported`.

    Its `site` is where the initializer imported a module, or 0 if it ran other Python code.
    """
    with_gil = run.orders["held_flags"] & int(Flag.HOLDS_GIL) != 0
    rows = run.orders[_INITIALIZER[run.orders["held_kind"]] & with_gil]
    seen = set(reported)
    columns = ["thread", "time", "held", "held_site", "held_since", "lock", "site", "flags"]
    for thread, time, held, held_site, since, lock, site, flags in rows[columns].tolist():
        order = Order(thread, time, held, held_site, since, 0, lock, site, flags, 1)
        key = run.lasting_key(held)
        if key in seen or not (flags & Flag.CALLS_PYTHON or _stack_shows_import(run, rater, order)):
            continue
        if (doubt := rater.guard_doubt(order)) is None or doubt.severity != "info":
            seen.add(key)
            yield order


def _stack_shows_import(run: Run, rater: CycleRater, order: Order) -> bool:
    """A trace of format 1 has an import only where it took some lock."""

    def calls(site: int) -> int:
        return sum(frame.function.startswith("PyImport_Import") for frame in run.sites[site].frames)

    is_known = bool(run.sites[order.held_site].frames)
    return is_known and (rater.importing(order.site) or calls(order.site) > calls(order.held_site))

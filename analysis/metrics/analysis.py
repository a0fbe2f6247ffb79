"""One recording's analysis in progress: the timeline, and everything that is summed from it."""

from __future__ import annotations

from ...tracefile.recording import Recording, Table
from ..timeline.renumbering import Renumbering
from ..timeline.stream import Step, Timeline
from ..timeline.stretches import kept_from
from .blame import Blamer
from .history import History
from .labels import Labels
from .loop_blocks import LoopWatch
from .rare_events import RareEvents
from .short_waits import ShortWaits
from .stalls import Stalls
from .totals import Totals
from .unseen_holds import UnseenHolds
from .wait_places import WaitPlaces


class Analysis:
    """Reads each event once. Traces and live recordings both go through it, so their findings agree."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.timeline = Timeline(recording)
        self.totals = Totals(self.timeline)
        self.history = History(self.timeline)
        self.stalls = Stalls(self.timeline, self.history)
        self.blamer = Blamer(self.timeline, self.stalls, self.history)
        self.wait_places = WaitPlaces(self.timeline, self.history)
        self.short_waits = ShortWaits(self.timeline)
        self.loop_watch = LoopWatch(self.timeline, self.history)
        self.rare_events = RareEvents(self.timeline)
        self.labels = Labels()
        self.unseen_holds = UnseenHolds(self.timeline)
        self.begin_period(kept_from(recording))

    def feed(self, batch: Table) -> None:
        self.labels.add(batch)
        self._add(self.timeline.step(batch), include_open=False)
        if self.timeline.lock_table.needs_grouping:
            self._group_locks()

    def end_period(self, until: int) -> Step:
        """Brings the figures up to `until`, with the holds and waits that go on, so that they can be read."""
        step = self.timeline.step(until=until)
        self._add(step, include_open=True)
        self._group_locks()
        return step

    def begin_period(self, start: int) -> None:
        """Starts the figures afresh. What a finding may still need is kept."""
        for part in self.totals, self.stalls, self.blamer, self.wait_places, self.short_waits:
            part.begin_period(start)
        for other in self.rare_events, self.history, self.loop_watch, self.labels:
            other.begin_period()

    def renumber(self, new: Renumbering) -> None:
        """Translates all that lasts from one period to the next, and that keeps what it names in memory."""
        for part in self.timeline, self.stalls, self.blamer, self.rare_events, self.unseen_holds.holds:
            part.renumber(new)
        self.loop_watch.renumber(new)

    def _add(self, step: Step, include_open: bool) -> None:
        for part in self.totals, self.history, self.wait_places, self.short_waits, self.loop_watch:
            part.add(step, include_open)
        self.blamer.add(step, self.stalls.add(step, include_open), include_open)
        self.rare_events.add(step)
        self.unseen_holds.add(step)

    def _group_locks(self) -> None:
        new_locks = self.timeline.group_locks(self.blamer.busy_locks)
        for part in (
            self.totals,
            self.blamer.tally,
            self.blamer.holder_states.tally,
            self.wait_places,
            self.short_waits,
            self.unseen_holds,
        ):
            part.move(new_locks)

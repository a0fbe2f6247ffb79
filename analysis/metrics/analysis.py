"""One recording's analysis in progress: the timeline, and everything that is summed from it."""

from __future__ import annotations

from ...tracefile.recording import Recording, Table
from ..timeline.stream import Step, Timeline
from ..timeline.windows import kept_from
from .blame import Blamer
from .rare_events import Marks
from .stalls import Stalls
from .totals import Figures


class Analysis:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.timeline = Timeline(recording)
        self.figures = Figures(self.timeline)
        self.stalls = Stalls(self.timeline)
        self.blamer = Blamer(self.timeline, self.stalls)
        self.marks = Marks(self.timeline)
        self.reset(kept_from(recording))

    def feed(self, batch: Table) -> None:
        self._add(self.timeline.step(batch), everything=False)
        if self.timeline.table.crowded:
            self._fold()

    def settle(self, until: int) -> Step:
        """Brings the figures up to `until`, with the holds and waits that go on. Read them, then reset."""
        step = self.timeline.step(until=until)
        self._add(step, everything=True)
        self._fold()
        return step

    def reset(self, start: int) -> None:
        for part in self.figures, self.stalls, self.blamer:
            part.reset(start)
        self.marks.reset()

    def _add(self, step: Step, everything: bool) -> None:
        self.figures.add(step, everything)
        self.blamer.add(step, self.stalls.add(step, everything), everything)
        self.marks.add(step)

    def _fold(self) -> None:
        heirs = self.timeline.fold(self.blamer.busy)
        self.figures.move(heirs)
        self.blamer.tally.move(heirs)

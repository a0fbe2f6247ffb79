"""A period of an analysis that has ended, and how its numbers translate to the ids of a Run."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...model import NOBODY, Run
from ...naming import merge_stacks
from ...timeline.arrays import Array, has, replacements, sums
from ...timeline.renumbering import Renumbering
from ...timeline.stream import Step
from ..analysis import Analysis
from ..blame_tables import DURING


class Period:
    """Making one adds the recording's sites to the Run, since that is what gives them their ids."""

    def __init__(self, run: Run, analysis: Analysis, last: Step, shift_ns: int) -> None:
        self.analysis, self.last = analysis, last
        self.recording, self.timeline = analysis.recording, analysis.timeline
        self.numbering, self.locks = analysis.timeline.numbering, analysis.timeline.locks
        self.short_waits = analysis.short_waits
        self.start = min(analysis.totals.start, last.now)  # in the timeline's time
        self.record_shift_ns = shift_ns - self.recording.header.start  # from a record's time to the Run's
        self.ids = Renumbering(
            processes=len(run.processes) + np.arange(len(self.numbering.processes)),
            threads=np.append(len(run.threads) + np.arange(len(self.numbering.threads)), NOBODY),
            locks=np.where(self.locks.used, len(run.locks) + np.cumsum(self.locks.used) - 1, NOBODY),
            sites=self._add_sites(run),
            shift_ns=shift_ns,
        )
        # The Run's id of each process, by the recording's id.
        self.process_ids = {id: self.ids.process(number) for id, number in self.numbering.processes.items()}
        blame = analysis.short_waits.with_blame(analysis.blamer.tally.rows())
        signal = self.locks.signal[blame.lock]
        self.blame = blame[~signal]
        self.idle_blame = blame[signal]  # for waits on locks that turned out only later to be signals
        self.merged_sites = self._merged_sites(run)

    def _add_sites(self, run: Run) -> Array:
        """Adds the sites that have stacks, and returns each number's id. That is 0 for a lost stack."""
        known = self.recording.sites
        for site in known:
            self.numbering.site(site)
        ids = np.zeros(len(self.numbering.sites), np.int64)
        for site, number in self.numbering.sites.items():
            if site and site in known:
                ids[number] = len(run.sites)
                run.sites.append(replace(known[site], id=len(run.sites)))
        return ids

    def _merged_sites(self, run: Run) -> Array:
        """Returns the site that stands for each one. Samples of the same piece of work share one."""
        sampled, count = self.blame[has(self.blame.basis, DURING)], len(self.numbering.sites)
        totals = sums(sampled.site, sampled.value, count)
        weights = {site: int(totals[site]) for site in dict.fromkeys(sampled.site.tolist())}
        stacks = {number: run.sites[id] for number in weights if (id := self.ids.site(number))}
        return replacements(dict.fromkeys(weights, 0) | merge_stacks(stacks, weights), count)

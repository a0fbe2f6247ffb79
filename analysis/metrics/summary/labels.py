"""Adds the spans of the program's own labels to a Run."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from ...model import LABEL_SPAN, Run
from .period import Period


def add_labels(run: Run, period: Period) -> None:
    numbering, shift = period.numbering, period.record_shift_ns
    losses = sorted(gap.start + shift for gap in period.recording.gaps if gap.lost)
    rows = []
    for recorded, site, depth, start, end in period.analysis.labels.spans():
        if recorded not in numbering.threads or site not in period.recording.sites:
            continue
        thread, start = run.threads[period.ids.thread(numbering.threads[recorded])], start + shift
        next_loss = losses[(at := bisect_left(losses, start)) : at + 1]  # its end may have been lost there
        end = min([thread.whole_life[1] if end is None else end + shift, *next_loss])
        rows.append((start, max(start, end), thread.id, period.ids.site(numbering.sites[site]), depth))
    run.labels = np.concatenate((run.labels, np.array(sorted(rows), LABEL_SPAN)))

"""Reads a recording's samples of stacks, for the views that show what a thread did at one moment."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...tracefile.events import Type
from ...tracefile.recording import Table
from ..model import SAMPLE
from .arrays import among
from .numbering import Numbering
from .renumbering import Renumbering


def read_samples(numbering: Numbering, ids: Renumbering) -> Iterator[Table]:
    """Yields the samples that have stacks, in order of time, with the Run's ids and times."""
    for batch in numbering.recording.events():
        events = batch[among(batch["type"], Type.SAMPLE, Type.RUNNING) & (batch["site"] != 0)]
        thread = numbering.number_threads(events["thread"].astype(np.int64))
        events, thread = events[thread >= 0], thread[thread >= 0]
        holder = numbering.by_native_ids(numbering.process_of[thread], events["arg"])
        sites, which = np.unique(events["site"], return_inverse=True)
        numbers = np.array([numbering.sites.get(site, 0) for site in sites.tolist()], np.int64)
        samples = np.empty(len(events), SAMPLE)
        samples["time"] = events["time"] - numbering.recording.header.start + ids.shift_ns
        samples["thread"] = ids.threads[np.where(events["type"] == Type.SAMPLE, holder, thread)]
        samples["site"] = ids.sites[numbers[which]]
        yield samples[(samples["thread"] >= 0) & (samples["site"] != 0)]

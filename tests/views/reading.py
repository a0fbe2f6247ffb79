"""Reads back what the views wrote."""

from collections import defaultdict

import numpy as np
from gilscope.analysis.views.exports import export
from matplotlib.colors import to_rgb
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent


def words(figure):
    return [text.get_text() for text in [*figure.texts, *(t for box in figure.legends for t in box.texts)]]


def colours(figure):
    """Of the lanes."""
    return set(map(tuple, np.asarray(figure.axes[0].images[0].get_array()).reshape(-1, 3).tolist()))


def rgb(look):
    return tuple(round(255 * part) for part in to_rgb(look.color))


class Parsed:
    """A trace as Perfetto's own definitions read it."""

    def __init__(self, report, path):
        export(getattr(report, "_report", report), "perfetto", path)  # a gilscope.Trace has one
        trace = Trace.FromString(path.read_bytes())
        size = trace.ByteSize()
        trace.DiscardUnknownFields()
        assert trace.ByteSize() == size
        self.tracks, self.slices, self.instants = {}, [], []
        words, opened, latest = {}, {}, defaultdict(int)
        for packet in trace.packet:
            interned, event = packet.interned_data, packet.track_event
            words |= {e.iid: e.name for e in [*interned.event_names, *interned.debug_annotation_names]}
            words |= {e.iid: e.str.decode() for e in interned.debug_annotation_string_values}
            if packet.HasField("track_descriptor"):
                self.tracks[packet.track_descriptor.uuid] = packet.track_descriptor
            elif event.type == TrackEvent.TYPE_INSTANT:
                self.instants.append((self.thread(event), words[event.name_iid], packet.timestamp, event))
            elif event.type == TrackEvent.TYPE_SLICE_BEGIN:
                assert event.track_uuid not in opened
                assert packet.timestamp >= latest[event.track_uuid]
                opened[event.track_uuid] = packet.timestamp, event
            elif event.type == TrackEvent.TYPE_SLICE_END:
                start, begin = opened.pop(event.track_uuid)
                latest[event.track_uuid] = packet.timestamp
                notes = {words[a.name_iid]: words[a.string_value_iid] for a in begin.debug_annotations}
                self.slices.append(
                    (self.thread(begin), words[begin.name_iid], start, packet.timestamp, notes, begin)
                )
        assert not opened

    def thread(self, event):
        track = self.tracks[event.track_uuid]
        return self.tracks.get(track.parent_uuid, track).thread.thread_name

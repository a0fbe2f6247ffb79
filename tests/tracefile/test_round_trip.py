"""What is written is read back, and cheaply."""

import dataclasses
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gilscope.tracefile import chunks, columns
from gilscope.tracefile.events import EVENT, Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.reader import open_trace
from gilscope.tracefile.recording import Recording
from gilscope.tracefile.records import Frame, Process, Site, Thread
from gilscope.tracefile.writer import TraceWriter, save
from hypothesis import given, settings
from hypothesis import strategies as st

from gilscope.base import output
from tests.tracefile import made_up
from tests.tracefile.made_up import END, HEADER, RECORDS, all_events


def write(path, records=(), events=(), orders=()):
    with output.create(path, overwrite=True) as file:
        writer = TraceWriter(file, HEADER)
        for record in records:
            writer.add(record)
        for batch in events:
            writer.add_events(batch)
            writer.flush()
        for batch in orders:
            writer.add_orders(batch)
        writer.close(END)
    return open_trace(path)


def assert_is_the_small_trace(trace):
    expected = Recording(HEADER)
    for record in (*RECORDS, END):
        expected.add(record)
    for name in (
        "header",
        "processes",
        "threads",
        "sites",
        "lock_names",
        "coverage",
        "gaps",
        "snapshots",
        "end",
    ):
        assert getattr(trace, name) == getattr(expected, name)
    assert (trace.complete, trace.warnings, trace.event_count) == (True, [], 80)
    assert np.array_equal(all_events(trace), np.concatenate([made_up.small_batch(n) for n in range(4)]))
    assert np.array_equal(trace.orders(), made_up.order(2500, 64, 8, site=5))


def test_a_trace_of_the_first_format_version_opens_whole_for_ever():
    assert_is_the_small_trace(open_trace(Path(__file__).with_name("version-1.gilscope")))


def test_every_record_comes_back_as_written_and_as_saved_again(tmp_path):
    (tmp_path / "a").write_bytes(made_up.small_trace())
    assert_is_the_small_trace(open_trace(tmp_path / "a"))
    save(open_trace(tmp_path / "a"), tmp_path / "b")
    assert_is_the_small_trace(open_trace(tmp_path / "b"))


def test_fields_records_parts_and_chunks_of_a_later_gilscope_are_ignored(tmp_path):
    entries = made_up.contents(made_up.small_trace())
    for _, summary, planes in entries:
        summary["later"] = 1
        planes.append(b"later")
        for _, fields in summary.get("records", ()):
            fields["later"] = [1]
        summary.get("records", []).append(["Later", {}])
    entries.insert(3, [b"LATE", b"not even parts", []])
    (tmp_path / "t").write_bytes(made_up.forge(entries))
    assert_is_the_small_trace(open_trace(tmp_path / "t"))


def test_busy_events_take_under_8_bytes_and_small_chunks_are_joined(tmp_path):
    events = made_up.busy_events(600_000)
    trace = write(tmp_path / "t", events=np.array_split(events, 12))
    assert (tmp_path / "t").stat().st_size < 8 * len(events)
    assert [len(batch) for batch in trace.events()] == [250_000, 250_000, 100_000]
    assert np.array_equal(all_events(trace), events)


ROW = st.tuples(
    st.integers(0, 2**62 - 1),
    *[st.integers(0, 2**64 - 1)] * 2,
    *[st.integers(0, 2**32 - 1)] * 2,
    st.integers(0, 2**16 - 1),
    st.sampled_from(Type),
    st.sampled_from(Kind),
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(ROW), st.integers(1, 4))
def test_any_events_come_back(tmp_path_factory, rows, batches):
    events = np.array(sorted(rows), EVENT)
    trace = write(tmp_path_factory.getbasetemp() / "any", events=np.array_split(events, batches))
    assert np.array_equal(all_events(trace), events)


def test_events_whose_locks_all_differ_come_back(tmp_path):
    events = made_up.busy_events(100_000)
    events["lock"] = np.random.default_rng(0).integers(0, 2**64, len(events), np.uint64)
    assert np.array_equal(all_events(write(tmp_path / "t", events=[events])), events)


def test_events_out_of_order_are_refused(tmp_path):
    with pytest.raises(ValueError, match="order of time"):
        write(tmp_path / "t", events=[made_up.small_batch(1), made_up.small_batch(0)])


def test_the_rows_of_a_request_stay_in_one_chunk():
    orders = np.repeat(made_up.order(5, 1, 2), columns.MAX_CHUNK_ORDERS + 2)
    orders["time"] += np.arange(len(orders)) // 3
    rows = [chunks.Parts(payload.data).summary()["rows"] for payload in columns.pack_orders(orders)]
    assert rows == [columns.MAX_CHUNK_ORDERS - 1, 3]


def test_sites_share_their_frames_on_disk_and_in_memory(tmp_path):
    frames = [Frame(f"at::native::kernel<{n}>(" + "c10::ArrayRef<long>, " * 20, offset=n) for n in range(300)]
    sites = [Site(n, tuple(frames[n % 200 : n % 200 + 100])) for n in range(1500)]
    trace = write(tmp_path / "t", sites)
    assert list(trace.sites.values()) == sites
    assert len({id(frame) for site in trace.sites.values() for frame in site.frames}) == 299
    assert (tmp_path / "t").stat().st_size < 100 * len(sites)


def test_a_stack_too_large_for_a_chunk_is_cut(tmp_path):
    frames = tuple(Frame(f"{n}" + "x" * 100_000) for n in range(100))
    assert write(tmp_path / "t", [Site(1, frames)]).sites[1] == Site(1, frames[:50], cut=True)


def test_numpy_scalars_and_undecodable_names_can_be_written(tmp_path):
    thread = Thread(np.uint32(1), 1, np.int64(2), 2, name="a\udcff", python=np.True_)
    trace = write(tmp_path / "t", [Process(1, 2, "p", 0), thread])
    assert trace.complete
    assert trace.threads[1] == dataclasses.replace(thread, name="a\\udcff")


def test_the_writer_holds_little_even_if_it_is_never_flushed():
    events = made_up.busy_events(50_000)
    with output.create("/dev/null") as file:
        writer = TraceWriter(file, HEADER)
        tracemalloc.start()
        try:
            for _ in range(30):
                writer.add_events(events)
                events["time"] += 10**9
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 30 << 20

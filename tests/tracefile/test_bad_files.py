"""A bad file gives what is sound with a warning, or a TraceFileError."""

import os
import subprocess
import sys

import numpy as np
import pytest
from gilscope.tracefile import chunks
from gilscope.tracefile.reader import open_trace
from hypothesis import given, settings
from hypothesis import strategies as st

from gilscope.base.compression import zstd
from gilscope.base.errors import TraceFileError
from tests.tracefile import made_up
from tests.tracefile.made_up import all_events, check_sound, contents, forge, part, split

GOOD = made_up.small_trace()
EVENTS = np.concatenate([made_up.small_batch(n) for n in range(4)])
# The places of chunks in contents(GOOD). In split(GOOD) they are one later.
SITES, NAMES, SECOND_EVENTS, ORDERS, LAST = 1, 2, 4, 7, 8
seeded = settings(derandomize=True, deadline=None, max_examples=100)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("bad") / "trace"

    def load(data):
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        return open_trace(path)

    return load


def assert_honest(load, data):
    """Only true events, and a Gap over each one that is missing before the last of them."""
    try:
        trace = load(data)
    except TraceFileError as error:
        assert error.remedy
        assert not data.startswith(b"".join(split(GOOD)[:2]))
        return
    assert trace.warnings and not trace.complete
    check_sound(trace)
    events = all_events(trace)
    kept = np.isin(EVENTS["time"], events["time"])
    assert np.array_equal(events, EVENTS[kept])
    horizon = max([0, *events["time"], *(window.end for window in trace.coverage.values())])
    for time in EVENTS["time"][~kept & (EVENTS["time"] < horizon)]:
        assert any(gap.lost and gap.start <= time <= gap.end for gap in trace.gaps)


def test_a_trace_cut_anywhere_is_honest(load):
    for size in range(0, len(GOOD), 19):
        assert_honest(load, GOOD[:size])


@seeded
@given(st.integers(0, len(GOOD) - 1), st.integers(0, 300), st.binary(max_size=20))
def test_a_trace_with_any_stretch_replaced_is_honest(load, start, size, noise):
    data = GOOD[:start] + noise + GOOD[start + size :]
    if data != GOOD:
        assert_honest(load, data)


@seeded
@given(st.lists(st.sampled_from(split(GOOD)[2:]), max_size=12))
def test_missing_doubled_and_shuffled_chunks_are_honest(load, pieces):
    data = b"".join(split(GOOD)[:2] + pieces)
    if data != GOOD:
        assert_honest(load, data)


def test_skipped_events_are_counted_exactly(load):
    pieces = split(GOOD)
    del pieces[SECOND_EVENTS + 1]
    trace = load(b"".join(pieces))
    gap = trace.gaps[-1]
    assert (trace.event_count, gap.lost, gap.start, gap.end) == (60, 20, 2133, 4000)


def test_a_lost_record_of_loss_puts_the_whole_trace_in_doubt(load):
    pieces = split(GOOD)
    del pieces[NAMES + 1]
    assert [(gap.start, gap.end) for gap in load(b"".join(pieces)).gaps if gap.lost] == [(1000, 9000)]


def test_another_traces_chunks_are_not_taken_for_this_ones(load):
    trace = load(b"".join(split(GOOD)[:5] + split(made_up.small_trace())[5:]))
    assert trace.event_count == 20
    assert "another trace" in trace.warnings[0]


def test_what_is_no_trace_gets_its_own_message(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("this is some other file")
    (tmp_path / "newer").write_bytes(chunks.PREAMBLE.pack(chunks.MAGIC, chunks.VERSION + 1))
    os.mkfifo(tmp_path / "fifo")
    messages = {"empty": "is empty", "text": "not a gilscope", "newer": "newer format", "fifo": "a pipe"}
    for name, message in (messages | {".": "a folder", "absent": "No such file"}).items():
        with pytest.raises(TraceFileError, match=message):
            open_trace(tmp_path / name)


def test_a_file_that_changes_after_it_was_opened_is_refused(load):
    trace = load(GOOD)
    os.truncate(trace.path, 900)
    with pytest.raises(TraceFileError, match="damaged"):
        all_events(trace)


def replaced(path, value):
    entries = contents(GOOD)
    place = entries[path[0]][1]
    for step in path[1:-1]:
        place = place[step]
    place[path[-1]] = value
    return forge(entries)


@pytest.mark.parametrize(
    ("path", "value", "warning"),
    [
        ((NAMES, "records", 0, 1, "pid"), "11", "bad pid"),
        ((NAMES, "records", 0, 1, "pid"), True, "bad pid"),
        ((NAMES, "records", 0, 1, "start"), 2**63, "bad start"),
        ((NAMES, "records", 0, 1, "parent"), 2, "own ancestor"),
        ((NAMES, "records", 2, 1, "process"), 99, "Processes that"),
        ((LAST, "records", 0, 1, "level"), 9, "bad level"),
        ((LAST, "records", 0, 1, "end"), 5, "ends before"),
        ((LAST, "records", 1, 1, "threads", 0, "thread"), 99, "Threads that"),
        ((SITES, "sites", 0, "stack"), [0, -1], "frame that is not there"),
        ((SITES, "sites", 0, "sections"), [2], "frame that is not there"),
        ((SECOND_EVENTS, "threads"), [1, 99], "Threads that"),
        ((SECOND_EVENTS, "whats", 0), 200 << 16, "unknown type"),
        ((SECOND_EVENTS, "first"), 5, "back in time"),
        ((SECOND_EVENTS, "rows"), 2**40, "out of range"),
        ((ORDERS, "rows"), 2, "wrong size"),
    ],
)
def test_nonsense_with_a_right_checksum_is_left_out_with_a_warning(load, path, value, warning):
    trace = load(replaced(path, value))
    assert warning in " ".join(trace.warnings)
    check_sound(trace)


def test_events_that_belie_their_summary_are_refused(load):
    with pytest.raises(TraceFileError, match="not as declared"):
        all_events(load(replaced((SECOND_EVENTS, "last"), 3999)))


def places(value, path):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, inner in items:
        yield (*path, key)
        yield from places(inner, (*path, key))


PLACES = [place for number, entry in enumerate(contents(GOOD)) for place in places(entry[1], (number,))]
SCALAR = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "\ud800", 2**64, 3])


@seeded
@given(st.sampled_from(PLACES), SCALAR | st.lists(SCALAR, max_size=3) | st.just({}))
def test_any_value_in_any_place_leaves_a_sound_trace_or_an_error(load, path, value):
    try:
        check_sound(load(replaced(path, value)))
    except TraceFileError as error:
        assert error.remedy


def test_bombs_are_refused_quickly_in_little_memory(tmp_path):
    header = contents(GOOD)[:1]
    lists = part(b'{"records":[' + b"[]," * 2_500_000 + b"[]]}")
    compressor = zstd.ZstdCompressor()
    compressor.set_pledged_input_size(1 << 30)
    huge = b"".join(compressor.compress(bytes(1 << 20)) for _ in range(1024)) + compressor.flush()
    bombs = {
        "many": forge(header + [[chunks.RECORDS, lists, []]] * 1000),
        "lists": forge([*header, [chunks.RECORDS, lists, []]]),
        "liar": forge([*header, [chunks.RECORDS, chunks.PART.pack(len(huge), 100) + huge, []]]),
        "deep": forge([*header, [chunks.RECORDS, part(b"[" * 1_000_000), []]]),
        "marks": forge(header) + chunks.MARK * 1_000_000,
    }
    for name, data in bombs.items():
        (tmp_path / name).write_bytes(data)
    program = """
import resource, sys
from gilscope.base.errors import TraceFileError
from gilscope.tracefile.reader import open_trace
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
for name in sys.argv[1:]:
    try:
        print(open_trace(name).warnings[0])
    except TraceFileError as error:
        print(error.cause)
"""
    result = subprocess.run(
        [sys.executable, "-c", program, *bombs], cwd=tmp_path, capture_output=True, text=True
    )
    expected = ["beyond the limits", "unsound", "doesn't inflate", "bad JSON", "damaged"]
    assert result.stderr == ""
    for words, line in zip(expected, result.stdout.splitlines(), strict=True):
        assert words in line

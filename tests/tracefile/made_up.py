"""Made-up traces, and ways to take their files apart."""

import io

import numpy as np
from gilscope.tracefile import chunks
from gilscope.tracefile.events import EVENT, ORDER, Flag, Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.levels import Level
from gilscope.tracefile.records import (
    Coverage,
    End,
    Frame,
    Gap,
    GilState,
    Header,
    Hold,
    LockName,
    Owner,
    Process,
    Site,
    Snapshot,
    Thread,
    ThreadState,
    Wait,
)
from gilscope.tracefile.writer import TraceWriter

from gilscope.base.compression import zstd

HEADER = Header("höst", 1000, 1_700_000_000 * 10**9, Level.LOCKS, 2.5, True, "libbpf", "6.1", "x86_64", "0.1")
FRAMES = (
    Frame("std::mutex::lock()", None, None, False, "libx.so", "ab12", 2**63 + 1, Owner.SYSTEM, True),
    Frame("Größe.run", "/app/größe.py", 7, True),
)
STATE = ThreadState(
    1, "waiting", 5, "futex", Wait(64, Kind.MUTEX, 12, True, True, 1500), (Hold(8, Kind.GIL),), 3, 4
)
RECORDS = [
    Process(1, 11, "python app.py", 900, None, "3.11.7", False, 3, 5_000_000, 9000, -6, False, None),
    Process(2, 21, "sh", 950, parent=1, execed=True, problem="musl"),
    Thread(1, 1, 11, 1, "python", "MainThread", True),
    Thread(2, 1, 12, 2, "pt_autograd_0"),
    Site(5, FRAMES, True, Kind.MUTEX, "Handler.lock", "c10::Error", (1,)),
    Site(2**64 - 1, FRAMES[::-1]),
    LockName(1, 64, "ns::mutex"),
    Gap(None, "the ring was full", 1001, 1002, 17),
    Coverage(1, Level.WAITS, 1000, 9000),
    Snapshot(1, 8000, (STATE,), (GilState(8, None, 2**63),), True),
]
END = End(9000, "exited")


def event(time, type, thread=1, lock=0, kind=Kind.MUTEX, site=0, arg=0, flags=0):
    return np.array([(time, lock, site, thread, arg, flags, type, kind)], EVENT)


def order(time, lock, held, thread=1, site=0):
    return np.array(
        [(time, lock, site, held, 0, time - 1, 3, 4, thread, 1, 0, 1, Kind.MUTEX, Kind.GIL)], ORDER
    )


def small_batch(number):
    events = np.concatenate([event(2000 + 1000 * number + 7 * n, Type.ACQUIRE + n % 4) for n in range(20)])
    events["thread"] += np.arange(20, dtype=np.uint32) % 2
    events["lock"] = 2**63 + 64 * (np.arange(20, dtype=np.uint64) % 3)
    events["site"][::5] = 5
    events["arg"][3] = 2**32 - 1
    events["flags"][4] = Flag.VFORK | Flag.HOLDS_GIL
    return events


def small_trace():
    """Every sort of record, and four chunks of 20 events."""
    file = io.BytesIO()
    writer = TraceWriter(file, HEADER)
    for record in RECORDS[:-2]:
        writer.add(record)
    for number in range(4):
        writer.add_events(small_batch(number))
        writer.flush()
    writer.add_orders(order(2500, 64, 8, site=5))
    for record in RECORDS[-2:]:
        writer.add(record)
    writer.close(END)
    return file.getvalue()


def busy_events(count, seed=0):
    """About 2 µs apart, on 12 threads, with 5,000 locks and 5,000 sites that follow Zipf's law."""
    random = np.random.default_rng(seed)
    weights = 1 / np.arange(1, 5001)
    events = np.zeros(count, EVENT)
    events["time"] = 2000 + random.exponential(2000, count).astype(np.int64).cumsum()
    for name in ("lock", "site"):
        events[name] = random.choice(
            random.integers(0, 2**64, 5000, np.uint64), count, p=weights / weights.sum()
        )
    events["thread"] = random.integers(1, 13, count)
    events["type"] = random.choice([1, 2, 3, 4], count, p=[0.45, 0.45, 0.05, 0.05])
    events["kind"] = random.integers(1, 3, count)
    events["flags"] = random.integers(0, 4, count)
    events["arg"] = np.where(events["type"] == Type.WAIT, random.integers(4000, 4012, count), 0)
    return events


def all_events(trace):
    return np.concatenate([np.empty(0, EVENT), *trace.events()])


def split(data):
    """The preamble, then each chunk's bytes."""
    pieces, offset = [data[: chunks.PREAMBLE.size]], chunks.PREAMBLE.size
    while offset < len(data):
        end = offset + chunks.HEAD_SIZE + chunks.HEAD.unpack_from(data, offset)[6]
        pieces.append(data[offset:end])
        offset = end
    return pieces


def contents(data):
    """Each chunk as [type, summary, planes]."""
    result = []
    for piece in split(data)[1:]:
        payload = piece[chunks.HEAD_SIZE :]
        parts = chunks.Parts(payload)
        summary = parts.summary()
        result.append([piece[4:8], summary, [parts.take() for _ in list(chunks._split(payload))[1:]]])
    return result


def part(data):
    stored = zstd.compress(data)
    return chunks.PART.pack(len(stored), len(data)) + stored


def forge(entries):
    """A file with right checksums around any content. An entry's summary may be a whole payload."""
    file = io.BytesIO()
    appender = chunks.Appender(file)
    for type, summary, planes in entries:
        data = summary if isinstance(summary, bytes) else chunks.pack(summary, planes)
        appender.append(chunks.Payload(type, data, events=20 * (type == chunks.EVENTS)))
    return file.getvalue()


def check_sound(trace):
    """What the analysis relies on, whatever the file was."""
    events, orders = all_events(trace), trace.orders()
    assert len(events) == trace.event_count
    assert (np.diff(events["time"]) >= 0).all()
    assert ((events["time"] >= 0) & (events["time"] < 2**62)).all()
    assert set(events["type"].tolist()) <= set(Type)
    assert {*events["kind"].tolist(), *orders["kind"].tolist(), *orders["held_kind"].tolist()} <= set(Kind)
    assert {*events["thread"].tolist(), *orders["thread"].tolist()} <= trace.threads.keys()
    assert set(events["arg"][events["type"] == Type.FORK].tolist()) <= trace.processes.keys()
    for record in (*trace.threads.values(), *trace.coverage.values(), *trace.snapshots):
        assert record.process in trace.processes
    for snapshot in trace.snapshots:
        assert all(state.thread in trace.threads for state in snapshot.threads)
    for site in trace.sites.values():
        assert all(0 <= index < len(site.frames) for index in site.sections)
        "".join(frame.function for frame in site.frames).encode()
    "".join([trace.header.host, *(thread.name or "" for thread in trace.threads.values())]).encode()

"""Made-up Recordings for unit tests of the analysis. Times are nanoseconds from the trace's start.

h = History()
a, b = h.thread("a"), h.thread("b")
h.hold(a, GIL, 0, 10 * MS)
h.wait(b, GIL, 2 * MS, 11 * MS, site=h.site("work app.py:3"), holder=a)
run = h.run()
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from gilscope.tracefile.events import EVENT, ORDER, Flag, Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.levels import Level
from gilscope.tracefile.recording import Recording
from gilscope.tracefile.records import Coverage, End, Frame, Header, LockName, Process, Site, Thread

US, MS, S = 10**3, 10**6, 10**9
TICK_NS = 10 * MS


class Lock(NamedTuple):
    key: int
    kind: Kind


GIL = Lock(0x1000, Kind.GIL)
NO_LOCK = Lock(0, Kind.NONE)


def frame(text):
    """ "work app.py:3" is a Python frame, and any other string a native one."""
    if isinstance(text, Frame):
        return text
    function, _, place = text.rpartition(" ")
    if ".py:" not in place:
        return Frame(text, library="libmade.so", offset=0x100)
    file, line = place.split(":")
    return Frame(function, file, int(line), python=True)


class History:
    """Starts with process 1. The Recording's clock starts at 0, so records may be added as they are."""

    def __init__(
        self, level=Level.LOCKS, host="host", wall_start=1_700_000_000 * S, scheduler=False, **process
    ):
        self.header = Header(host, 0, wall_start, level, scheduler=scheduler)
        self.records, self.events, self.orders, self.processes = [], [], [], []
        self._threads = self._sites = self._locks = 0
        self.process(**process)

    def add(self, record):
        self.records.append(record)

    def process(self, **fields):
        number = len(self.processes) + 1
        self.processes.append(
            replace(Process(number, 100 * number, "python app.py", 0, python="3.11.7"), **fields)
        )
        return number

    def thread(self, name, process=1, python=True):
        self._threads += 1
        tid = self.tid(self._threads)
        self.add(Thread(self._threads, process, tid, tid, name, name if python else None, python))
        return self._threads

    @staticmethod
    def tid(thread):
        return 1000 + thread

    def site(self, *frames, **fields):
        """Frames come innermost first."""
        self._sites += 1
        self.add(Site(self._sites, tuple(map(frame, frames)), **fields))
        return self._sites

    def lock(self, name=None, kind=Kind.MUTEX, process=1):
        """With a name, it is static."""
        self._locks += 1
        lock = Lock(0x10000 + 0x40 * self._locks, kind)
        if name:
            self.add(LockName(process, lock.key, name))
        return lock

    def event(self, type, time, thread, lock=NO_LOCK, site=0, arg=0, flags=0):
        self.events.append((time, lock.key, site, thread, arg, flags, type, lock.kind))

    def hold(self, thread, lock, start, end=None, site=0, flags=0):
        self.event(Type.ACQUIRE, start, thread, lock, site, flags=flags)
        if end is not None:
            self.event(Type.RELEASE, end, thread, lock, flags=flags & ~Flag.PENDING)

    def wait(self, thread, lock, start, end=None, site=0, holder=None, flags=0, timed_out=False, waker=0):
        self.event(Type.WAIT, start, thread, lock, site, self.tid(holder) if holder else 0, flags)
        if end is not None:
            self.event(
                Type.WOKEN,
                end,
                thread,
                lock,
                arg=waker,
                flags=timed_out * Flag.TIMED_OUT | flags & Flag.NO_FUTEX,
            )

    def sleep(self, thread, start, end=None, site=0, waker=0, flags=0):
        """A wait in a call that is no futex."""
        self.wait(thread, Lock(0, Kind.IDLE), start, end, site, flags=flags | Flag.NO_FUTEX, waker=waker)

    def compute(self, thread, start, end, site=0, flags=0):
        """The timer's samples of a thread that runs. Only the first has the flags."""
        for time in range(start + TICK_NS // 2, end, TICK_NS):
            self.event(Type.RUNNING, time, thread, site=site, arg=TICK_NS, flags=flags)
            flags = 0

    def ready(self, thread, start, end, flags=0):
        self.event(Type.READY, end, thread, arg=(end - start) // US, flags=flags)

    def sample(self, time, holder, site, lock=GIL, by=None):
        self.event(Type.SAMPLE, time, by or holder, lock, site, self.tid(holder))

    def order(self, time, thread, held, lock, held_site=0, site=0, **fields):
        """`thread` asked for `lock` while it held `held`."""
        row = {"time": time, "thread": thread, "lock": lock.key, "kind": lock.kind, "site": site, "count": 1}
        row |= {"held": held.key, "held_kind": held.kind, "held_site": held_site, "held_since": time} | fields
        self.orders.append(tuple(row.get(name, 0) for name in ORDER.names))

    def recording(self, end=None, cuts=()):
        """Covered throughout at its level, unless a Coverage was added. `cuts` are the batches' borders."""
        events = np.array(sorted(self.events, key=lambda event: event[0]), EVENT)
        if end is None:
            times = [row[0] for row in self.events + self.orders]
            end = max(times + [getattr(record, "time", 0) for record in self.records], default=0)
        recording = Recording(self.header)
        for record in [*self.processes, *self.records, End(end, "exit")]:
            recording.add(record)
        if self.header.level and not recording.coverage:
            for process in self.processes:
                for level in {Level.WAITS, self.header.level}:
                    recording.add(Coverage(process.id, level, process.start, process.end or end))
        for batch in np.split(events, sorted(cuts)):
            if len(batch):
                recording.add_events(batch)
        recording.add_orders(np.array(self.orders, ORDER))
        return recording

    def run(self, end=None, cuts=()):
        from gilscope.analysis.run import analyze

        return analyze([self.recording(end, cuts)])

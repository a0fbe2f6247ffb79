"""Tasks change while they are read, so whatever memory shows must not make their readers raise."""

import random
import sys
import time
from collections import deque
from dataclasses import replace

from gilscope.tracefile.task_graph import find_cycles
from gilscope.tracer.process.live import LiveMemory, LiveProcess
from gilscope.tracer.snapshot.tasks.watcher import TaskWatcher

from tests.snapshot.stuck import PROGRAMS, running, target_of

SCENARIOS = "two_locks", "through_gather", "through_wait", "through_generators", "wrapped_lock", "pools"


class TornMemory(LiveMemory):
    """Now and then gives a read that is cut short, is from another place, or has some wrong bytes."""

    def __init__(self, pid, generator, share):
        super().__init__(pid)
        self.generator, self.share = generator, share

    def read_upto(self, address, size):
        data, pick = super().read_upto(address, size), self.generator.randrange
        if not data or self.generator.random() > self.share:
            return data
        at = pick(len(data))
        moved = super().read_upto(address + 8 * pick(-8, 8), size)
        return [data[:at], moved, data[:at] + bytes([pick(256)]) + data[at + 1 :]][pick(3)]


class TornProcess(LiveProcess):
    generator, share = random.Random(0), 0.0

    def open_memory(self):
        return TornMemory(self.pid, self.generator, self.share)


def test_no_torn_reading_raises():
    command = sys.executable, PROGRAMS / "hangs" / "tasks.py", *SCENARIOS
    with running(*command) as process, target_of(process.pid) as target:
        view, seen = TornProcess(process.pid, target.view.space), 0
        for _ in range(4):
            view.share, watcher = 0, TaskWatcher(replace(target, view=view), is_thorough=True)
            for share in (0, *[0.002, 0.02, 0.2] * 5):
                view.share = share
                time.sleep(0.03)  # Until the loop has run again, the watcher would read nothing anew.
                deque(watcher.read(), maxlen=0)
                snapshot, _ = watcher.snapshot()
                find_cycles(snapshot.tasks)
                seen += bool(share and snapshot.tasks)
    assert seen > 20

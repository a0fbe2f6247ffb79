"""A snapshot needs nothing but a ProcessView: here, a copy of a process that has since been killed."""

import re
from dataclasses import replace
from pathlib import Path

from gilscope.tracefile.records import Need
from gilscope.tracefile.resources import Resource
from gilscope.tracer.cpython.interpreter import find_interpreter
from gilscope.tracer.process.memory import Memory
from gilscope.tracer.process.space import AddressSpace
from gilscope.tracer.process.view import ProcessView

from tests.pythons import python_for
from tests.snapshot.stuck import PROGRAMS, View, running, settled, target_of


class CopiedMemory(Memory):
    def __init__(self, view):
        maps = Path(f"/proc/{view.pid}/maps").read_text()
        edges = [(int(a, 16), int(b, 16)) for a, b in re.findall(r"^(\w+)-(\w+) r", maps, re.M)]
        with view.open_memory() as memory:
            self.parts = {start: memory.read_upto(start, end - start) for start, end in edges}

    def read_upto(self, address, size):
        for start, data in self.parts.items():
            if start <= address < start + len(data):
                found = data[address - start : address - start + size]
                return found + self.read_upto(start + len(data), size - len(found)) if size else found
        return b""


class CopiedProcess(ProcessView):
    def __init__(self, live):
        super().__init__(live.pid, AddressSpace(live.space.root))
        for module in live.space.modules:
            self.space.add(module)
        self.memory, self.ends = CopiedMemory(live), live.mapping_ends()
        self.threads = {tid: (live.thread_status(tid), live.syscall(tid)) for tid in live.thread_ids()}

    def open_memory(self):
        return self.memory

    def mapping_ends(self):
        return self.ends

    def descriptors(self):
        return {}

    def thread_ids(self):
        return list(self.threads)

    def thread_status(self, tid):
        return self.threads[tid][0]

    def syscall(self, tid):
        return self.threads[tid][1]

    def registers(self):
        return {}


def test_a_copy_of_a_dead_process_gives_the_snapshot_that_the_live_one_gave():
    # Small stacks keep the copy small.
    command = (
        "sh",
        "-c",
        'ulimit -s 512; exec "$@"',
        "sh",
        python_for("debian"),
        PROGRAMS / "stuck_threads.py",
    )
    with running(*command) as process, target_of(process.pid) as target:
        live = settled(target)
        copy = CopiedProcess(target.view)
    dead = View(replace(target, view=copy, interpreter=find_interpreter(copy.space), last_seen={}))
    assert dead.holder("forwards") == "backwards"
    assert dead.threads == live.threads
    for name, state in live.states.items():
        expected = replace(state, cpu_time=0, asleep_ns=0)
        if state.syscall in ("read", "write"):  # the copy doesn't know what a descriptor refers to
            unknown = (Need(Resource.OTHER, "a file descriptor"),)
            expected = replace(expected, needs=unknown, purpose=dead.states[name].purpose)
        if any(need.resource in (Resource.SHARED_LOCK, Resource.SHARED_SIGNAL) for need in state.needs):
            expected = replace(expected, needs=dead.states[name].needs)  # nor which memory is shared
        assert dead.states[name] == expected

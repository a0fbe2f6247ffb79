"""Starts programs that get stuck, and takes snapshots of them."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from gilscope.tracefile.recording import Recording
from gilscope.tracer.cpython.interpreter import find_interpreter
from gilscope.tracer.process import procfs
from gilscope.tracer.process.live import LiveProcess
from gilscope.tracer.process.live_space import LiveAddressSpace
from gilscope.tracer.snapshot import SnapshotTarget, take_snapshot

from tests.machine import SLOWDOWN

PROGRAMS = Path(__file__).parents[1] / "programs"


@contextmanager
def running(*command, **options):
    """The process, once it has printed "ready". It and its children are killed afterwards."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes, **options) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def target_of(pid, read_registers=None):
    with LiveAddressSpace(pid) as space:
        space.refresh()
        yield SnapshotTarget(
            process=1,
            view=LiveProcess(pid, space, read_registers),
            interpreter=find_interpreter(space),
            thread_id=lambda tid, ns_tid: tid,
        )


class View:
    """One snapshot, by thread name."""

    def __init__(self, target, **options):
        self.recording = Recording(procfs.new_header(None))
        self.taken = take_snapshot(target, self.recording, **options)
        self.snapshot = self.taken.snapshot
        self.threads = {thread.name or thread.tid: thread for thread in self.taken.threads}
        self.states = dict(zip(self.threads, self.snapshot.threads, strict=True))

    def timeless(self):
        """The states, without what grows while a thread sleeps."""
        return {name: replace(state, asleep_ns=0) for name, state in self.states.items()}

    def site(self, name):
        return self.recording.sites[self.states[name].site]

    def python(self, name):
        return [frame for frame in self.site(name).frames if frame.python]

    def wait(self, name):
        return self.states[name].waits_for

    def holder(self, name):
        """The name of the thread that this one waits for."""
        holder = self.wait(name).holder
        return next((name for name, thread in self.threads.items() if thread.ns_tid == holder), holder)


def until(target, condition, **options):
    deadline = time.monotonic() + 20 * SLOWDOWN
    while not condition(view := View(target, **options)):
        assert time.monotonic() < deadline, view.states
    return view


def settled(target):
    """A snapshot in which every thread is asleep, and none has woken since the one before."""
    last = []

    def unchanged(view):
        before, last[:] = list(last), [(state.thread, state.switches) for state in view.states.values()]
        asleep = all(state.state != "running" for state in view.states.values())
        return asleep and before == last and not any(gil.holder for gil in view.snapshot.gils)

    return until(target, unchanged)

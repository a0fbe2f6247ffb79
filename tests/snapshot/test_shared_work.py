"""Work that is shared between threads, or kept from an earlier snapshot, gives what fresh work would."""

import os
import sys
from dataclasses import replace

import pytest
from gilscope.tracer.stacks.unwind import unwind

from tests.live.harness import library, script
from tests.pythons import BUILDS, python_for
from tests.snapshot.stuck import PROGRAMS, View, running, settled, target_of, until

pytestmark = pytest.mark.live


def assert_unwound_as_if_alone(target):
    for seen in target.last_seen.values():
        capture = seen.capture
        alone = unwind(target.view.space, capture.registers, capture.stack_start, capture.stack)
        assert (seen.unwound.placed_at(capture.stack_start), seen.unwound.cut) == alone


@pytest.mark.parametrize("python", BUILDS)
@pytest.mark.parametrize(("way", "stacks"), [("lock", 1), ("different", 32)])
def test_threads_share_a_stack_only_if_it_is_the_same(python, way, stacks):
    with running(python_for(python), PROGRAMS / "parked.py", way, "33") as job, target_of(job.pid) as target:
        view = settled(target)
        assert_unwound_as_if_alone(target)
        # The first thread starts before the interpreter has specialized that code, so by other C frames.
        later = [f"parked-{number}" for number in range(1, 33)]
        assert len({view.states[name].site for name in later}) == stacks
        assert view.timeless() == View(replace(target, last_seen={})).timeless()
        if way == "lock":
            assert len({id(target.last_seen[view.threads[name].tid].unwound) for name in later}) == 1


def test_stacks_of_one_size_are_told_apart_by_their_callers(tmp_path):
    source = """
        #include <unistd.h>
        __attribute__((noinline)) void rest() { pause(); }
        extern "C" void north() { rest(); asm("nop"); }
        extern "C" void south() { rest(); asm("nop; nop"); }
    """
    program = """
        import ctypes, sys, threading, time
        for name in ("north", "south"):
            for number in range(3):
                function = ctypes.CDLL(sys.argv[1])[name]
                threading.Thread(target=function, name=f"{name}-{number}").start()
        print("ready", flush=True)
        time.sleep(100)
    """
    command = sys.executable, script(tmp_path, program), library(tmp_path, source)
    with running(*command) as job, target_of(job.pid) as target:
        view = settled(target)
        assert_unwound_as_if_alone(target)
    for name in view.states.keys() - {"MainThread"}:
        assert view.site(name).frames[2].function == name.partition("-")[0]


def test_a_sleeper_is_not_read_again_but_its_locks_holder_is(tmp_path):
    program = """
        import sys, threading, time
        lock = threading.RLock()
        def take():
            lock.acquire()
            time.sleep(100)
        lock.acquire()
        for name in "ab":
            threading.Thread(target=take, name=name).start()
        print("ready", flush=True)
        sys.stdin.readline()
        lock.release()
        time.sleep(100)
    """
    with running(sys.executable, script(tmp_path, program)) as job, target_of(job.pid) as target:
        before = settled(target)
        seen = dict(target.last_seen)
        assert [before.holder(name) for name in "ab"] == ["MainThread"] * 2
        os.write(job.stdin.fileno(), b"\n")
        until(target, lambda view: any(view.states[name].state == "syscall" for name in "ab"))
        after = settled(target)
        winner, waiter = "ba" if after.wait("a") else "ab"
        assert after.holder(waiter) == winner
        assert after.python(winner)[0].line == before.python(winner)[0].line + 1
        kept = [name for name, t in after.threads.items() if target.last_seen[t.tid] is seen[t.tid]]
        assert kept == [waiter]

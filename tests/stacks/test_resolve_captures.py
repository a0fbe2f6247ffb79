"""Unwinding and naming real captures of a process that has since died."""

from dataclasses import replace

import pytest
from gilscope.tracefile.events import Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.records import Owner
from gilscope.tracer.cpython.runtime import Runtime
from gilscope.tracer.process.live import LiveMemory
from gilscope.tracer.snapshot.threads import ThreadReader
from gilscope.tracer.stacks.merge import name_unwound, native_frames
from gilscope.tracer.stacks.symbolize import describe

from tests.pythons import BUILDS, python_for
from tests.snapshot.stuck import PROGRAMS, running, settled, target_of


@pytest.fixture(scope="module", params=BUILDS)
def site_of(request):
    with (
        running(python_for(request.param), PROGRAMS / "stuck_threads.py") as process,
        target_of(process.pid) as target,
        LiveMemory(process.pid) as memory,
    ):
        names = {thread.tid: name for name, thread in settled(target).threads.items()}
        reader = ThreadReader(target.view, memory, Runtime(memory, target.interpreter))
        captures = {names[seen.task.tid]: seen.capture for seen in reader.read_all()}
        process.kill()
        process.wait()

        def site_of(name, **changes):
            capture, space = replace(captures[name], **changes), target.view.space
            return name_unwound(capture, *native_frames(capture, space), space, target.interpreter)

        site_of.captures = captures
        yield site_of


def test_the_stack_alone_says_what_a_futex_wait_is_on(site_of):
    idle = ["event", "queue", "simple-queue", "semaphore", "shared-semaphore", "join", "pool_0"]
    expected = dict.fromkeys(idle, Kind.IDLE)
    expected |= {
        "forwards": Kind.PY_LOCK,
        "backwards": Kind.PY_LOCK,
        "left": Kind.PY_RLOCK,
        "heir": Kind.PY_RLOCK,
    }
    assert {name: site_of(name, kind=Kind.FUTEX).primitive for name in expected} == expected
    assert site_of("printer", kind=Kind.FUTEX).primitive in (Kind.PY_THREAD, Kind.PY_MUTEX)


def test_only_a_python_lock_gets_a_variable(site_of):
    assert site_of("left", type=Type.ACQUIRE, kind=Kind.PY_RLOCK).variable == "Account.lock"
    assert site_of("left", type=Type.ACQUIRE, kind=Kind.MUTEX).variable is None


def test_a_cut_or_missing_native_stack_keeps_every_python_frame(site_of):
    python = tuple(frame for frame in site_of("left").frames if frame.python)
    cut = site_of("left", stack=site_of.captures["left"].stack[:64])
    assert cut.cut
    assert (cut.frames[0].owner, cut.frames[-len(python) :]) == (Owner.SYSTEM, python)
    assert site_of("left", registers={}).frames == python


def test_an_opcodes_own_function_is_left_out(site_of, monkeypatch):
    """No build here has a tail-calling eval loop, so the interpreter's innermost frame is named as one."""
    before = site_of("left").frames
    opcode = next(frame for frame in before if frame.owner == Owner.INTERPRETER and not frame.python)

    def renamed(*arguments):
        frame = describe(*arguments)
        return replace(frame, function="_TAIL_CALL_CALL") if frame == opcode else frame

    monkeypatch.setattr("gilscope.tracer.stacks.merge.describe", renamed)
    assert site_of("left").frames == tuple(frame for frame in before if frame != opcode)


def test_a_section_belongs_to_the_frame_whose_stack_it_lies_in(site_of):
    assert site_of("left", sections=(site_of.captures["left"].stack_start, 8)).sections == (0,)


def test_a_thrown_type_is_demangled_and_a_module_is_not(site_of):
    assert site_of("left", type=Type.THROW, text="N3c105ErrorE").text == "c10::Error"
    assert site_of("left", type=Type.GIL_ENABLED, text="i").text == "i"

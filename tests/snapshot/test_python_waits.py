"""One snapshot of programs/stuck_threads.py, on every build."""

import re

import pytest
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.records import Hold, Owner
from gilscope.tracer.snapshot.waits import GONE

from tests.pythons import BUILDS, python_for
from tests.snapshot.stuck import PROGRAMS, View, running, settled, target_of

PROGRAM = PROGRAMS / "stuck_threads.py"


@pytest.fixture(scope="module", params=BUILDS)
def target(request):
    with running(python_for(request.param), PROGRAM) as process, target_of(process.pid) as target:
        yield target


@pytest.fixture(scope="module")
def view(target):
    return settled(target)


def test_every_thread_is_at_its_marked_line(view):
    lines = {
        name: number
        for number, line in enumerate(PROGRAM.read_text(encoding="utf-8").split("\n"), 1)
        if (mark := re.search(r"  # at: (.*)", line))
        for name in mark[1].split()
    }
    assert len(lines) == 10
    assert {name: view.python(name)[0].line for name in lines} == lines
    assert {view.python(name)[0].file for name in lines} == {str(PROGRAM)}


def test_python_frames_lie_between_the_native_ones_in_call_order(view):
    site = view.site("naïve-线程-🧵")
    order = "".join("P" if frame.python else frame.owner.name[0].lower() for frame in site.frames)
    names = [frame.function.rpartition(".")[2] for frame in site.frames if frame.python]
    assert names == ["__init__", "<lambda>", "größe_测试", "run", "_bootstrap_inner", "_bootstrap"]
    # sorted() is C, between the lambda and its caller.
    assert re.fullmatch(r"s+i+Pi*Pi+Pi*Pi*Pi*Pi+s+", order)
    assert not site.cut


def test_the_eval_loop_gives_way_to_the_python_frames_that_it_runs(view):
    natives = [
        f for site in view.recording.sites.values() for f in site.frames if f.owner is Owner.INTERPRETER
    ]
    assert natives
    assert not [frame for frame in natives if "EvalFrameDefault" in frame.function]


def test_rlocks_name_their_owners(view):
    assert (view.holder("left"), view.holder("right")) == ("right", "left")
    assert (view.wait("left").kind, view.wait("left").inferred) == (Kind.PY_RLOCK, False)
    assert view.states["left"].holds == (Hold(view.wait("right").lock, Kind.PY_RLOCK),)


def test_a_plain_locks_holder_is_inferred_from_its_with_block(view):
    holders = {name: view.holder(name) for name in ("forwards", "backwards", "twice", "wants-kept")}
    assert holders == {
        "forwards": "backwards",
        "backwards": "forwards",
        "twice": "twice",
        "wants-kept": "lender",
    }
    assert {(view.wait(name).kind, view.wait(name).inferred) for name in holders} == {(Kind.PY_LOCK, True)}


def test_a_lock_taken_without_a_with_block_has_no_holder(view):
    assert view.wait("both").lock == view.wait("patient").lock
    assert (view.holder("both"), view.holder("patient")) == (None, None)


def test_a_with_block_doesnt_hold_the_lock_that_its_condition_let_go(view):
    assert (view.wait("wants-borrowed").kind, view.holder("wants-borrowed")) == (Kind.PY_LOCK, None)


def test_the_probes_holds_name_a_holder_that_no_lock_records(target, view):
    main, lock = view.threads["MainThread"], view.wait("both").lock
    hold = Hold(lock | 7 << 48, Kind.PY_LOCK, site=99, since=5)
    informed = View(target, holds={main.tid: [hold]})
    assert (informed.holder("both"), informed.wait("both").inferred) == ("MainThread", False)
    assert informed.states["MainThread"].holds == (hold,)


def test_only_a_wait_with_a_timeout_is_timed(view):
    assert [name for name, state in view.states.items() if state.waits_for and state.waits_for.timed] == [
        "patient"
    ]


def test_an_rlock_whose_owner_has_ended_says_so(view):
    assert view.holder("heir") == GONE


def test_a_buffered_file_names_the_thread_that_is_writing_it(view):
    assert (view.wait("printer").kind, view.holder("printer")) == (Kind.PY_THREAD, "writer")
    assert (view.states["writer"].state, view.states["writer"].syscall) == ("syscall", "write")


def test_waiting_to_be_signalled_is_idle(view):
    idle = {name for name, state in view.states.items() if state.state == "idle"}
    assert idle == {
        "event",
        "queue",
        "simple-queue",
        "semaphore",
        "shared-semaphore",
        "join",
        "pool_0",
        "lender",
    }


def test_locks_are_named_by_their_variables(target, view):
    variables = {name: view.site(name).variable for name in view.states if view.site(name).variable}
    # Which of two locks on a line is meant takes the columns of 3.11.
    by_column = {"both": "stuck_threads.bare"} if target.interpreter.version >= (3, 11) else {}
    assert variables == by_column | {
        "forwards": "stuck_threads.second",
        "backwards": "stuck_threads.first",
        "left": "Account.lock",
        "right": "Account.lock",
        "twice": "stuck_threads.own",
        "patient": "stuck_threads.bare",
        "heir": "stuck_threads.orphan",
        "wants-borrowed": "lock",
        "wants-kept": "lock",
    }


def test_every_thread_has_a_thread_state_and_the_gil_is_free(target, view):
    assert all(thread.python for thread in view.threads.values())
    if target.interpreter.free_threaded:
        assert (view.snapshot.gils, view.taken.switch_interval) == ((), None)
    else:
        assert ([gil.holder for gil in view.snapshot.gils], view.taken.switch_interval) == ([None], 5_000_000)


def test_a_cheap_snapshot_has_the_same_waits_and_only_the_chosen_stacks(target, view):
    cheap = View(target, stacks=[view.threads["left"].tid])
    assert [s.waits_for for s in cheap.states.values()] == [s.waits_for for s in view.states.values()]
    assert list(cheap.recording.sites) == [view.states["left"].site]

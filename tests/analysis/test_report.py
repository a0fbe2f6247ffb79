"""The report as text and as JSON."""

import io
import json

import pytest
from gilscope.analysis import stacks
from gilscope.analysis.findings.suppress import SuppressionRule, Suppressions
from gilscope.analysis.report import build
from gilscope.analysis.views import text
from gilscope.analysis.views.json_report import to_json
from gilscope.analysis.words import duration, shorten
from gilscope.tracefile.events import Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.levels import Level
from gilscope.tracefile.records import Coverage, Frame, Gap, Owner, ThreadState
from gilscope.tracefile.resources import Purpose
from rich.console import Console

from tests.analysis.history import GIL, MS, History, S
from tests.analysis.test_find_hangs import gil_deadlock, twice, waiting

GREEN = "\x1b[1;32m"
EVAL = Frame("_PyEval_EvalFrameDefault", library="python3", owner=Owner.INTERPRETER)


def rendered(h, end=None, **options):
    return text.render(build([h.recording(end)]), **options)


def words(h, end=None):
    return " ".join(rendered(h, end).split())


def colored(report):
    out = io.StringIO()
    text.print_report(report, Console(file=out, force_terminal=True, color_system="standard", no_color=False))
    return out.getvalue()


def idle_dump():
    h = History(None)
    twice(h, ThreadState(h.thread("main"), "idle", h.site("serve app.py:1"), purpose=Purpose.IDLE))
    return h


def busy(level=Level.LOCKS, threads=2):
    h = History(level)
    names = [h.thread(f"worker-{n}") for n in range(threads)]
    site = h.site("crunch app.py:3")
    for turn in range(200):
        holder, start = names[turn % threads], turn * 5 * MS
        if level > Level.WAITS:
            h.hold(holder, GIL, start, start + 5 * MS)
        h.wait(names[(turn + 1) % threads], GIL, start, start + 5 * MS, holder=holder)
        h.sample(start + MS, holder, site)
    return h


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("at::autocast::(anonymous namespace)::cached_casts_mutex", "at::autocast::cached_casts_mutex"),
        ("std::vector<int> ns::f<std::pair<int, int> >(int (*)(int)) const [clone .cold]", "ns::f<…>"),
        ("a::B::operator<<(int)", "a::B::operator<<"),
        ("f(int)::{lambda(int)#1}::operator()(int) const", "f::{lambda#1}::operator()"),
        ("operator new(unsigned long)", "operator new"),
        ("take_gil.lto_priv.0", "take_gil"),
        ("<a::B as c::D>::run::h0123456789abcdef", "<a::B as c::D>::run"),
    ],
)
def test_long_native_names_are_shortened(name, short):
    assert shorten(name) == short


@pytest.mark.parametrize(
    ("ns", "shown"),
    [(0, "0"), (850, "850 ns"), (999_999, "1.00 ms"), (12_340_000, "12.3 ms"), (90 * S, "90.0 s")],
)
def test_durations_have_three_digits(ns, shown):
    assert duration(ns) == shown


def test_folding_drops_the_interpreter_but_keeps_both_ends_and_the_marked_frame():
    native = [Frame(f"step{n}", library="libext.so") for n in range(60)]
    frames = [
        Frame("PyEval_RestoreThread", owner=Owner.INTERPRETER),
        *native,
        EVAL,
        Frame("f", "a.py", 1, True),
        EVAL,
    ]
    lines = stacks.fold(frames, 8, keep=[31])
    shown = [line.function for line in lines if isinstance(line, Frame)]
    assert {"PyEval_RestoreThread", "step0", "step30", "step59", "f"} <= set(shown)
    assert len(shown) <= 9
    assert EVAL.function not in shown
    assert len(shown) + sum(len(line.frames) for line in lines if isinstance(line, stacks.Folded)) == 62


def test_full_stacks_shows_the_interpreters_frames():
    h = History(None)
    twice(h, ThreadState(h.thread("main"), "idle", h.site("f app.py:1", EVAL)))
    assert EVAL.function not in rendered(h)
    assert EVAL.function in rendered(h, full_stacks=True)


def test_names_stay_text_on_a_terminal_and_in_json():
    name = "[red]\x1b]0;x\x07\u202e\n\udc80:smile:"
    h = History(name=name, host=name)
    one, two, lock = h.thread(name), h.thread("two"), h.lock(name)
    site = h.site(Frame(name, name, 1, python=True), Frame(name, library=name), text=name)
    h.order(1, one, GIL, lock, 0, site)
    h.order(2, two, lock, GIL, site, site)
    h.hold(one, lock, 1, MS, site)
    h.wait(two, lock, 2, MS, site, holder=one)
    h.event(Type.THROW, 3, one, site=site)
    h.add(Gap(None, name, 0, 1))
    built, out = build([h.recording()]), io.StringIO()
    text.print_report(built, Console(file=out, force_terminal=True, color_system=None))
    assert r"[red]\x1b]0;x\x07\u202e\n\udc80:smile:" in out.getvalue()
    assert out.getvalue().replace("\n", "").isprintable()
    assert json.loads(json.dumps(to_json(built)))["threads"][0]["name"] == name


def test_a_dump_puts_the_deadlock_first_and_then_says_who_waits_for_whom():
    shown = words(gil_deadlock()[0])
    assert shown.startswith("The job is hung. worker holds the GIL and waits for cache_mutex, while")
    assert shown.count("worker holds the GIL and waits for cache_mutex, while") == 1
    assert shown.index("ERROR deadlock") < shown.index("What to change") < shown.index("The other threads")
    assert "bystander (tid 1003, for at least 1.00 s): waits for the GIL, held by worker" in shown


def test_a_dump_without_a_cycle_says_so_and_groups_equal_stacks():
    h = History(None)
    site = h.site("get queue.py:171", "work app.py:9")
    twice(h, *(ThreadState(h.thread(f"pool-{n}"), "idle", site) for n in range(200)))
    assert words(h).startswith("No hang or stall was seen.")
    assert "200 threads, pool-0, pool-1 and 198 more" in words(h)
    assert len(rendered(h).splitlines()) < 20


def test_a_dump_does_not_rule_out_a_cycle_where_a_holder_cannot_be_read():
    h = History(None)
    twice(h, *(waiting(h, h.thread(name), h.lock(kind=Kind.PY_LOCK), None) for name in "ab"))
    assert words(h).startswith("The job is hung. a waits for the Lock at 0x10040, while b waits for")
    assert build([h.recording()]).findings[0].proven is False


def test_a_holder_that_cannot_be_read_is_said_to_be_so():
    h = History(None)
    twice(
        h, waiting(h, h.thread("a"), h.lock(kind=Kind.PY_LOCK), None), ThreadState(h.thread("b"), "running")
    )
    assert "waits for the Lock at 0x10040, whose holder can't be read" in words(h)


def test_a_busy_process_is_said_to_be_limited_by_the_gil_and_the_code_is_blamed():
    shown = words(busy())
    assert "This process is limited by the GIL: it was held 100% of the time" in shown
    assert "GIL 200 1.00 s" in shown
    assert "1.00 s 100% crunch (app.py:3)" in shown


def test_two_hundred_threads_fit_a_screen():
    shown = rendered(busy(threads=200))
    assert "188 more threads" in shown
    assert len(shown.splitlines()) < 45
    assert max(map(len, shown.splitlines())) <= 110


def test_figures_from_windows_are_marked_as_estimates():
    h = History()
    h.add(Coverage(1, Level.WAITS, 0, 1 * S))
    h.add(Coverage(1, Level.LOCKS, 0, 100 * MS))
    h.hold(h.thread("main"), GIL, 0, 50 * MS)
    shown = words(h, 1 * S)
    assert "~10 ~500 ms" in shown
    assert "lock holds and their order 10% of the time" in shown


def test_what_was_not_measured_is_null_and_is_said_not_to_have_been_watched():
    h = busy(Level.WAITS)
    thread = to_json(build([h.recording()]))["threads"][0]
    assert (thread["gil_hold_ns"], thread["gil_acquisitions"], thread["gil_wait_ns"]) == (
        None,
        None,
        500 * MS,
    )
    assert "Not watched: GIL holds; lock holds and their order" in words(h)


def test_pauses_are_summed_by_their_cause():
    h = History(free_threaded=True)
    main, world, site = h.thread("main"), h.lock(kind=Kind.WORLD), h.site("collect app.py:2")
    h.hold(main, world, 1 * MS, 3 * MS, site)
    h.hold(main, world, 5 * MS, 9 * MS, site)
    assert "Stop-the-world" not in words(h)  # there was no other thread to stop
    h.thread("worker")
    assert "collect (app.py:2) main 2 6.00 ms 4.00 ms" in words(h)


def test_a_suppressed_finding_is_counted_but_not_shown():
    built = build([gil_deadlock()[0].recording()], Suppressions((SuppressionRule("function", "clear_*"),)))
    assert (built.findings, len(built.suppressed)) == ([], 1)
    shown = text.render(built)
    assert shown.startswith("The job is hung.")
    assert "No findings (1 suppressed)" in shown
    assert "ERROR" not in shown
    assert GREEN not in colored(built)
    assert GREEN in colored(build([idle_dump().recording()]))


def test_throws_with_equal_stacks_are_one_row():
    h = busy()
    one = h.thread("one")
    for time, function in enumerate(["fail", "fail", "other"], 3):
        h.event(Type.THROW, time, one, site=h.site(function, text="c10::Error"))
    assert [each["count"] for each in to_json(build([h.recording()]))["throws"]] == [2, 1]


def test_throws_under_different_locks_stay_apart():
    h = busy()
    one, lock = h.thread("one"), h.lock("m")
    h.event(Type.THROW, 3, one, site=h.site("fail", text="c10::Error"))
    h.event(Type.ACQUIRE, 4, one, lock)
    h.event(Type.THROW, 5, one, site=h.site("fail", text="c10::Error"))
    h.event(Type.RELEASE, 6, one, lock)
    assert [each["locks"] for each in to_json(build([h.recording()]))["throws"]] == [[], ["m"]]


def test_the_json_has_the_promised_keys():
    h = busy()
    one, two, lock = h.thread("one"), h.thread("two"), h.lock("m")
    h.order(1, one, GIL, lock, 0, h.site("ask"))
    h.order(2, two, lock, GIL)
    h.event(Type.THROW, 3, one, site=h.site("fail", text="c10::Error"))
    h.add(Gap(1, "late probes", 0, 1))
    data = json.loads(json.dumps(to_json(build([h.recording()]))))
    promised = {
        "coverage": "process level from_ns to_ns",
        "gaps": "process cause from_ns to_ns",
        "processes": "id pid host rank python free_threaded exit",
        "threads": "process tid name gil_acquisitions gil_hold_ns gil_wait_ns "
        "gilstate_ensures state waits_for stack",
        "locks": "id process name kind acquisitions contended wait_ns",
        "blame": "process lock_id lock waiter waiter_tid holder holder_tid wait_ns holder_stack",
        "throws": "process thread type count holds_gil stack",
        "findings": "id kind severity summary advice locks evidence",
    }
    for table, keys in promised.items():
        assert set(keys.split()) <= set(data[table][0]), table
    assert (data["schema"], data["duration_ns"], data["complete"], data["lost_events"]) == (1, S, True, 0)
    assert data["findings"][0]["evidence"][0]["stack"] == [
        {"function": "ask", "file": None, "line": None, "python": False}
        | {"library": "libmade.so", "build_id": None, "offset": 0x100}
    ]

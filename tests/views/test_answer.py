"""The answer comes first: the verdict, the threads behind it, the names of processes, and how they died."""

import pytest
from gilscope.analysis.report import build
from gilscope.analysis.views import text
from gilscope.analysis.views.exports import export
from gilscope.analysis.views.json_report import to_json
from gilscope.analysis.views.lanes.choice import distinct_names
from gilscope.analysis.views.sections import ending
from gilscope.tracefile.levels import Level
from gilscope.tracefile.records import End, KillReason, Need, Releaser, Snapshot, ThreadState
from gilscope.tracefile.resources import Purpose, Resource, Scope
from gilscope.tracefile.writer import save

import gilscope
from gilscope.base.errors import GilscopeError
from gilscope.ui.top_screen import TopScreen
from tests.analysis.history import GIL, MS, History, S
from tests.analysis.test_find_hangs import gil_deadlock, twice
from tests.views.test_top import screen


def words(h, **options):
    return " ".join(text.render(build([h.recording()]), **options).split())


def reading(h, thread, writer, **fields):
    need = Need(Resource.PIPE_DATA, "pipe 4711", Scope.NOBODY, (Releaser(writer),))
    return ThreadState(thread, "syscall", h.site("fetch app.py:7"), "read", needs=(need,), **fields)


def waiting_for_a_child(level=None):
    """Python reads from `sort`, which is at work, and has two idle threads. `tail` is a bystander."""
    h = History(level, pid=1001)
    h.process(pid=1002, name="sort", python=None, parent=1)
    h.process(pid=1003, name="tail", python=None, parent=1)
    main, sort, tail = (h.thread("MainThread", process) for process in (1, 2, 3))
    rest = h.site("take pool.py:3")
    idle = [ThreadState(h.thread(f"pool-{n}"), "idle", rest, purpose=Purpose.IDLE) for n in range(2)]
    twice(h, reading(h, main, 1002, asleep_ns=3 * S), *idle)
    twice(h, ThreadState(sort, "running"), process=2)
    twice(h, ThreadState(tail, "syscall", syscall="read"), process=3)
    return h


def waiting_for_each_other():
    h = History(None, pid=1001)
    h.process(pid=1002, parent=1, role="renderer")
    parent, child = h.thread("MainThread"), h.thread("MainThread", 2)
    twice(h, reading(h, parent, 1002))
    twice(h, reading(h, child, 1001), process=2)
    return h


@pytest.mark.parametrize("level", [None, Level.WAITS])
def test_a_working_thread_has_its_stack_and_the_idle_are_summed(level):
    h = waiting_for_a_child(level)
    shown = words(h)
    assert (
        "MainThread (tid 1001, for at least 3.00 s): waits for data on pipe 4711, which sort (pid 1002) "
        "could write fetch app.py:7"
    ) in shown
    assert "sort (pid 1002): runs" in shown
    assert "2 threads are idle: pool-0 and pool-1." in shown
    assert "Also in the job, without Python: tail (pid 1003)." in shown
    assert "in python app.py (pid 1001, Python 3.11.7, 3 threads)" in shown
    assert "pool.py:3" not in shown
    assert "pool.py:3" in words(h, full_stacks=True)


def test_the_json_says_what_each_thread_waits_on():
    main, sort, _, idle, _ = to_json(build([waiting_for_a_child().recording()]))["threads"]
    assert main["waits_on"] == {"resource": "pipe_data", "name": "pipe 4711", "idle": False, "since_ns": -S}
    assert (sort["waits_on"], idle["waits_on"]["idle"]) == (None, True)


def test_the_json_has_a_stack_that_only_an_earlier_snapshot_took():
    h = History(Level.WAITS)
    main = h.thread("main")
    for time, site in ((S, h.site("fetch app.py:7")), (2 * S, 0)):
        h.add(Snapshot(1, time, (ThreadState(main, "syscall", site, "read"),)))
    assert to_json(build([h.recording()]))["threads"][0]["stack"][0]["function"] == "fetch"


def test_a_hung_jobs_tables_are_left_out_unless_asked_for():
    h, main, worker, _ = gil_deadlock(Level.LOCKS)
    h.wait(main, GIL, MS, 2 * MS, holder=worker)
    assert "Most contended locks" not in words(h)
    assert "the tables of the GIL and locks are left out" in words(h)
    assert "Most contended locks" in words(h, full_stacks=True)


def test_top_shows_the_verdict_only_of_a_stuck_job():
    view = TopScreen()
    view.update(gil_deadlock(Level.LOCKS)[0].run(), 0)
    assert screen(view).splitlines()[1].startswith("The job is hung. worker holds the GIL")
    view.update(waiting_for_a_child(Level.LOCKS).run(), 0)
    assert "The job" not in screen(view)
    assert "No hang" not in screen(view)


def test_evidence_in_two_processes_is_headed_by_role(tmp_path):
    h = waiting_for_each_other()
    assert "renderer (pid 1002) waits for data on pipe 4711: > fetch app.py:7" in words(h)
    report = build([h.recording()])
    assert {item["thread"] for item in to_json(report)["findings"][0]["evidence"]} == {"MainThread"}
    export(report, "html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.index('<p class="verdict error"><b>The job is hung.</b>') < page.index("<h2>")
    assert '<h3>renderer <span class="role">(pid 1002) waits for data' in page
    assert "<title>renderer (pid 1002)</title>" in page
    assert "held by" not in page.partition("<svg")[2].partition("</svg>")[0]


def test_siblings_that_share_a_role_are_numbered_in_order_of_start():
    h = History(rank=1, pid=900)
    for pid, start, end in ((1001, 2, 5), (800, 1, 5), (700, 6, None), (600, 7, None)):
        h.process(pid=pid, parent=1, role="loader", rank=1, start=start * S, end=end and end * S)
    h.process(parent=1, role="renderer", pid=500)
    h.thread("MainThread", 2)
    run = h.run(9 * S)
    assert {process.pid: process.title for process in run.processes} == {
        900: "rank 1",
        800: "loader 0 of rank 1",
        1001: "loader 1 of rank 1",
        700: "loader 0 of rank 1",  # all of the first two had ended
        600: "loader 1 of rank 1",
        500: "renderer",
    }
    assert list(distinct_names(run).values()) == ["loader 1 of rank 1"]


def test_every_death_is_told_with_whose_signal_it_was():
    told = {"told_to_end": 5 * S, "end": 6 * S}
    h = History(exit=-15, **told)
    h.process(parent=1, role="worker", exit=-9, end=S)
    script = h.process(parent=1, name="sh", python=None, exit=2, end=2 * S)
    h.process(parent=script, name="grep", python=None, exit=1, end=S)
    h.process(parent=script, name="yes", python=None, exit=-13, end=S)
    h.process(parent=1, name="stubborn", exit=-9, killed=KillReason.GRACE, **told)
    h.process(parent=1, name="faulty", exit=-11, **told)
    for _ in range(50):
        h.process(parent=1, name="job", exit=1, end=3 * S)
    recording = h.recording(6 * S)
    recording.add(End(6 * S, "duration"))
    assert list(ending.sentences(build([recording]).run)) == [
        "At 1.00 s, worker (pid 200) was killed by SIGKILL, which gilscope did not send.",
        "At 2.00 s, sh (pid 300) exited with status 2.",
        "From 3.00 s on, job (pid 800), job (pid 900) and 48 more exited with status 1.",
        "At 5.00 s, gilscope told the job to end, because of --duration. 1.00 s later, python app.py "
        "(pid 100) was killed by SIGTERM, which gilscope sent.",
        "At 6.00 s, faulty (pid 700) was killed by SIGSEGV, which gilscope did not send.",
        "gilscope killed stubborn (pid 600) with SIGKILL, when the time of --grace was up.",
    ]


def test_the_api_takes_the_length_of_a_stall(tmp_path):
    h = History(None)
    need = Need(Resource.SOCKET_DATA, "a socket")
    twice(h, ThreadState(h.thread("main"), "syscall", h.site("ask app.py:2"), needs=(need,), asleep_ns=3 * S))
    save(h.recording(), path := tmp_path / "dump.gilscope")
    assert gilscope.load(path).verdict.state == "healthy"
    assert gilscope.load(path, stall=2).verdict.state == "stalled"
    with pytest.raises(GilscopeError, match="stall can't be -1"):
        gilscope.load(path, stall=-1)

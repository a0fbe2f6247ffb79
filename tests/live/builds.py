"""What the tests of interpreters, process trees and containers share."""

import json
import os
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress
from functools import cache

from gilscope.tracefile.levels import Level
from gilscope.tracefile.reader import open_trace

from gilscope.base.errors import GilscopeError
from tests.live.harness import PROGRAMS, TIMEOUT_S, attached, tell
from tests.live.test_gil import takes_between_ensures

TOUR = PROGRAMS / "tour.py"
HOLDS, DEPTH, BRIEF = 211, 150, 12
ON_CUE = "import runpy, sys; print(flush=True); input(); runpy.run_path(sys.argv[1], run_name='__main__')"


def on_cue(folder, process, *flags, pid=None):
    """Attaches to a process that runs ON_CUE and has said so."""
    with attached(folder, pid or process.pid, "--max-overhead", 0, *flags) as recorded:
        tell(process)
        recorded.stdout = process.stdout.read()
        recorded.process.wait(TIMEOUT_S)
    return recorded


@cache
def config(python):
    """Its sysconfig variables, and `version` as a tuple."""
    values = "[s.get_config_vars(), s.get_path('include'), sys.version_info]"
    source = f"import json, sys, sysconfig as s; print(json.dumps({values}))"
    variables, include, version = json.loads(subprocess.check_output([python, "-c", source]))
    return {**variables, "include": include, "version": tuple(version[:3])}


def headers(python):
    return f"-I{config(python)['include']}"


@contextmanager
def announcing_probes(folder):
    """Answers programs/probed.py from the trace that grows in this folder. Gives the environment for that."""
    over = threading.Event()

    def is_probed(pid, since):
        with suppress(GilscopeError):  # the file may have no header yet
            for recording in map(open_trace, folder.glob("*.gilscope")):
                ids = {process.id for process in recording.processes.values() if process.pid == pid}
                windows = (each for each in recording.coverage.values() if each.level == Level.LOCKS)
                return any(each.process in ids and each.end >= since for each in windows)
        return False

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            pid, since = map(int, self.rfile.readline().split())
            while not over.wait(0.25) and not is_probed(pid, since):
                pass

    with socketserver.ThreadingUnixStreamServer(str(folder / "probed"), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield {**os.environ, "PYTHONPATH": str(PROGRAMS), "PROBED": server.server_address}
        finally:
            over.set()
            server.shutdown()


def names(stack):
    return [frame["function"] for frame in stack]


def site_of(recorded, variable):
    """The stack where the Python lock with this name was taken."""
    sites = open_trace(recorded.path).sites.values()
    found = [site for site in sites if (site.variable or "").endswith(f".{variable}")]
    assert found, {site.variable for site in sites}
    return max(found, key=lambda site: len(site.frames))


def lock_named(recorded, variable):
    found = [lock for lock in recorded.json["locks"] if lock["name"].endswith(f".{variable}")]
    assert len(found) == 1, [lock["name"] for lock in recorded.json["locks"]]
    return found[0]


def check_counts(recorded, gil=True):
    """Of tour.py."""
    assert (recorded.json["lost_events"], recorded.json["complete"]) == (0, True)
    assert {each["kind"] for each in recorded.findings()} <= {"gil-hog"}  # no thread is made to let go
    plain, nested = lock_named(recorded, "plain"), lock_named(recorded, "nested")
    assert (plain["kind"], plain["acquisitions"]) == ("py_lock", 2 * HOLDS)
    assert (nested["kind"], nested["acquisitions"]) == ("py_rlock", HOLDS)
    assert takes_between_ensures(recorded.path, "gil") == ((HOLDS, HOLDS) if gil else (0, 0))


def check_frames(recorded):
    lines = json.loads(recorded.stdout.splitlines()[-1])["lines"]
    frames = site_of(recorded, "marker").frames
    python = [frame for frame in frames if frame.python]
    assert [(f.function, f.line) for f in python[:3]] == [(n, lines[n]) for n in ("𠮷", "计数", "größe")]
    assert all(frame.file.endswith("tour.py") for frame in python[:3])
    assert python[-1].function.endswith("_bootstrap")
    # sorted() is C, so native frames lie between its caller and its key function.
    assert frames.index(python[2]) - frames.index(python[1]) > 1


def check_depth(recorded):
    deep, deeper = site_of(recorded, "deep"), site_of(recorded, "deeper")
    assert [frame.function for frame in deep.frames].count("descend") == DEPTH + 1
    assert deeper.cut
    assert [frame.function for frame in deeper.frames].count("descend") > 200


def check_thread_names(recorded):
    wanted = {"MainThread", "locks", "gil", "名前-𠮷", "deep", *(f"brief-{n}" for n in range(BRIEF))}
    assert wanted - {thread["name"] for thread in recorded.json["threads"]} == set()


def check_tour(recorded):
    assert recorded.status == 0, recorded.stderr
    for check in (check_counts, check_frames, check_depth, check_thread_names):
        check(recorded)

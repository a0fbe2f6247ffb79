"""Starts programs that hang, looks at them with `dump` or `record`, and checks the answer."""

import json
import os
import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from tests.live import harness
from tests.live.harness import PROGRAMS, findings, functions, read_until, running, threads_of
from tests.machine import SLOWDOWN

HANGS = PROGRAMS / "hangs"
STALL = "--stall", 1
# Longer than --stall, and than the time for which a hang must last if another thread keeps running.
SETTLE_S = 2.5 * SLOWDOWN
GIVE_UP_S = 60 * SLOWDOWN  # for a recording whose --stop-on never fires
_WARNINGS = "stall", "exit-blocked"


@dataclass(frozen=True)
class Answer:
    """What a report must say. `kinds` has the right kinds of finding, any one of which will do."""

    kinds: str
    threads: tuple = ()  # that the finding shows
    frames: tuple = ()  # functions in its stacks
    words: tuple = ()  # in its summary, notes or advice
    processes: int = 1  # that it involves, at least
    stall_s: int = 1  # for a recording, which also sees the program load its libraries
    may_end: bool = False  # a thread that runs on could end the hang, so --stop-on needs `stall` for it

    def check(self, report, text):
        """The cause is the only error, the verdict tells of it, and the text has its stacks."""
        kinds = self.kinds.split(",")
        found = [each for each in findings(report) if each["kind"] in kinds]
        assert len(found) == 1, text
        finding = found[0]
        is_warning = finding["kind"] in _WARNINGS
        assert finding["severity"] == ("warning" if is_warning else "error"), text
        assert [each for each in findings(report, "error") if each is not finding] == [], text
        assert "gil-hog" not in {each["kind"] for each in findings(report)} or is_warning, text
        states = {"stall": ["stalled"], "exit-blocked": ["hung", "stalled"]}.get(finding["kind"], ["hung"])
        assert report["verdict"]["state"] in states, text
        assert finding["summary"] in report["verdict"]["summary"], text
        assert set(self.threads) <= threads_of(finding), text
        assert len(finding["processes"]) >= self.processes, text
        said = " ".join([finding["summary"], finding["advice"], *finding["notes"]])
        assert [word for word in self.words if word not in said] == [], text
        assert [name for name in self.frames if name not in functions(finding) or name not in text] == [], (
            text
        )


@pytest.fixture(scope="session")
def engine_environment(tmp_path_factory):
    """An environment in which the programs of programs/hangs find their native library."""
    folder, source = tmp_path_factory.mktemp("engine"), (HANGS / "engine.c").read_text()
    built = harness.library(folder, source, "-g", "-fopenmp", "-D_GNU_SOURCE", name="engine.c")
    return {**os.environ, "ENGINE": str(built), "TMPDIR": str(folder)}


@contextmanager
def silent_socket():
    """Gives a socket on which nothing ever comes, since this process has its other end."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield theirs


@contextmanager
def started(*command, **options):
    """Runs a program, and waits until it says that it is ready."""
    with silent_socket() as stdin, running(*command, stdin=stdin, **options) as process:
        read_until(process.stdout, "ready")
        yield process


def dump_with_text(folder, *pids):
    """Returns the JSON and the text of one dump."""
    path = harness.new_path(folder)
    done = harness.run("dump", "-o", path, *STALL, "-p", *pids)
    assert done.returncode == 0, done.stderr
    return json.loads(harness.run("report", "--json", *STALL, path).stdout), done.stdout


def check_by_dump(folder, command, answer, **options):
    with started(*command, **options) as process:
        time.sleep(SETTLE_S)
        report, text = dump_with_text(folder, process.pid)
    assert text.startswith("The job "), text
    answer.check(report, text)


def record_with_text(folder, command, *flags, stall=STALL, **options):
    """Returns the JSON of a recording, and the Recorded, which has its text."""
    with silent_socket() as stdin:
        recorded = harness.record(
            folder, *command, flags=(*stall, "--grace", 1, *flags), stdin=stdin, **options
        )
    return report_of(recorded, stall), recorded


def report_of(recorded, stall=STALL):
    done = harness.run("report", "--json", *stall, recorded.path)
    assert done.stdout, done.stderr + recorded.stderr
    return json.loads(done.stdout)


def check_by_record(folder, command, answer, **options):
    flags = "--stop-on", answer.kinds + ",stall" * answer.may_end, "--duration", GIVE_UP_S
    report, recorded = record_with_text(folder, command, *flags, stall=("--stall", answer.stall_s), **options)
    answer.check(report, recorded.stderr)
    assert "because of --stop-on" in " ".join(recorded.stderr.split()), recorded.stderr


def summaries(report, *severities):
    return [f"{each['kind']}: {each['summary']}" for each in findings(report, *severities)]


WAYS = {"dump": check_by_dump, "record": check_by_record}

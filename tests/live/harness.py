"""Runs the real `gilscope` command on real processes, which it starts itself and ends by their ids."""

import json
import os
import select
import signal
import subprocess
import sys
import sysconfig
import textwrap
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gilscope.tracer.process import procfs

import gilscope
from tests.machine import SLOWDOWN

GILSCOPE = str(Path(sysconfig.get_path("scripts"), "gilscope"))
if not Path(GILSCOPE).exists():
    GILSCOPE = str(Path(sys.executable).with_name("gilscope"))
PROGRAMS = Path(__file__).parents[1] / "programs"
CASES = PROGRAMS / "cases"
WORKLOADS = Path(__file__).parents[2] / "benchmarks" / "workloads"
TIMEOUT_S = 100 * SLOWDOWN
engine_flags = []  # that `record` and `launched` add. The `source` fixture sets them.


@dataclass
class Recorded:
    """A finished `gilscope record`."""

    path: Path
    status: int = None
    stdout: str = ""
    stderr: str = ""

    @cached_property
    def trace(self):
        assert self.path.exists(), self.stderr
        return gilscope.load(self.path)

    @cached_property
    def json(self):
        return self.trace.to_dict()

    def findings(self, *severities):
        return findings(self.json, *severities)

    def finding(self, kind, severity="error"):
        """The one finding of this kind and severity."""
        found = [each for each in self.findings(severity) if each["kind"] == kind]
        assert len(found) == 1, self.stderr
        return found[0]

    def thread(self, name):
        found = [thread for thread in self.json["threads"] if thread["name"] == name]
        assert len(found) == 1, self.json["threads"]
        return found[0]


def findings(report, *severities):
    return [each for each in report["findings"] if each["severity"] in (severities or ("error", "warning"))]


def functions(finding):
    """Of all its stacks, as one text to search."""
    return "\n".join(frame["function"] or "" for side in finding["evidence"] for frame in side["stack"])


def threads_of(finding):
    return {side["thread"] for side in finding["evidence"]}


def script(folder, source, name="program.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return path


def library(folder, source, *flags, name="native.cc"):
    """Builds C or C++ as wheels are built: optimized, without frame pointers. Returns the .so."""
    output = (folder / name).with_suffix(".so")
    compiler = "c++" if name.endswith(".cc") else "cc"
    options = ["-O2", "-fomit-frame-pointer", "-fno-optimize-sibling-calls", "-shared", "-fPIC", "-pthread"]
    subprocess.run([compiler, *options, script(folder, source, name), "-o", output, *flags], check=True)
    return output


@contextmanager
def running(*command, **options):
    """A process with pipes, for keeping in step with it. It and its descendants are ended afterwards."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **{**pipes, **options}) as process:
        try:
            yield process
        finally:
            for pid in [*procfs.descendants(process.pid), process.pid] if process.poll() is None else ():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def tell(process, line=""):
    print(line, file=process.stdin, flush=True)


def run(*arguments, **options):
    with running(GILSCOPE, *arguments, stderr=subprocess.PIPE, **options) as process:
        stdout, stderr = process.communicate(timeout=TIMEOUT_S)
    assert "bug in gilscope" not in stderr, stderr
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def new_path(folder):
    return folder / f"trace-{len(list(folder.glob('trace-*')))}.gilscope"


def record(folder, *command, flags=(), **options):
    path = new_path(folder)
    done = run("record", "-o", path, *engine_flags, *flags, "--", *command, **options)
    return Recorded(path, done.returncode, done.stdout, done.stderr)


def dump(pid, *flags):
    done = run("dump", "--json", "-p", pid, *flags)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)


def read_until(stream, text):
    """What a pipe gives, up to and perhaps beyond `text`. Bypasses the stream's buffer."""
    seen, deadline = b"", time.monotonic() + TIMEOUT_S
    while text.encode() not in seen:
        assert select.select([stream], [], [], max(0, deadline - time.monotonic()))[0], seen.decode()
        piece = os.read(stream.fileno(), 65536)
        assert piece, seen.decode()
        seen += piece
    return seen.decode(errors="replace")


@contextmanager
def attached(folder, pid, *flags, **options):
    """Records while the block runs, then sends Ctrl-C. The Recorded has the recorder as `.process`.

    The report is sent to stderr, so that it is where it is for a launched command.
    """
    recorded = Recorded(new_path(folder))
    command = GILSCOPE, "record", "-o", recorded.path, "-p", pid, *flags
    with running("sh", "-c", 'exec "$@" >&2', "sh", *command, stderr=subprocess.PIPE, **options) as recorder:
        recorded.process = recorder
        recorded.stderr = read_until(recorder.stderr, "recording")
        yield recorded
        recorder.send_signal(signal.SIGINT)
        recorded.stderr += recorder.communicate(timeout=TIMEOUT_S)[1]
        recorded.status = recorder.returncode
    assert "bug in gilscope" not in recorded.stderr, recorded.stderr


@contextmanager
def launched(folder, *command, flags=(), before=(), **options):
    """Records a command while the block runs, then waits for the end. The recorder is in `.process`."""
    recorded = Recorded(new_path(folder))
    whole = *before, GILSCOPE, "record", "-o", recorded.path, *engine_flags, *flags, "--", *command
    with running(*whole, **{"stderr": subprocess.PIPE, **options}) as recorder:
        recorded.process = recorder
        yield recorded
        stdout, stderr = recorder.communicate(timeout=TIMEOUT_S)
        recorded.stdout += stdout or ""
        recorded.stderr += stderr or ""
        recorded.status = recorder.returncode


def wait_until(condition):
    """For a state that no pipe can announce, such as that a process has gone to sleep."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result

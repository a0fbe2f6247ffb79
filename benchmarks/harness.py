"""Runs a workload, and attaches a tool to it before it starts its timed part."""

import contextlib
import itertools
import json
import math
import os
import platform
import re
import signal
import statistics
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from gilscope.tracefile.reader import open_trace

HERE = Path(__file__).resolve().parent
BIN = Path(sys.executable).parent
GILSCOPE = BIN / "gilscope"
# Without these, glibc's trimming of the heap moves an untraced run of train by a third.
_STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": "1073741824", "MALLOC_MMAP_THRESHOLD_": "33554432"}
_SILENT_START_S = 1


class Failed(Exception):
    """A run gave no figure that can be trusted."""


@dataclass(frozen=True)
class Workload:
    name: str
    python: str  # a name of tests/pythons.py
    size: float  # its argument: two to five seconds of work
    imports: str = ""

    @property
    def script(self):
        return HERE / "workloads" / f"{self.name}.py"


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("train", "torch-2.13", 4, "torch torch._dynamo"),
        Workload("echo", "pyenv-3.11", 3),
        Workload("web", "pyenv-3.11", 5),
        Workload("spin", "pyenv-3.11", 2),
        Workload("neighbour", "pyenv-3.11", 1),
    )
}


@dataclass(frozen=True)
class Timing:
    seconds: float  # of the timed part; for the web server, of one request at full load
    p99: float | None = None


class ForkServer(contextlib.AbstractContextManager):
    """Copies of one workload, each forked from a process that has already paid for the imports."""

    def __init__(self, workload, python, scratch, launcher=()):
        self._workload = workload
        self._arguments = []
        if workload.name == "spin":
            library = scratch / "spin.so"
            source = workload.script.with_suffix(".c")
            subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "-pthread", "-o", library, source], check=True)
            self._arguments = [str(library)]
        if workload.name == "neighbour":
            self._bystander = scratch / "bystander"
            subprocess.run(["gcc", "-O2", "-o", self._bystander, HERE / "workloads/bystander.c"], check=True)
        command = [*launcher, python, HERE / "fork_server.py", workload.imports, workload.script]
        pipe = subprocess.PIPE
        streams = {"stdin": pipe, "stdout": pipe, "stderr": subprocess.DEVNULL if launcher else None}
        self._process = subprocess.Popen(
            command, **streams, text=True, start_new_session=True, env=os.environ | _STEADY_HEAP
        )

    def __exit__(self, *exception):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def end(self):
        """Lets the server and its launcher end by themselves."""
        self._process.stdin.close()
        if status := self._process.wait():
            raise Failed(f"the launcher ended with status {status}")

    def time(self, scale):
        """Runs one copy to its end."""
        self.fork(scale)
        self.start()
        return self.finish()

    def fork(self, scale):
        """The PID of a new copy, which waits for start()."""
        self._size = self._workload.size * scale
        self._send(json.dumps([str(self._size), *self._arguments]))
        self._pid = int(self._receive())
        return self._pid

    def start(self):
        self._send("")

    def finish(self):
        first = self._receive()
        if first.startswith("ended"):
            raise Failed(f"the workload {first}")
        if self._workload.name == "web":
            timing = _load(int(first), max(1, round(self._size)))
            self._send("")
        elif self._workload.name == "neighbour":
            timing = Timing(float(subprocess.run(self._bystander, check=True, capture_output=True).stdout))
            self._send("")
        else:
            timing = Timing(float(first))
        if (last := self._receive()) != "ended 0":
            raise Failed(f"the workload {last}")
        return timing

    def abandon(self):
        os.kill(self._pid, signal.SIGKILL)
        while not self._receive().startswith("ended"):
            pass

    def _send(self, line):
        print(line, file=self._process.stdin, flush=True)

    def _receive(self):
        if line := self._process.stdout.readline():
            return line.strip()
        raise Failed(f"{self._workload.name} could not start")


def _load(port, seconds):
    command = ["wrk", "-t1", "-c8", f"-d{seconds}s", "--latency", f"http://127.0.0.1:{port}/"]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    rate = float(re.search(r"Requests/sec:\s*([\d.]+)", text)[1])
    number, unit = re.search(r"99%\s+([\d.]+)(us|ms|s)", text).groups()
    return Timing(1 / rate, float(number) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit])


class Tool(contextlib.AbstractContextManager):
    """A tracer's process. The constructor returns once it has printed the word `ready`, if there is one."""

    def __init__(self, command, ready):
        environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
        )
        self._lines = []
        if ready:
            self._read_until(ready)
        else:
            time.sleep(_SILENT_START_S)
        self._reader = threading.Thread(target=self._lines.extend, args=(self.process.stdout,))
        self._reader.start()

    def _read_until(self, ready):
        for line in self.process.stdout:
            self._lines.append(line)
            if re.match(rf"(\S+ )?{ready}\b", line):
                return
        self.process.wait()
        raise Failed(self._last_words())

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    def wait(self):
        status = self.process.wait()
        self._reader.join()
        if status:
            raise Failed(self._last_words())

    def _last_words(self):
        lines = [line.strip() for line in self._lines if line.strip()]
        return f"status {self.process.returncode}: {' '.join(lines[-2:])}"


def record(pid, trace, level="locks", limit=0):
    trace.unlink(missing_ok=True)
    options = ["-o", trace, "--level", level, "--max-overhead", str(limit), "-p", str(pid)]
    return Tool([GILSCOPE, "record", *options], "recording")


def count_events(trace):
    """The events in a trace, which must be whole, with a probed interpreter and nothing lost."""
    recording = open_trace(trace)
    events = sum(len(batch) for batch in recording.events())
    if lost := sum(gap.lost for gap in recording.gaps):
        raise Failed(f"{lost:,} events lost, {events:,} kept")
    if not recording.complete or any(process.problem for process in recording.processes.values()):
        raise Failed("the trace is incomplete")
    return events


def median_with_interval(values):
    """The median, and the narrowest two of the values that enclose the true one with 95% confidence.

    That holds for any distribution. It needs six values, and with fewer this gives their range.
    """
    values, count = sorted(values), len(values)
    below = itertools.accumulate(math.comb(count, n) / 2**count for n in range(count))
    skipped = max(0, sum(chance <= 0.025 for chance in below) - 1)
    return statistics.median(values), values[skipped], values[-1 - skipped]


def times(ratios):
    return "{:.2f}\N{MULTIPLICATION SIGN} ({:.2f} to {:.2f})".format(*median_with_interval(ratios))


def hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    return f"{os.cpu_count()} cores of {cpu}, Linux {platform.release()}, {' '.join(platform.libc_ver())}"


def print_table(head, rows):
    for row in (head, ["---"] * len(head), *rows):
        print("|", " | ".join(cell.replace("|", "/") for cell in row), "|")
    print(flush=True)

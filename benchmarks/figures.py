"""What the recorder and the analysis themselves cost: start, stop, rate, memory, disk and time."""

import re
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from gilscope.tracefile.reader import open_trace
from gilscope.tracefile.writer import TraceWriter

from benchmarks.harness import GILSCOPE, WORKLOADS, Failed, ForkServer, count_events, print_table, record
from gilscope.base.output import create
from tests.pythons import python_for

_ENDLESS = 10_000  # a scale that outlasts every recording here
_SPIN_SECONDS = 20  # at most: its trace grows by megabytes a second
# A child's peak memory starts at its parent's, so a small process stands between.
_TIME = """
import resource, subprocess, sys, time
start = time.monotonic()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _fork_server(name, options, scratch):
    return ForkServer(WORKLOADS[name], options.python or python_for(WORKLOADS[name].python), scratch)


def _record_for(seconds, pid, trace):
    """Returns the seconds to start, those from Ctrl-C to the trace's last byte, and samples of memory."""
    called = time.monotonic()
    with record(pid, trace) as tool:
        started = time.monotonic()
        memory = []
        for _ in range(10):
            time.sleep(seconds / 10)
            found = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{tool.process.pid}/status").read_text())
            if not found:
                raise Failed("the recorder ended early")
            memory.append(int(found[1]) / 1024)
        interrupted = time.time()
        tool.process.send_signal(signal.SIGINT)
        tool.wait()
    return started - called, trace.stat().st_mtime - interrupted, memory


def _timed(*arguments):
    """The seconds and the peak megabytes of a gilscope command."""
    done = subprocess.run(
        [sys.executable, "-ISc", _TIME, GILSCOPE, *arguments], capture_output=True, text=True
    )
    if done.returncode:
        raise Failed(f"`gilscope {arguments[0]}` failed: {done.stderr.strip()[-200:]}")
    seconds, kilobytes = map(float, done.stdout.split())
    return seconds, kilobytes / 1024


def _start_and_stop(options, scratch):
    trace = scratch / "train.gilscope"
    with _fork_server("train", options, scratch) as forks:
        pid = forks.fork(_ENDLESS)
        forks.start()
        runs = [_record_for(1, pid, trace) for _ in range(options.pairs)]
    starts, stops, memories = zip(*runs, strict=True)
    yield "train: from the command to `recording`", f"{statistics.median(starts):.2f} s"
    yield "train: from Ctrl-C to the finished trace", f"{statistics.median(stops):.2f} s"
    yield "train: the recorder's memory", f"{max(map(max, memories)):.0f} MB"


def _sustained(name, seconds, options, scratch):
    trace = scratch / f"{name}.gilscope"
    with _fork_server(name, options, scratch) as forks:
        pid = forks.fork(_ENDLESS)
        forks.start()
        _, _, memory = _record_for(seconds, pid, trace)
    events = count_events(trace)
    label = f"{name} for {seconds:g} s"
    yield f"{label}: events, none lost", f"{events:,}, or {events / seconds:,.0f} a second"
    yield f"{label}: bytes an event on disk", f"{trace.stat().st_size / events:.1f}"
    yield (
        f"{label}: the recorder's memory at a tenth, half and the end",
        f"{memory[0]:.0f}, {memory[4]:.0f} and {memory[-1]:.0f} MB",
    )
    taken, peak = _timed("report", trace)
    yield f"{label}: `report`", f"{taken:.2f} s ({taken / seconds:.0%} of the time recorded), {peak:.0f} MB"
    if name == "echo":
        for millions in options.millions:
            long = _repeat(trace, millions * 10**6, scratch / "long.gilscope")
            taken, peak = _timed("report", long)
            yield (
                f"`report` on that trace, repeated to {millions} million events",
                f"{taken:.1f} s, {peak:.0f} MB",
            )
            long.unlink()
    trace.unlink()


def _repeat(trace, events, path):
    """Writes a trace in which the events of `trace` happen again and again, in the same threads."""
    recording = open_trace(trace)
    table = np.concatenate(list(recording.events()))
    period = int(table["time"][-1] - table["time"][0]) + 1
    turns = -(-events // len(table))
    more = (turns - 1) * period
    with create(path) as file:
        writer = TraceWriter(file, recording.header)
        for entry in (*recording.processes.values(), *recording.threads.values(), *recording.sites.values()):
            writer.add(entry)
        for window in recording.coverage.values():
            writer.add(replace(window, end=window.end + more))
        for turn in range(turns):
            writer.add_events(table[: events - turn * len(table)])
            table["time"] += period
        writer.close(replace(recording.end, time=recording.end.time + more))
    return path


def _help(options):
    yield "`gilscope --help`", f"{statistics.median(_timed('--help')[0] for _ in range(options.pairs)):.2f} s"


def run(options, scratch):
    """Prints the table, and returns whether every run gave a figure."""
    rows, sound = [], True
    for name, figures in {
        "train": _start_and_stop(options, scratch),
        "echo": _sustained("echo", options.soak, options, scratch),
        "spin": _sustained("spin", min(options.soak, _SPIN_SECONDS), options, scratch),
        "--help": _help(options),
    }.items():
        try:
            rows.extend(figures)
        except Failed as failure:
            rows.append((name, f"failed: {failure}"))
            sound = False
    print("The recorder and the analysis, at `--level locks` with no limit on overhead.\n")
    print_table(["", "measured"], rows)
    return sound

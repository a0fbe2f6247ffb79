"""How much each level of gilscope, and each peer, slows a workload down."""

import random
import re
import statistics
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import (
    BIN,
    GILSCOPE,
    HERE,
    WORKLOADS,
    Failed,
    ForkServer,
    Timing,
    Tool,
    count_events,
    print_table,
    record,
    times,
)
from tests.pythons import python_for

_HELGRIND_SCALE = 0.02
_PROFILER_PYTHON = "conda-3.15"


def _attached(forks, scale, attach):
    """Starts a copy of the workload under the Tool that attach(pid) returns, and returns that."""
    pid = forks.fork(scale)
    try:
        tool = attach(pid)
    except Failed:
        forks.abandon()
        raise
    forks.start()
    return tool


def _gilscope(level, limit, forks, scale, scratch):
    trace = scratch / "run.gilscope"
    with _attached(forks, scale, lambda pid: record(pid, trace, level, limit)) as tool:
        timing = forks.finish()
        tool.wait()
    count_events(trace)
    return timing


def _launched(workload, python, scale, scratch, launcher=()):
    with ForkServer(workload, python, scratch, launcher) as forks:
        timing = forks.time(scale)
        forks.end()
    return timing


def _preload(workload, python, scale, scratch):
    trace = scratch / "run.gilscope"
    launcher = GILSCOPE, "record", "--force", "--engine", "preload", "-o", trace, "--"
    timing = _launched(workload, python, scale, scratch, launcher)
    count_events(trace)
    return timing


def _thread_sanitizer(workload, python, scale, scratch):
    """Its runtime watches the pthread calls of a program that was not compiled for it."""
    runtime = subprocess.check_output(["gcc", "-print-file-name=libtsan.so"], text=True).strip()
    settings = f"LD_PRELOAD={runtime}", f"TSAN_OPTIONS=detect_deadlocks=1 exitcode=0 log_path={scratch}/tsan"
    # It needs a layout of the address space that a kernel's randomization may not leave it.
    return _launched(workload, python, scale, scratch, ("setarch", "-R", "env", *settings))


def _sampling_profiler(forks, scale, scratch):
    def attach(pid):
        profiler = python_for(_PROFILER_PYTHON), "-m", "profiling.sampling", "attach", "--all-threads"
        return Tool([*profiler, "--collapsed", "-o", scratch / "profile", str(pid)], ready=None)

    with _attached(forks, scale, attach) as tool:
        timing = forks.finish()
        tool.wait()
    return timing


def _textbook(forks, scale, scratch):
    def attach(pid):
        return Tool([sys.executable, HERE / "textbook.py", str(pid)], "counting")

    with _attached(forks, scale, attach) as tool:
        timing = forks.finish()
        tool.wait()
    return timing


def _bcc_deadlock(forks, scale, scratch):
    def attach(pid):
        libc = re.search(r"/\S+/libc\.so\S*", Path(f"/proc/{pid}/maps").read_text())[0]
        return Tool([sys.executable, HERE / "bcc_deadlock.py", "--binary", libc, str(pid)], "Tracing")

    with _attached(forks, scale, attach) as tool:
        timing = forks.finish()
        if tool.process.poll() is not None:
            raise Failed("it quit before the workload ended, as it does at the first cycle that it sees")
    return timing


def _py_spy(forks, scale, scratch):
    def attach(pid):
        return Tool(
            [BIN / "py-spy", "record", "--gil", "-o", scratch / "spy.svg", "-p", str(pid)], "Sampling"
        )

    with _attached(forks, scale, attach):
        return forks.finish()


def _alone(workload, python, scale, prefix):
    command = [*prefix, python, workload.script, str(workload.size * scale * _HELGRIND_SCALE)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"status {done.returncode}: {done.stderr.strip()[-200:]}")
    return Timing(float(done.stdout))


# Name: (label, how to time one run, the workloads on which it runs by default).
ROWS = {
    "waits": ("`--level waits`", partial(_gilscope, "waits", 0), "train echo web neighbour"),
    "summed": ("`--level waits --max-overhead 10`", partial(_gilscope, "waits", 10), "train echo web"),
    "gil": ("`--level gil`", partial(_gilscope, "gil", 0), "train echo web"),
    "locks": ("`--level locks`", partial(_gilscope, "locks", 0), "train echo web"),
    "limited": ("`--level locks --max-overhead 10`", partial(_gilscope, "locks", 10), "train echo web spin"),
    "preload": ("`--engine preload`, level `locks`", _preload, "train echo web"),
    "textbook": ("textbook probes that only count", _textbook, "train echo"),
    "bcc-deadlock": ("BCC's `deadlock`", _bcc_deadlock, "train echo"),
    "py-spy": ("`py-spy record --gil`", _py_spy, "train echo web"),
    "profiler": ("CPython 3.15's sampling profiler, on 3.15", _sampling_profiler, "echo web"),
    "tsan": ("ThreadSanitizer's runtime, preloaded", _thread_sanitizer, "train echo web"),
    "helgrind": (f"Helgrind, on {_HELGRIND_SCALE:.0%} of the work", None, "echo"),
}
_LAUNCHERS = ("preload", "tsan")  # which can't attach, so both runs of a pair start afresh


def _pair(row, workload, python, forks, scale, scratch):
    if row == "helgrind":  # It can't attach.
        if workload.name not in ("train", "echo"):
            raise Failed("only train and echo run under Helgrind")
        helgrind = ["valgrind", "--tool=helgrind", f"--log-file={scratch}/helgrind.log"]
        return _alone(workload, python, scale, []), _alone(workload, python, scale, helgrind)
    with ExitStack() as stack:
        if row == "profiler":  # It reads only its own version.
            forks = stack.enter_context(ForkServer(workload, python_for(_PROFILER_PYTHON), scratch))
        if row in _LAUNCHERS:
            runs = [partial(run, workload, python, scale, scratch) for run in (_launched, ROWS[row][1])]
        else:
            runs = [partial(forks.time, scale), partial(ROWS[row][1], forks, scale, scratch)]
        timings = {run: run() for run in random.sample(runs, 2)}
    return [timings[run] for run in runs]


def _slowdown(pairs):
    ratios = [traced.seconds / plain.seconds for plain, traced in pairs]
    return times(ratios) + _p99([traced for _, traced in pairs])


def _untraced(timings):
    seconds = statistics.median(timing.seconds for timing in timings)
    return f"{seconds:.2f} s" if timings[0].p99 is None else f"{1 / seconds:,.0f} requests/s{_p99(timings)}"


def _p99(timings):
    if timings[0].p99 is None:
        return ""
    return f", p99 {statistics.median(timing.p99 for timing in timings) * 1e3:.1f} ms"


def run(options, scratch):
    """Prints the table, and returns whether every run gave a figure."""
    rows, names = options.rows or list(ROWS), options.workloads or list(WORKLOADS)
    everywhere = options.rows and options.workloads
    cells, failures = {}, []
    for name in names:
        workload, plain = WORKLOADS[name], []
        python = options.python or python_for(workload.python)
        with ForkServer(workload, python, scratch) as forks:
            for row in rows:
                if not everywhere and name not in ROWS[row][2].split():
                    continue
                try:
                    pairs = [
                        _pair(row, workload, python, forks, options.scale, scratch)
                        for _ in range(options.pairs)
                    ]
                except Failed as failure:
                    cells[row, name] = "failed"
                    failures.append(f"- {row} on {name}: {failure}")
                else:
                    cells[row, name] = _slowdown(pairs)
                    if row not in ("helgrind", "profiler"):
                        plain += [timing for timing, _ in pairs]
                print(f"{name}, {row}: {cells[row, name]}", file=sys.stderr)
        if plain:
            cells["untraced", name] = _untraced(plain)

    print(f"Slowdown: the median of {options.pairs} shuffled pairs, and its 95% interval.")
    print("A lost event fails a cell.\n")
    labels = {"untraced": "untraced", **{row: ROWS[row][0] for row in rows}}
    print_table(
        ["", *names], [[label, *(cells.get((row, n), "") for n in names)] for row, label in labels.items()]
    )
    if failures:
        print(*failures, "", sep="\n")
    return not failures

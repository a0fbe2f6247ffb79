"""How much each level of gilscope, and each peer, slows a workload down."""

import random
import re
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import (
    BIN,
    HERE,
    WORKLOADS,
    Failed,
    ForkServer,
    Timing,
    Tool,
    count_events,
    print_table,
    record,
)
from tests.pythons import python_for

_HELGRIND_SCALE = 0.02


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
    "gil": ("`--level gil`", partial(_gilscope, "gil", 0), "train echo web"),
    "locks": ("`--level locks`", partial(_gilscope, "locks", 0), "train echo web"),
    "limited": ("`--level locks --max-overhead 10`", partial(_gilscope, "locks", 10), "train echo web spin"),
    "textbook": ("textbook probes that only count", _textbook, "train echo"),
    "bcc-deadlock": ("BCC's `deadlock`", _bcc_deadlock, "train echo"),
    "py-spy": ("`py-spy record --gil`", _py_spy, "train echo web"),
    "helgrind": (f"Helgrind, on {_HELGRIND_SCALE:.0%} of the work", None, "echo"),
}


def _pair(row, workload, python, forks, scale, scratch):
    if row == "helgrind":  # It can't attach.
        if workload.name not in ("train", "echo"):
            raise Failed("only train and echo run under Helgrind")
        helgrind = ["valgrind", "--tool=helgrind", f"--log-file={scratch}/helgrind.log"]
        return _alone(workload, python, scale, []), _alone(workload, python, scale, helgrind)
    runs = [partial(_untraced_run, forks, scale), partial(ROWS[row][1], forks, scale, scratch)]
    timings = {run: run() for run in random.sample(runs, 2)}
    return [timings[run] for run in runs]


def _untraced_run(forks, scale):
    forks.fork(scale)
    forks.start()
    return forks.finish()


def _slowdown(pairs):
    ratios = [traced.seconds / plain.seconds for plain, traced in pairs]
    text = f"{statistics.median(ratios):.2f}\N{MULTIPLICATION SIGN} ({min(ratios):.2f} to {max(ratios):.2f})"
    return text + _p99([traced for _, traced in pairs])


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
                    if row != "helgrind":
                        plain += [timing for timing, _ in pairs]
                print(f"{name}, {row}: {cells[row, name]}", file=sys.stderr)
        if plain:
            cells["untraced", name] = _untraced(plain)

    print(f"Slowdown: the median (and range) of {options.pairs} shuffled pairs. A lost event fails a cell.\n")
    labels = {"untraced": "untraced", **{row: ROWS[row][0] for row in rows}}
    print_table(
        ["", *names], [[label, *(cells.get((row, n), "") for n in names)] for row, label in labels.items()]
    )
    if failures:
        print(*failures, "", sep="\n")
    return not failures

"""How much slower a program starts under `record`: the two steps that take the most locks."""

import random
import statistics
import subprocess

from benchmarks.harness import GILSCOPE, Failed, count_events, print_table, times
from tests.pythons import python_for

_TIMED = """
import os, time
{}
wall, cpu = time.perf_counter(), time.process_time()
{}
print(time.perf_counter() - wall, time.process_time() - cpu, flush=True)
os._exit(0)
"""
# Label: (the interpreter, what comes first, what is timed).
_STEPS = {
    "`import torch`": ("torch-2.13", "", "import torch"),
    "loading the CA certificates": ("pyenv-3.11", "import ssl", "ssl.create_default_context()"),
}
_WAYS = {
    "`--level waits`": ("--level", "waits"),
    "`--level locks`": ("--level", "locks"),
    "`--engine preload`": ("--engine", "preload"),
}


def _seconds(command, flags, trace):
    """By the clock, and of CPU."""
    launcher = [GILSCOPE, "record", "--force", "-o", trace, *flags, "--"] if flags else []
    done = subprocess.run([*launcher, *command], capture_output=True, text=True)
    if done.returncode:
        raise Failed(done.stderr.strip()[-200:])
    if flags:
        count_events(trace)
    return [float(word) for word in done.stdout.split()]


def run(options, scratch):
    """Prints the table, and returns True. A run that fails raises."""
    ways, columns = {"untraced": (), **_WAYS}, []
    for python, *lines in _STEPS.values():
        command = options.python or python_for(python), "-c", _TIMED.format(*lines)
        runs = {way: [] for way in ways}
        for _ in range(options.pairs):
            for way in random.sample(list(ways), len(ways)):
                runs[way].append(_seconds(command, ways[way], scratch / "start.gilscope"))
        for clock in 0, 1:
            plain = [each[clock] for each in runs["untraced"]]
            ratios = (
                [each[clock] / base for each, base in zip(runs[way], plain, strict=True)] for way in _WAYS
            )
            columns.append([f"{statistics.median(plain):.3f} s", *map(times, ratios)])
    head = [f"{step}, {clock}" for step in _STEPS for clock in ("by the clock", "CPU")]
    print_table(["", *head], list(zip(ways, *columns, strict=True)))
    return True

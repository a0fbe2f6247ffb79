"""How gilscope's cost grows with the job: each shape of job at two sizes, beside the limits it must keep."""

import json
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from gilscope.tracefile.reader import open_trace

from benchmarks.harness import HERE, Failed, print_table
from benchmarks.measured import Command, Usage, measure
from tests.pythons import python_for

THREADS = (200, 2000)
PROCESSES = (20, 200)
LOCKS = (100_000, 1_000_000)
RECORD_S = 5
MAX_CPU_GROWTH = 12  # for ten times the threads
MAX_LATE_S = 1
FOLDER_MB = 50
FLAT_MB = 2  # memory is flat if it grows by no more in the second half of a run, however long that is


@dataclass
class Row:
    """One run, with each of its limits in words and whether it was kept."""

    usage: Usage
    limits: dict[str, bool]
    measured: str = ""  # what the row is about, where that is not CPU or peak memory
    output_bytes: int | None = None

    def cells(self):
        size = ""
        if self.output_bytes is not None:
            size = f"{self.output_bytes / 1e3:,.0f} kB" if self.output_bytes > 500 else "<1 kB"
        missed = [limit for limit, kept in self.limits.items() if not kept]
        return [
            *(f"{self.usage.cpu_s:.1f} s", f"{self.usage.peak_mb:,.0f} MB", size, self.measured),
            *("; ".join(self.limits), f"**missed**: {'; '.join(missed)}" if missed else "kept"),
        ]


class Bench:
    """Runs the workloads, and has a method for each kind of row."""

    def __init__(self, options, scratch):
        self._python = options.python or python_for("pyenv-3.11")
        self._timeout_s, self._soak_s = options.timeout, options.soak
        self._scratch = scratch
        self._output = scratch / "output"
        self._measure = partial(measure, timeout_s=options.timeout)
        self._report_cpu_s = {}

    def report(self, threads):
        usage = self._measure("report", self._trace("queue_on_lock", threads), output=self._output)
        self._report_cpu_s[threads] = usage.cpu_s
        row = Row(usage, {"400 MB": usage.peak_mb < 400}, output_bytes=self._output.stat().st_size)
        if smaller := self._report_cpu_s.get(threads // 10):
            row.measured = f"{usage.cpu_s / smaller:.1f} times the CPU"
            row.limits[f"{MAX_CPU_GROWTH} times the CPU"] = usage.cpu_s <= MAX_CPU_GROWTH * smaller
        return row

    def json(self, threads):
        usage = self._measure("report", "--json", self._trace("queue_on_lock", threads), output=self._output)
        size = self._output.stat().st_size
        limits = {"30 MB of output": size < 30e6}
        if size < 200e6:  # a larger one has missed its limit, and would take gigabytes to load
            limits["blame adds up"] = _blame_adds_up(json.loads(self._output.read_bytes()))
        return Row(usage, limits, output_bytes=size)

    def duration(self, threads):
        with self._recording(threads, "--duration", RECORD_S) as (command, trace):
            called = time.monotonic()
            started = command.wait_until_recording()
            usage = command.finish()
        return _punctual(usage, started + RECORD_S, trace, f", {usage.ended - called:.1f} s in all")

    def interrupt(self, threads):
        with self._recording(threads) as (command, trace):
            command.wait_until_recording()
            time.sleep(1)
            interrupted = command.interrupt()
            return _punctual(command.finish(), interrupted, trace)

    def dump(self, threads):
        with self._running("parked_threads", threads) as pid:
            usage = self._measure("dump", "-p", pid, output=self._output)
        return Row(usage, {"3 s of CPU": usage.cpu_s <= 3}, output_bytes=self._output.stat().st_size)

    def plot(self, processes):
        # This level is the cheapest to set up in each child, so even hundreds lose no events.
        trace = self._trace("forked_workers", processes, 3, level="waits")
        picture = self._scratch / "plot.png"
        usage = self._measure("plot", trace, "-o", picture)
        return Row(usage, {"400 MB": usage.peak_mb < 400}, output_bytes=picture.stat().st_size)

    def locks(self, locks):
        usage = self._measure("report", self._trace("distinct_locks", locks), output=self._output)
        limits = {"10 s of CPU": usage.cpu_s <= 10, "500 MB": usage.peak_mb < 500}
        return Row(usage, limits, output_bytes=self._output.stat().st_size)

    def top(self):
        return self._soak("top")

    def keep_last(self):
        trace = self._scratch / "churn.gilscope"
        row = self._soak("record", "--keep-last", 2, "--stop-on", "deadlock", "--force", "-o", trace)
        row.output_bytes = trace.stat().st_size
        return row

    def watch(self):
        folder, sizes_mb = self._scratch / "watched", []

        def save_and_weigh(command):
            sizes_mb.append(sum(size_of(path) for path in folder.glob("*")) / 1e6)
            if len(sizes_mb) % 2 == 0 and folder.exists():
                command.send(signal.SIGUSR1)

        def size_of(path):
            with suppress(FileNotFoundError):
                return path.stat().st_size
            return 0

        flags = "--keep-last", self._soak_s / 20, "--max-size", FOLDER_MB, "--metrics", ":0"
        row = self._soak("watch", "-o", folder, *flags, at_each_sample=save_and_weigh)
        first, second = max(sizes_mb[:50]), max(sizes_mb[50:])
        row.measured += f"; folder {first:.1f} and {second:.1f} MB"
        row.limits[f"a tenth over its {FOLDER_MB} MB of disk"] = max(first, second) <= 1.1 * FOLDER_MB
        return row

    def _soak(self, *arguments, at_each_sample=lambda command: None):
        with (
            self._running("server_churn") as pid,
            Command(*arguments, "-p", pid, timeout_s=self._soak_s + self._timeout_s) as command,
        ):
            samples = []
            for _ in range(100):
                time.sleep(self._soak_s / 100)
                samples.append(command.memory_mb())
                at_each_sample(command)
            command.interrupt()
            usage = command.finish(statuses=(0, 128 + signal.SIGINT))
        if None in samples:
            raise Failed(f"`{arguments[0]}` ended early")
        # The highest of ten samples, since memory rises and falls with each batch of events.
        early, middle, late = (max(samples[end - 10 : end]) for end in (10, 50, 100))
        limits = {f"{FLAT_MB} MB more in the second half": late - middle <= FLAT_MB}
        return Row(usage, limits, f"{early:.0f}, {middle:.0f} and {late:.0f} MB")

    def _workload(self, name, *arguments):
        return [self._python, HERE / "workloads" / f"{name}.py", *map(str, arguments)]

    def _trace(self, name, size, *arguments, level="locks"):
        """Returns a whole trace of the workload, which is recorded once for all rows."""
        trace = self._scratch / f"{name}-{size}.gilscope"
        if not trace.exists():
            launch = self._workload(name, size, *arguments)
            try:
                self._measure("record", "--level", level, "-o", trace, "--", *launch)
            except Failed:  # `record` ends with a report, whose cost the rows show
                if not trace.exists() or not open_trace(trace).complete:
                    raise
        recording = open_trace(trace)
        if not recording.complete or any(gap.lost for gap in recording.gaps):
            raise Failed("the trace is incomplete, or events were lost")
        return trace

    @contextmanager
    def _running(self, name, *arguments):
        """Yields the PID of the workload, once it is ready."""
        pipe = subprocess.PIPE
        with subprocess.Popen(self._workload(name, *arguments), stdin=pipe, stdout=pipe) as process:
            try:
                if not process.stdout.readline():
                    raise Failed(f"{name} could not start")
                yield process.pid
            finally:
                process.kill()

    @contextmanager
    def _recording(self, threads, *flags):
        trace = self._scratch / "parked.gilscope"
        with (
            self._running("parked_threads", threads) as pid,
            Command("record", "-p", pid, "--force", "-o", trace, *flags, timeout_s=self._timeout_s) as tool,
        ):
            yield tool, trace


def _punctual(usage, due, trace, more=""):
    late_s = max(0, usage.ended - due)
    limits = {f"{MAX_LATE_S} s late": late_s <= MAX_LATE_S}
    return Row(usage, limits, f"{late_s:.2f} s late{more}", trace.stat().st_size)


def _blame_adds_up(report):
    """Whether there was waiting, and each lock's rows of blame add up to its own."""
    blamed = Counter()
    for row in report["blame"]:
        blamed[row["lock_id"]] += row["wait_ns"]
    waited = Counter({lock["id"]: lock["wait_ns"] for lock in report["locks"]})
    return waited.total() > 0 and blamed == waited


# Each has its title, and the sizes at which it runs.
CASES = {
    "report": ("`report`, {:,} threads queued on a lock", THREADS),
    "json": ("`report --json`, {:,} threads queued on a lock", THREADS),
    "duration": (f"`record -p --duration {RECORD_S}`, {{:,}} parked threads", THREADS),
    "interrupt": ("`record -p` and Ctrl-C, {:,} parked threads", THREADS),
    "dump": ("`dump`, {:,} parked threads", THREADS),
    "plot": ("`plot`, {:,} processes", PROCESSES),
    "locks": ("`report`, {:,} distinct locks", LOCKS),
    "top": ("`top`, {:g} s of short threads", None),
    "keep-last": ("`record --keep-last --stop-on`, {:g} s of short threads", None),
    "watch": ("`watch --metrics`, {:g} s of short threads, and 50 traces saved", None),
}


def run(options, scratch):
    """Prints the table, and returns whether every limit was kept."""
    bench, rows, sound = Bench(options, scratch), [], True
    for name in options.cases or CASES:
        title, sizes = CASES[name]
        method = getattr(bench, name.replace("-", "_"))
        for size in sizes or [options.soak]:
            print(f"Measuring {title.format(size)}", file=sys.stderr)
            try:
                row = method(size) if sizes else method()
            except Failed as failure:
                rows.append([title.format(size), *[""] * 5, f"**failed**: {failure}"])
                sound = False
            else:
                rows.append([title.format(size), *row.cells()])
                sound &= all(row.limits.values())
    print("Cost as the job grows.\n")
    print_table(["", "CPU", "peak memory", "output", "also measured", "limit", "result"], rows)
    return sound

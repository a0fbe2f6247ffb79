"""Implements the Source that watches processes with eBPF."""

from __future__ import annotations

import itertools
import resource
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace

from ....base.errors import GilscopeError
from ....tracefile.records import Gap, Header
from ...options import Options
from ...process import procfs, spare_descriptors
from ...process.space import AddressSpace
from ..losses import LossCounter
from ..sizes import configured_sizes
from ..source import RingName, Subject
from . import host
from .cpu_events import CpuEvents
from .engines.base import EVENT_TRACEPOINTS, JOB_TRACEPOINTS
from .kernel import Kernel
from .notes import NoteMerger
from .overhead import OverheadLimiter, hit_cost_ns
from .probing import EbpfProbes
from .ring import BpfRing
from .uprobes import UprobeHelper, Uprobes


class EbpfSource:
    """Watches processes with eBPF. source.Source says what each method does."""

    needs_hold = True

    @staticmethod
    def check(options: Options) -> None:
        configured_sizes(options)
        host.check_host()
        if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < spare_descriptors.FOR_LOADING:
            raise spare_descriptors.shortage()

    def __init__(self, options: Options) -> None:
        self._options = options
        self._keys = itertools.count(1)
        self._losses = LossCounter()
        self._told_refusal = False
        with ExitStack() as stack:
            helper = stack.enter_context(closing(UprobeHelper()))
            kernel = self._kernel = stack.enter_context(Kernel(options.engine, configured_sizes(options)))
            self._uprobes = Uprobes(kernel, helper)
            stack.callback(self._uprobes.detach, kernel.attach_tracepoints(JOB_TRACEPOINTS))
            self._cpus = stack.enter_context(closing(CpuEvents(kernel.programs["on_timer"])))
            self._event_links = kernel.attach_tracepoints(EVENT_TRACEPOINTS)
            stack.callback(self.stop_events)
            percent = options.overhead_limit
            self._limiter = OverheadLimiter(percent, hit_cost_ns(self._uprobes) if percent else 0.0)
            self._stack = stack.pop_all()

    def new_header(self) -> Header:
        options = self._options
        header = procfs.new_header(
            options.level,
            max_overhead=options.overhead_limit,
            throws=options.throws,
            engine=self._kernel.engine,
        )
        return replace(header, scheduler=True)

    def environment(self, base: Mapping[str, str]) -> Mapping[str, str]:
        return {}

    def execs(self) -> tuple[int, int]:
        return self._kernel.execs

    def ring(self, name: RingName) -> BpfRing:
        return self._kernel.ring(name)

    def notes(self) -> NoteMerger:
        return self._stack.enter_context(closing(NoteMerger(self._kernel.ring("notes"), self._cpus)))

    def new_losses(self) -> Iterator[Gap]:
        if self._cpus.refusal and not self._told_refusal:
            self._told_refusal, now = True, time.monotonic_ns()
            words = f"the kernel refused perf events ({self._cpus.refusal}), so no running thread was sampled"
            yield Gap(None, words, now, now)
        yield from self._losses.new(self._kernel.losses.get, self._kernel.acknowledge)

    def forget_site(self, site: int) -> None:
        self._kernel.forget_site(site)

    def follow(self, pid: int) -> int:
        key = next(self._keys)
        self._kernel.processes.put(pid, self._kernel.processes.value(image=key))
        return key

    def look_at(self, pid: int) -> None:
        pass  # the kernel tells of everything as it happens

    def unfollow(self, pid: int) -> None:
        self._kernel.processes.delete(pid)

    def key_of(self, pid: int) -> int | None:
        process = self._kernel.processes.get(pid)
        return process.image if process else None

    def is_current(self, pid: int, key: int) -> bool:
        # An exec maps the program first, then fills the auxiliary vector, and last runs our probe.
        return procfs.auxiliary_vector(pid) != [0, 0] and self.key_of(pid) in (key, None)

    def followed(self) -> set[int]:
        pids = self._kernel.processes.numbers()
        gone = {pid for pid in pids if not procfs.is_running(pid)}  # with no room in the map of threads
        for pid in gone:
            self.unfollow(pid)
        return pids - gone

    def last_signalled(self, pid: int, number: int) -> int:
        process = self._kernel.processes.get(pid)
        return process.signalled[number] if process else 0

    def probe(self, subject: Subject) -> EbpfProbes:
        probes = EbpfProbes(self._kernel, self._uprobes, self._options, subject)
        try:
            probes.start(subject, self._limiter.waits_per_period)
            self._limiter.add(probes)
        except GilscopeError:
            probes.end(time.monotonic_ns())
            raise
        return probes

    def decline(self, pid: int, space: AddressSpace) -> None:
        pass  # the recorder releases what is held

    def registers(self, pid: int) -> dict[int, bytes]:
        return self._kernel.registers(pid)

    def limit_overhead(self) -> bool:
        return self._limiter.settle(time.monotonic_ns())

    def stop_events(self) -> None:
        links, self._event_links = self._event_links, []
        self._uprobes.detach(links)
        self._cpus.stop()

    def close(self) -> None:
        self._stack.close()

"""Sets uprobes, always for one process, and takes them away again."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ..host import UPROBE_PMU
from ..native.elf import Binary
from ..probes.ops import Probe
from . import abi, syscalls
from .loaded import Kernel

Plan = dict[Binary, list[Probe]]

_Cookie = abi.struct("cookie")


class Uprobes:
    def __init__(self, kernel: Kernel) -> None:
        self.multi = kernel.multi
        self._program = kernel.programs["on_uprobe"]
        self._pmu = int(UPROBE_PMU.read_text())
        self._tokens = itertools.count(1)
        # Closing a link waits out grace periods, about 90 ms in all, so they go side by side.
        self._closers = ThreadPoolExecutor(64, "detach")

    def token(self) -> int:
        """For a set of probes. The BPF program heeds them only while their target carries it."""
        return next(self._tokens)

    def attach(self, plan: Plan, tid: int, token: int) -> list[int]:
        """Links for the process of the living thread `tid`. All or none."""
        assert tid > 0  # 0 would mean every process
        links: list[int] = []
        try:
            for binary, probes in plan.items():
                path = f"/proc/self/fd/{binary.fd}"  # the file that is mapped, whatever has its name now
                if self.multi and probes:
                    offsets, cookies = [probe.offset for probe in probes], _cookies(probes, token)
                    links.append(syscalls.attach_uprobes(self._program, path, tid, offsets, cookies))
                    continue
                for probe, cookie in zip(probes, _cookies(probes, token), strict=True):
                    event = syscalls.open_perf_event(self._pmu, tid, -1, path=path, offset=probe.offset)
                    try:
                        links.append(syscalls.attach_to_perf_event(self._program, event, cookie))
                    finally:
                        os.close(event)  # the link keeps it
        except OSError:
            self.detach(links)
            raise
        return links

    def detach(self, links: Iterable[int]) -> None:
        """Returns at once."""
        for link in links:
            self._closers.submit(os.close, link)

    def close(self) -> None:
        self._closers.shutdown()


def _cookies(probes: Sequence[Probe], token: int) -> list[int]:
    cookies = (_Cookie(p.op, p.hint, p.pushed // 8, not p.emulated, token) for p in probes)
    return [int.from_bytes(bytes(cookie), "little") for cookie in cookies]

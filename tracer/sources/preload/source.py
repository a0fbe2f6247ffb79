"""Implements the Source that watches a launched job through a preloaded library."""

from __future__ import annotations

import ctypes
import os
import re
import resource
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ....base.errors import GilscopeError, HostError
from ....base.sudo import invoking_user
from ....bpf.build import library_name
from ....tracefile.levels import Level
from ....tracefile.records import Gap, Header
from ...binary.cpu import CPU
from ...options import TRACE_VARIABLE, Options
from ...process import procfs, spare_descriptors, yama
from ...process.space import AddressSpace
from .. import abi
from ..losses import LossCounter
from ..sizes import configured_sizes
from ..source import ENDED_UNPROBED, RingName, Subject
from .checks import Checker
from .descriptions import Descriptions
from .members import Members, has_execed
from .memory import SharedMemory
from .notes import ImageFacts, JobNotes
from .probes import PreloadProbes
from .rings import ChunkRing

_VARIABLE = "GILSCOPE_PRELOAD"
_SEPARATORS = re.compile("[ :]")  # in LD_PRELOAD
_DAMAGED = "the job overwrote records in the memory that it shares with gilscope"
_MAX_LOSSES = 1 << 40


class PreloadSource:
    """Watches a launched job from the inside. source.Source says what each method does."""

    needs_hold = False

    @staticmethod
    def check(options: Options) -> None:
        configured_sizes(options)
        if not options.command:
            raise GilscopeError(
                "The preload engine can't attach to a process that already runs.",
                f"Launch it with: record -- COMMAND. {yama.advice_on_dump()}",
            )
        procfs.check_own_namespace()
        _check_library(_library(options))
        _check_self_reads()
        if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < spare_descriptors.FOR_LOADING:
            raise spare_descriptors.shortage()

    def __init__(self, options: Options) -> None:
        self._options = options
        self._level = max(options.level, Level.GIL)  # which costs no more, and makes stacks cheaper
        self._memory = SharedMemory(configured_sizes(options), invoking_user())
        self._checker, self._losses = Checker(), LossCounter()
        self._reported_rejects, self._checked_at = 0, self._checker.start
        self._rings = {name: ChunkRing(self._memory, name, self._checker) for name in self._memory.pools}
        self._descriptions = Descriptions(self._memory.header, self._level)
        self._address = f"{self._memory.id} {os.getpid()} {procfs.seccomp_filters(os.getpid())}"
        with ExitStack() as stack:
            stack.callback(self.stop_events)
            self._members = Members(f"{_VARIABLE}={self._address}")
            notes = JobNotes(self._rings["notes"], self._members, self._free_chunks_of)
            self._notes = stack.enter_context(closing(notes))
            self._stack = stack.pop_all()

    def new_header(self) -> Header:
        return procfs.new_header(self._level, throws=self._options.throws, engine="preload")

    def environment(self, base: Mapping[str, str]) -> Mapping[str, str]:
        # Ours goes last, so that an allocator or a sanitizer stays first. One from an outer gilscope goes.
        others = _SEPARATORS.split(base.get("LD_PRELOAD", ""))
        kept = [each for each in others if each and not Path(each).name.startswith("libgilscope-")]
        return {
            "LD_PRELOAD": ":".join([*kept, str(_library(self._options))]),
            _VARIABLE: self._address,
            TRACE_VARIABLE: self._options.trace_path,
        }

    def execs(self) -> tuple[int, int]:
        raise NotImplementedError

    def ring(self, name: RingName) -> ChunkRing:
        return self._rings[name]

    def notes(self) -> JobNotes:
        return self._notes

    def _free_chunks_of(self, key: int) -> None:
        for ring in self._rings.values():
            ring.ended.append(key)

    def new_losses(self) -> Iterator[Gap]:
        yield from self._losses.new(self._read_loss, self._memory.header.settings.acknowledged.__setitem__)
        while self._notes.unwatched:
            yield Gap(None, ENDED_UNPROBED, *self._notes.unwatched.pop())
        rejected, now = self._checker.rejected, time.monotonic_ns()
        if rejected > self._reported_rejects:
            yield Gap(None, _DAMAGED, self._checked_at, now, rejected - self._reported_rejects)
        self._reported_rejects, self._checked_at = rejected, now

    def _read_loss(self, cause: int) -> Any:
        loss, now = self._memory.header.losses[cause], time.monotonic_ns()
        first, last = (min(max(when, self._checker.start), now) for when in (loss.first, loss.last))
        return abi.struct("loss")(min(loss.count, _MAX_LOSSES), first, last)

    def forget_site(self, site: int) -> None:
        self._memory.forget_site(site)

    def follow(self, pid: int) -> int:
        return self._notes.follow(pid)

    def look_at(self, pid: int) -> None:
        self._notes.look_at(pid)

    def unfollow(self, pid: int) -> None:
        self._notes.forget(pid)

    def key_of(self, pid: int) -> int | None:
        if not self._members.is_running(pid):
            return None
        return self._notes.images[pid].key if pid in self._notes.images else 0

    def is_current(self, pid: int, key: int) -> bool:
        return not has_execed(pid, key)

    def followed(self) -> set[int]:
        self._members.scan()
        return set(filter(self._members.is_running, self._members.by_pid))

    def last_signalled(self, pid: int, number: int) -> None:
        return None

    def probe(self, subject: Subject) -> PreloadProbes:
        self._descriptions.add(subject.interpreter)
        facts = self._notes.images.get(subject.pid) or ImageFacts(subject.key, 0, has_library=True)
        return PreloadProbes(subject, facts, self._level, self._memory.lock_buckets)

    def decline(self, pid: int, space: AddressSpace) -> None:
        # Until the library has started, the loader may be at work, and the refusal may be temporary.
        if pid in self._notes.images and self._notes.images[pid].has_library:
            self._descriptions.decline(module.binary for module in space.modules)

    def registers(self, pid: int) -> dict[int, bytes]:
        return {}

    def limit_overhead(self) -> bool:
        return False

    def stop_events(self) -> None:
        self._memory.header.stopped = 1

    def close(self) -> None:
        self._stack.close()


def _library(options: Options) -> Path:
    return abi.BPF_FOLDER.resolve() / library_name(CPU.name, throws=options.throws)


def _check_library(path: Path) -> None:
    if not path.is_file():
        raise HostError(
            f"gilscope's library, {path}, is missing.",
            "Install gilscope again. In a clone, compile it with: python bpf/build.py",
        )
    if _SEPARATORS.search(str(path)):
        raise HostError(
            f"LD_PRELOAD can't name {path}, since it has a space or a colon.",
            "Install gilscope in a folder whose path has neither.",
        )


def _check_self_reads() -> None:
    """Checks the system call through which the library reads what may be unmapped."""
    word = ctypes.c_uint64()
    vector = (ctypes.c_uint64 * 2)(ctypes.addressof(word), ctypes.sizeof(word))
    one = ctypes.c_ulong(1)
    if ctypes.CDLL(None).process_vm_readv(os.getpid(), vector, one, vector, one, ctypes.c_ulong()) < 0:
        raise HostError(
            "This host forbids process_vm_readv, with which the preload engine reads stacks safely.",
            "Allow it in the container's seccomp profile, as Docker's default does.",
        )

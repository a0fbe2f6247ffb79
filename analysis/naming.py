"""Decides what locks and processes are called, and which of a holder's stacks are one piece of work."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..tracefile.events import ADDRESS_MASK
from ..tracefile.kinds import Kind
from ..tracefile.records import Frame, Owner, Site
from .model import Lock, LockLabel, NamedBy, Run, RunProcess, RunThread
from .stacks import culprit, function, is_plumbing, place, short_location, taker
from .words import shorten

_CPYTHON_LOCKING = re.compile(r"_?Py(Thread_|\w*Mutex_|ParkingLot_|Semaphore_)")
_GUARD_SYMBOL = "guard variable for "  # how a demangler starts the symbol of a C++ static's guard
_IMPORT_LOCK = "import lock of "  # how a trace starts the variable of a module's lock


def gil_label(number: int) -> LockLabel:
    """Returns the label of a process's GIL. Number 1 is the main interpreter's."""
    return LockLabel(NamedBy.KIND, "" if number == 1 else str(number))


def lock_label(kind: Kind, key: int, symbol: str | None, sites: Sequence[Site], folded: int) -> LockLabel:
    """Chooses what to call a lock. `sites` are where it was first waited for and first taken."""
    if kind.traits.named_by_kind:
        return LockLabel(NamedBy.KIND)
    suffix = f" ({folded:,} locks)" if folded else ""
    if symbol:
        return LockLabel(NamedBy.SYMBOL, symbol, suffix)
    # A site's variable is the Python lock taken there, not a native lock taken on the way.
    may_be_python = kind.traits.cpython or kind == Kind.FUTEX
    if may_be_python and (variable := next((site.variable for site in sites if site.variable), None)):
        return LockLabel(NamedBy.VARIABLE, variable, suffix)
    frame = next((_telling_frame(kind, site.frames) for site in sites if site.frames), None)
    if frame is None and not key:
        return LockLabel(NamedBy.KIND, "", suffix)
    if frame is None:
        return LockLabel(NamedBy.POSITION, f"{key & ADDRESS_MASK:#x}", suffix)
    if frame.python and frame.file:
        return LockLabel(NamedBy.POSITION, short_location(frame), suffix)
    if frame.library and not frame.function:
        return LockLabel(NamedBy.USER, re.sub(r"(?<=[.]so)[.0-9]+$", "", frame.library), suffix)
    return LockLabel(NamedBy.USER, function(frame), suffix)


def named_after(lock: Lock, sites: Sequence[Site]) -> Lock:
    """Returns a lock with the name that these sites give it, unless it has a symbol or a variable.

    A finding must not call a lock after a function that is on none of its stacks.
    """
    if lock.label.named_by not in (NamedBy.USER, NamedBy.POSITION) or not any(site.frames for site in sites):
        return lock
    labels = [lock_label(lock.kind, lock.key, None, [site], 0) for site in sites if site.frames]
    return replace(lock, label=lock.label if lock.label in labels else labels[0])


def lock_phrase(lock: Lock) -> str:
    """Returns the lock as a sentence names it: "the GIL", "logging._lock", "the mutex of flush"."""
    named_by, text, suffix = lock.label
    if named_by is NamedBy.USER:
        return f"the {lock.kind.traits.noun} of {text}{suffix}"
    if named_by is NamedBy.SYMBOL and "::" in text:
        guard = "the guard of " if text.startswith(_GUARD_SYMBOL) else ""
        return guard + shorten(text.removeprefix(_GUARD_SYMBOL)) + suffix
    needs_article = named_by is NamedBy.POSITION or lock.kind == Kind.GIL or text.startswith(_IMPORT_LOCK)
    return f"the {lock.name}" if needs_article else lock.name


def _telling_frame(kind: Kind, frames: Sequence[Frame]) -> Frame | None:
    """Returns the frame that tells a reader the most about whose lock this is."""
    if kind.traits.threading_object:
        return culprit([frame for frame in frames if frame.python] or frames)
    if (native := taker(frames)) and native.function:
        return native
    frame = culprit(frames)
    inner = next((f for f in frames if not is_plumbing(f)), None)
    if inner and not inner.python and frame and frame.library != inner.library:
        return inner  # its library is stripped, but says more than whatever called into it
    if frame and is_plumbing(frame):
        users = (
            f
            for f in frames
            if f.function and f.owner != Owner.SYSTEM and not _CPYTHON_LOCKING.match(f.function)
        )
        return next(users, frame)
    return frame


def label_processes(processes: Sequence[RunProcess]) -> None:
    """Gives each process its title, and the shortest label that tells it from the others."""
    hosts = len({process.host for process in processes})
    images = Counter((process.host, process.pid) for process in processes)
    roles = _numbered_roles(processes)
    for process in processes:
        process.pid_label = f"pid {process.pid}" + (f" on {process.host}" if hosts > 1 else "")
        if process.execed and images[process.host, process.pid] > 1:
            process.pid_label += " before exec"
        process.title = roles.get(process.id, "")
        if process.rank is not None:
            parent = parent_of(processes, process)
            serves_rank = process.title and parent and parent.rank == process.rank
            process.title = f"{process.title} of " * bool(serves_rank) + f"rank {process.rank}"
        process.label = f"{process.title} ({process.pid_label})" if process.title else process.pid_label
    pythons = python_processes(processes)
    if len(pythons) == 1:
        pythons[0].is_only_python = True


def _numbered_roles(processes: Sequence[RunProcess]) -> dict[int, str]:
    """Returns the role of each process that has one. Siblings that share a role are numbered from 0.

    The numbers start again once all of those siblings have ended, as a loader's workers do in each epoch.
    """
    siblings: dict[Hashable, list[RunProcess]] = defaultdict(list)
    for process in processes:
        if process.role and not process.execed:
            parent = parent_of(processes, process)
            siblings[process.trace, parent and parent.id, process.role].append(process)
    roles = {}
    for group in siblings.values():
        number, all_ended = 0, 0.0
        for process in sorted(group, key=lambda process: (process.start, process.pid)):
            if process.start > all_ended:
                number = 0
            roles[process.id] = f"{process.role} {number}" if len(group) > 1 else f"{process.role}"
            number, all_ended = number + 1, max(all_ended, process.end if process.ended else math.inf)
    return roles


def parent_of(processes: Sequence[RunProcess], process: RunProcess) -> RunProcess | None:
    """Returns the process that forked this one, before any exec, or None if that was not watched."""
    for _ in processes:  # a damaged trace may have a cycle of parents
        if process.parent is None:
            break
        if (parent := processes[process.parent]).pid != process.pid:
            return parent
        process = parent
    return None


def python_processes(processes: Sequence[RunProcess]) -> list[RunProcess]:
    """Returns the processes that run Python, without the forks that were made to exec another program."""

    def only_execs(process: RunProcess) -> bool:
        parent = None if process.parent is None else processes[process.parent]
        return process.execed and parent is not None and parent.pid != process.pid

    return [
        process for process in processes if (process.python or process.problem) and not only_execs(process)
    ]


def process_phrase(process: RunProcess) -> str:
    """Returns a process as a sentence names it: by its rank, its role or its program, and by its pid."""
    return f"{process.title or process.name} ({process.pid_label})"


def thread_phrase(run: Run, thread: RunThread) -> str:
    """Returns a thread as a sentence names it. Where there are several processes, it says of which."""
    process = run.processes[thread.process]
    if process.is_only_python:
        return thread.name
    if thread.tid != process.pid:
        return f"{thread.name} of {process.label if process.python else process_phrase(process)}"
    return f"{thread_title(process, thread.name, thread.tid)} ({process.pid_label})"


def thread_title(process: RunProcess, name: str, tid: int | None) -> str:
    """Returns what to call a thread, without any id. A main thread goes by the title of its process."""
    owner = "" if process.is_only_python else process.title or ("" if process.python else process.name)
    if not owner:
        return name
    return owner if tid == process.pid else f"{name} of {owner}"


def own_name(process: RunProcess, thread: RunThread) -> str:
    """Returns a thread's name under its process's heading. A main thread goes by the role, if any."""
    return process.title if process.role and process.title and thread.tid == process.pid else thread.name


def thread_ids(process: RunProcess, tid: int | None) -> str:
    """Returns the ids that follow a thread's title: "tid 43", "pid 42" or "tid 43, pid 42"."""
    shows_tid = tid is not None and (process.is_only_python or tid != process.pid)
    return ", ".join(
        [f"tid {tid}"] * shows_tid + [process.pid_label] * (not process.is_only_python or not shows_tid)
    )


def common_stacks(sites: Mapping[int, Site]) -> Iterator[tuple[list[int], Site]]:
    """Yields each group of sites that are one place to a reader, with the frames that they all have."""

    def identity(frame: Frame) -> Hashable:
        return (frame.function, frame.file, frame.line) if frame.python else (frame.function, frame.library)

    places: dict[str, list[int]] = {}
    for number, site in sites.items():
        places.setdefault(place(site.frames), []).append(number)
    for name, members in places.items():
        shared = set.intersection(*(set(map(identity, sites[number].frames)) for number in members))
        first = sites[members[0]]
        frames = tuple(frame for frame in first.frames if identity(frame) in shared)
        if len(members) > 1 and frames and place(frames) == name:
            yield members, Site(0, frames, cut=first.cut)


def merge_stacks(sites: Mapping[int, Site], weights: Mapping[int, int]) -> dict[int, int]:
    """Maps each sampled site to the one that stands for it, so that one long native call is one row.

    Samples are one piece of work if they have the same Python frames, and those called the same function
    of an extension. The heaviest stands for them all, and for the samples that have no native frames.
    """
    works: dict[tuple[Hashable, Hashable], list[int]] = {}
    bare: dict[int, Hashable] = {}
    for number in sorted(sites, key=lambda number: -weights[number]):
        frames = sites[number].frames
        python = tuple((frame.function, frame.file, frame.line) for frame in frames if frame.python)
        if len(python) == len(frames):
            bare[number] = python
            continue
        inner = next((index for index, frame in enumerate(frames) if frame.python), None)
        own = [frame for frame in frames[:inner] if frame.owner == Owner.PROGRAM]
        called = own[-1:] if python else own
        works.setdefault((python, tuple(f.function or f.library for f in called)), []).append(number)
    merged = {number: members[0] for members in works.values() for number in members}
    heaviest: dict[Hashable, int] = {}
    for (frames_key, _), members in sorted(works.items(), key=lambda work: -sum(weights[n] for n in work[1])):
        heaviest.setdefault(frames_key, members[0])
    return merged | {number: heaviest.setdefault(key, number) for number, key in bare.items()}

"""What several detectors need to word a finding: evidence, advice, names, and the parts of an id."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...tracefile.kinds import Kind
from ...tracefile.records import Frame
from .. import stacks
from ..model import Lock, Run, Waiting
from ..naming import lock_phrase
from .finding import Evidence


def numbered_locks(run: Run, locks: Sequence[int]) -> dict[int, Lock]:
    """Returns these locks by id, as `numbered` does."""
    return numbered({lock: run.locks[lock] for lock in locks})


def numbered(locks: Mapping[int, Lock]) -> dict[int, Lock]:
    """Returns the locks, of which those that share a name, as two objects of a class do, get a number."""
    found, names = dict(locks), [lock_phrase(lock) for lock in locks.values()]
    totals, so_far = Counter(names), Counter[str]()
    for lock, name in zip(locks, names, strict=True):
        so_far[name] += 1
        if totals[name] > 1:
            label = found[lock].label
            found[lock] = replace(found[lock], label=label._replace(suffix=f"{label.suffix} #{so_far[name]}"))
    return found


def thread_names(run: Run, threads: Sequence[int]) -> list[str]:
    """Returns the threads' names, with the tid where two of them share one."""
    who = [run.threads[thread] for thread in threads]
    uses = Counter(run.threads[thread].name for thread in set(threads))
    return [f"{one.name} (tid {one.tid})" if uses[one.name] > 1 else one.name for one in who]


def holder_name(run: Run, wait: Waiting) -> str:
    if wait.holder is not None:
        return run.threads[wait.holder].name
    return f"thread {wait.holder_tid}" if wait.holder_tid else "an unknown thread"


def lock_identity(run: Run, lock: Lock, site: int) -> str:
    """Returns what stands for a lock in a finding's id.

    A heap lock's name won't do: it has a line number, and depends on timing.
    """
    if lock.kind == Kind.GIL:
        return "GIL"
    if lock.static:
        return lock.name
    return run.sites[site].variable or stacks.signature(run.sites[site].frames)


def python_identity(frames: Sequence[Frame]) -> str:
    """Returns what stands for a stack in a finding's id: its Python frames, as a sample may have no more."""
    caller = stacks.python_caller(frames)
    if caller is None:
        return stacks.signature(frames)
    return f"{stacks.signature([f for f in frames if f.python])} {stacks.signature([caller])}"


def place(run: Run, site: int) -> str:
    return stacks.place(run.sites[site].frames)


def evidence(
    run: Run,
    thread: int,
    role: str,
    site: int = 0,
    time: int | None = None,
    side: int = 0,
    *,
    also: Sequence[Frame | None] = (),
) -> Evidence:
    """Returns one thread's evidence. It marks the site's culprit, and frames of the functions in `also`."""
    who, frames = run.threads[thread], run.sites[site].frames
    names = {frame.function for frame in also if frame} - {""}
    marked = {next((i for i, f in enumerate(frames) if f.function == name), -1) for name in names} - {-1}
    if culprit := stacks.culprit(frames):
        marked.add(frames.index(culprit))
        if (culprit.python or stacks.is_trampoline(culprit)) and (caller := stacks.user_frame(frames)):
            marked.add(frames.index(caller))
    cut = run.sites[site].cut
    return Evidence(who.process, thread, who.tid, who.name, role, frames, cut, time, side, (*sorted(marked),))


def cycle_advice(run: Run, sides: Sequence[tuple[Lock, Lock, int]]) -> str:
    """Returns how to break a cycle, given each side's held lock, wanted lock and site of the request."""
    for held, lock, site in sides:
        if lock.kind == Kind.IDLE and held.kind != Kind.IDLE:
            how = " (Py_BEGIN_ALLOW_THREADS, or pybind11's gil_scoped_release)" * (held.kind == Kind.GIL)
            return f"Release {lock_phrase(held)}{how} before the join in {place(run, site)}."
    if all(lock.kind == Kind.IDLE for _, lock, _ in sides):
        return "Don't let threads join each other. Have the thread that started them join them all."
    for held, lock, site in sides:
        if held.kind != Kind.GIL:
            continue
        taker = _function_at(run, site)
        if lock.kind.traits.initializer:
            return (
                f"Don't call Python from the one-time initializer in {taker}, since a second thread waits "
                "for it without letting go of the GIL. Run it when the module is imported, or release the "
                "GIL around the guard and take it again inside, as pybind11's gil_safe_call_once_and_store "
                "does. Until then, make the first call before other threads start."
            )
        what = lock_phrase(lock) if lock.static else "this lock"
        inner = _function_at(run, next(site for _, wanted, site in sides if wanted.kind == Kind.GIL))
        return (
            f"Release the GIL before {taker} takes {what} (Py_BEGIN_ALLOW_THREADS, or pybind11's "
            f"gil_scoped_release), and wherever else it is taken. Or unlock before {inner} needs the GIL. "
            "If that code isn't yours, keep these calls apart with one threading.Lock, which lets go of the "
            "GIL while it waits."
        )
    # The side to change is the one where the user's own code runs nearest to the request.
    held, lock, site = min(reversed(sides), key=lambda side: _depth_of_caller(run, side[2]))
    first, second = lock_phrase(lock), lock_phrase(held)
    frames = run.sites[site].frames
    python = [frame for frame in frames if frame.python and lock.kind.traits.threading_object]
    return (
        f"Take these locks in one order everywhere. For example, don't hold {second} where "
        f"{stacks.to_change(python or frames)} needs {first}, or take {first} first on that path."
    )


def _depth_of_caller(run: Run, site: int) -> int:
    python = [frame for frame in run.sites[site].frames if frame.python]
    caller = stacks.python_caller(python)
    return python.index(caller) if caller else 0


def _function_at(run: Run, site: int) -> str:
    return stacks.to_change(run.sites[site].frames)

"""Takes the one snapshot of `gilscope dump --core`."""

from __future__ import annotations

import signal
from collections import deque
from dataclasses import replace

import numpy as np

from ...base.errors import TargetError
from ...tracefile.events import EVENT, Flag, Type
from ...tracefile.recording import Recording
from ...tracefile.records import End, Gap, Process
from ..binary.cpu import CPU
from ..cpython.interpreter import Interpreter, find_interpreter
from ..process import procfs
from ..process.core import CoreProcess
from ..process.core_file import CoreFile
from ..process.core_space import CoreSpace
from ..process.space import PAGE_BYTES
from ..stacks.unwind import unwind
from .builder import SnapshotTarget, take_snapshot
from .resources.waiter import JobView
from .tasks.watcher import TaskWatcher

_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_ESSENTIAL = ("libpython", "libc.so", "libc-", "libpthread")  # without these, no thread can be read
_HANDLER_STACK_BYTES = 64 << 10
_WHOLE_COMMAND_CHARS = 78  # a core keeps only the first 79


def dump_core(path: str, executable: str | None = None, root: str = "/") -> Recording:
    """Returns a Recording with one snapshot of a core file's process."""
    core = CoreFile(path)
    with CoreSpace(core, executable, root) as space:
        interpreter = _interpreter(core, space)
        view = CoreProcess(core, space, interpreter.libc)
        was_handled = _leave_handler(core, view)
        header = procfs.new_header(None, engine="core")
        recording = Recording(replace(header, host="", kernel="", wall_start=core.written_at))
        ids = {tid: id for id, tid in enumerate(view.thread_ids(), 1)}
        targets: dict[int, SnapshotTarget] = {}
        target = targets[core.pid] = SnapshotTarget(
            process=1,
            view=view,
            interpreter=interpreter,
            thread_id=lambda tid, _: ids[tid],
            job=JobView(lambda: targets),
        )
        taken = take_snapshot(target, recording)
        assert taken is not None  # the core has a thread
        tasks = TaskWatcher(target, is_thorough=True)
        deque(tasks.read(), maxlen=0)
        if tasks.waiters:
            tasks.write_snapshot(recording)
    end = taken.snapshot.time
    process = Process(
        id=1,
        pid=core.pid,
        name=_name(core),
        start=header.start,
        python=interpreter.version_text,
        free_threaded=interpreter.free_threaded,
    )
    recording.add(taken.describe(process))
    for thread in taken.threads:
        recording.add(thread)
    for cause in (*_missing_binaries(space), *_blank_stacks(core)):
        recording.add(Gap(1, cause, end, end))
    # A job that hangs is sent SIGABRT or SIGQUIT by another process. A handler then raises it again.
    aborted = core.signal == signal.SIGABRT and core.sender == core.pid and not was_handled
    if core.signal in _FAULTS or aborted:
        [state] = (each for each in taken.snapshot.threads if each.thread == ids[core.threads[0].tid])
        event = end, 0, state.site, state.thread, core.signal, Flag.FATAL, Type.SIGNAL, 0
        recording.add_events(np.array([event], EVENT))
    recording.add(End(end, "core"))
    return recording


def _interpreter(core: CoreFile, space: CoreSpace) -> Interpreter:
    for path, problem in space.problems.items():
        if path == space.program or path.rpartition("/")[2].startswith(_ESSENTIAL):
            own = "Give that very program with --executable. " * (path == space.program)
            raise TargetError(
                f"{core.path} can't be read without {path}, which {problem}.",
                f"{own}Read the core where it was made, or give --root a folder with that system's files.",
            )
    if (interpreter := find_interpreter(space)) is None:
        raise TargetError(
            f"{core.path} is from {space.program}, which runs no Python.", "Give a Python's core."
        )
    with CoreProcess(core, space, interpreter.libc).open_memory() as memory:
        has_data = core.stored(interpreter.runtime, 8) and memory.read_upto(core.threads[0].pointer, 8)
    if not has_data:
        raise TargetError(
            f"{core.path} lacks the process's own memory.",
            "Set /proc/PID/coredump_filter to 0x33, which is the default, and make another.",
        )
    return interpreter


def _leave_handler(core: CoreFile, view: CoreProcess) -> bool:
    """Looks behind a handler that has raised the fatal signal again, as faulthandler's does."""
    thread = core.threads[0]
    registers = CPU.from_pt_regs(thread.registers)
    stack = view.open_memory().read_upto(registers[CPU.sp], _HANDLER_STACK_BYTES)
    frames, _ = unwind(view.space, registers, registers[CPU.sp], stack)
    trampoline = next((frame for frame in frames if frame.is_signal), None)
    if trampoline is None or core.sender != core.pid:
        return False
    view.leave_signal_handler(thread.tid, trampoline.sp)
    return True


def _name(core: CoreFile) -> str:
    words = core.command.split()
    return procfs.python_name(words[: -1 if len(core.command) > _WHOLE_COMMAND_CHARS else None]) or core.name


def _missing_binaries(space: CoreSpace) -> list[str]:
    causes = [f"{path} {problem}, so stacks are cut there" for path, problem in space.problems.items()]
    unchecked = "some have no header in it, so they may have changed since"
    return [f"Of this core's binaries, {cause}" for cause in causes + [unchecked] * bool(space.unchecked)]


def _blank_stacks(core: CoreFile) -> list[str]:
    """From glibc 2.42 a stack's mapping begins with a guard that can't be read, and gcore may skip it all."""
    tops = (CPU.from_pt_regs(thread.registers)[CPU.sp] for thread in core.threads)
    blank = sum(not any(core.stored(top, PAGE_BYTES)) for top in tops)
    cause = (
        f"This core lacks the stacks of {blank} of its {len(core.threads)} threads, so a deadlock may be "
        "missed. If it is from gcore, let the kernel write one instead"
    )
    return [cause] * bool(blank)

"""Where each CPython keeps what is needed of asyncio's tasks, beyond the Layout. Offsets are in bytes.

tests/cpython/test_task_layouts.py checks the numbers against the builds' own debug information.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass, replace

from ..process.space import AddressSpace
from .interpreter import Interpreter
from .layout import ABSENT

# _Py_AsyncioDebug, from 3.14: seven words on a task, two on an interpreter and four on a thread state.
_DEBUG_OFFSETS = struct.Struct("<Q40xQ8xQ24xQ")


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskLayout:
    """The offsets of one build. A future's loop is its first field."""

    task_size: int
    future_state: int  # 0 while it is pending
    task_waiter: int  # the future that it awaits. Its coroutine and its name follow.
    task_node: int = ABSENT  # from 3.14, its link in a thread's list of tasks
    generator_frame: int  # of a coroutine too: a pointer to 3.10, and then the frame itself
    frame_top: int  # where its value stack ends: a pointer, but a count from 3.10 to 3.13


_3_8 = TaskLayout(task_size=144, future_state=72, task_waiter=104, generator_frame=16, frame_top=72)
_3_9 = replace(_3_8, task_size=184, future_state=80, task_waiter=144)
_3_10 = replace(_3_9, frame_top=80)
_3_10_6 = replace(_3_10, task_size=192, future_state=88, task_waiter=152)
_3_11 = TaskLayout(task_size=176, future_state=88, task_waiter=128, generator_frame=80, frame_top=64)
_3_12 = replace(_3_11, generator_frame=72)
_3_13 = replace(_3_12, task_size=144, future_state=96, task_waiter=112)
_3_13T = replace(_3_13, task_size=160, future_state=112, task_waiter=128, generator_frame=88)
_3_14 = replace(_3_13, task_size=168, future_state=104, task_waiter=120, task_node=152)
_3_14T = replace(_3_13T, task_size=192, future_state=120, task_waiter=136, task_node=168)

# By minor version and whether it is free-threaded.
_LAYOUTS = {
    (8, False): (_3_8,),
    (9, False): (_3_9,),
    (10, False): (_3_10_6, _3_10),
    (11, False): (_3_11,),
    (12, False): (_3_12,),
    (13, False): (_3_13,),
    (14, False): (_3_14,),
    (15, False): (_3_14,),
    (13, True): (_3_13T,),
    (14, True): (_3_14T,),
    (15, True): (_3_14T,),
}


def task_layout_for(interpreter: Interpreter, task_size: int) -> TaskLayout | None:
    """Returns the layout of a build whose `_asyncio.Task` has this size, or None if there is no such."""
    known = _LAYOUTS.get((interpreter.version[1], interpreter.free_threaded), ())
    return next((layout for layout in known if layout.task_size == task_size), None)


def task_list_offsets(space: AddressSpace, layout: TaskLayout) -> tuple[int, int] | None:
    """Returns where an interpreter and a thread state have their lists of tasks, as the build says."""
    for module in space.modules:
        if section := module.binary.section(".AsyncioDebug"):
            raw = module.binary.read(section.address, _DEBUG_OFFSETS.size)
            if len(raw) == _DEBUG_OFFSETS.size:
                size, node, in_interpreter, in_thread = _DEBUG_OFFSETS.unpack(raw)
                if (size, node) == (layout.task_size, layout.task_node):
                    return in_interpreter, in_thread
    return None

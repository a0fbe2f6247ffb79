"""The offsets of asyncio's tasks, against each build's own debug information."""

from dataclasses import asdict

import pytest
from gilscope.tracer.cpython.layout import ABSENT
from gilscope.tracer.cpython.references import References
from gilscope.tracer.cpython.runtime import Runtime
from gilscope.tracer.cpython.tasks import find_registry

from tests.cpython.debug_info import offsets_by_gdb
from tests.pythons import WITH_DWARF, python_for
from tests.snapshot.stuck import running, target_of

FRAME = "struct _PyInterpreterFrame|struct _frame"
# Each offset's struct, and the names that its member has had. The first that exists counts.
MEMBERS = {
    "future_loop": ("TaskObj", "task_loop"),
    "future_state": ("TaskObj", "task_state"),
    "task_waiter": ("TaskObj", "task_fut_waiter"),
    "task_coroutine": ("TaskObj", "task_coro"),
    "task_name": ("TaskObj", "task_name"),
    "task_node": ("TaskObj", "task_node"),
    "generator_frame": ("PyCoroObject", "cr_frame|cr_iframe"),
    "frame_top": (FRAME, "stackpointer|stacktop|f_stackdepth|f_stacktop"),
    "in_interpreter": ("struct _is", "asyncio_tasks_head"),
    "in_thread": ("_PyThreadStateImpl", "asyncio_tasks_head"),
    "method_self": ("PyMethodObject", "im_self"),
    "set_mask": ("PySetObject", "mask"),
    "set_table": ("PySetObject", "table"),
    "referent": ("PyWeakReference", "wr_object"),
}


@pytest.mark.matrix
@pytest.mark.parametrize("build", WITH_DWARF)
def test_the_table_agrees_with_dwarf(build):
    program = "import asyncio; print('ready', flush=True); input()"
    with running(python_for(build), "-c", program) as process, target_of(process.pid) as target:
        with target.view.open_memory() as memory:
            registry = find_registry(References(Runtime(memory, target.interpreter)), target.view.space)
        paths = [each.binary.path for each in target.view.space.modules if "_asyncio" in each.binary.name]
    found = {}
    for path in (*paths, target.interpreter.module.binary.path):
        found |= offsets_by_gdb(path, MEMBERS, sizes={"task_size": "TaskObj"})

    own, layout = registry.layout, target.interpreter.layout
    assert found == {
        **{name: at for name, at in asdict(own).items() if at != ABSENT},
        **dict(zip(("in_interpreter", "in_thread"), registry.lists or (), strict=False)),
        "future_loop": layout.var_size,
        "task_coroutine": own.task_waiter + 8,
        "task_name": own.task_waiter + 16,
        "method_self": layout.function_self,
        "set_mask": layout.var_size + 16,
        "set_table": layout.var_size + 24,
        "referent": layout.var_size,
    }

"""Naming a lock by the line that takes it."""

import os

import pytest
from gilscope.tracer.cpython.frames import Code, PythonFrame
from gilscope.tracer.cpython.lock_names import LockNamer
from gilscope.tracer.process.live_space import LiveAddressSpace


def name_at(path, line):
    with LiveAddressSpace(os.getpid()) as space:
        space.refresh()
        return LockNamer(9).name([PythonFrame(Code("f", str(path), line, b""), 0, 0, True)], space)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("with self.lock:", "Outer.lock"),
        ("with self.pool._mutex as held:  # with other:", "Outer.pool._mutex"),
        ("with (_lock):", "package._lock"),
        ("if not _lock.acquire(timeout=1): pass", "package._lock"),
        ("with verrou_é: pass", "verrou_é"),
        ("with self.locks['secret']:", None),
        ("with open('secret.acquire()'):", None),
        ("get().lock.acquire()", None),
        ("with first, second:", None),
        ("print('with secret:', \"secret.acquire()\")", None),
        ("work()  # secret.acquire()", None),
    ],
)
def test_only_a_plain_dotted_name_becomes_a_locks_name(tmp_path, line, name):
    path = tmp_path / "package" / "__init__.py"
    path.parent.mkdir()
    head = "_lock: Lock = Lock()\nclass Outer:\n  class Inner:\n    pass\n"
    head += "  def method(self):\n    def nested():\n"
    path.write_text(f"{head}      {line}\n", encoding="utf-8")
    assert name_at(path, 7) == name


def test_only_regular_python_files_are_read(tmp_path):
    for name in ("good.py", "notes.txt"):
        (tmp_path / name).write_text("with lock:")
    os.mkfifo(tmp_path / "fifo.py")
    (tmp_path / "folder.py").mkdir()
    assert (name_at(tmp_path / "good.py", 1), name_at(tmp_path / "good.py", 2)) == ("lock", None)
    for name in ("notes.txt", "fifo.py", "folder.py", "missing.py", "nul\0.py"):
        assert name_at(tmp_path / name, 1) is None


MODULE = """\
import os.path, app.bank as b
from . import sibling
from ..shared.locks import (
    first,  # second
    third as other,
)
lock = Lock()
class Registry:
    shared = threading.RLock()
    own = None
    def __init__(self):
        self.own = Lock()
    def method(
        self, argument: int = 1,
    ):
"""


@pytest.mark.parametrize(
    ("before", "expression", "name"),
    [
        ("pass", "lock", "TOP/package/module.lock"),
        ("print(lock)", "lock.inner", "TOP/package/module.lock.inner"),
        ("global lock; lock = Lock()", "lock", "TOP/package/module.lock"),
        ("pass", "self.shared", "TOP/package/module.Registry.shared"),
        ("pass", "Registry.shared", "TOP/package/module.Registry.shared"),
        ("pass", "b.ledger", "app.bank.ledger"),
        ("pass", "os.path.lock", "os.path.lock"),
        ("pass", "sibling.lock", "TOP/package.sibling.lock"),
        ("pass", "other", "TOP.shared.locks.third"),
        ("pass", "first", "TOP.shared.locks.first"),
        ("from bank import audit", "audit", "bank.audit"),
        ("from package import exported", "exported", "TOP/package/state.kept"),
        ("from . import state", "state.kept", "TOP/package/state.kept"),
        ("pass", "self.own", None),
        ("pass", "argument.lock", None),
        ("_, lock = pair", "lock", None),
        ("lock: Lock = make()", "lock", None),
        ("for _, lock in pairs: pass", "lock", None),
        ("with make() as lock: pass", "lock", None),
        ("if (lock := make()): pass", "lock", None),
        ("from elsewhere import first", "first", None),
    ],
)
def test_a_lock_has_a_global_name_only_if_no_local_can_hide_it(tmp_path, before, expression, name):
    path = tmp_path / "package" / "module.py"
    path.parent.mkdir()
    path.with_name("__init__.py").write_text("from .state import kept as exported")
    path.with_name("state.py").write_text("kept = Lock()")
    path.write_text(f"{MODULE}        {before}\n        with {expression}:\n")
    frame = PythonFrame(Code("method", str(path), MODULE.count("\n") + 2, b""), 0, 0, True)
    with LiveAddressSpace(os.getpid()) as space:
        space.refresh()
        assert LockNamer(9).global_name([frame], space) == (name and name.replace("TOP", str(tmp_path)))

"""The roles and ranks that a dump gives processes."""

import os

import pytest
from gilscope.tracer.snapshot.dump import dump

from tests.pythons import BUILDS, python_for
from tests.snapshot.stuck import running

LIBRARY = """
import multiprocessing
class Loader:
    def __iter__(self):
        return _Batches(self.work)
class _Batches:
    def __init__(self, work):
        multiprocessing.get_context("fork").Process(target=work).start()
    def __next__(self):
        raise StopIteration
"""
WRAPPER = """
class Progress:
    def show(self, items):
        list(items)
"""
PROGRAM = """
import multiprocessing, os, time
from loaders import Loader
from progress import Progress
context = multiprocessing.get_context("fork")
started = context.Semaphore(0)
def work(rank=None):
    if rank:
        os.environ["RANK"] = rank
    started.release()
    time.sleep(1000)
context.Process(target=work, args=["0"]).start()
context.Process(target=work, args=["7"], name="renderer").start()
loader = Loader()
loader.work = work
Progress().show(loader)
pool = context.Pool(1, work, ["secret"])
for _ in range(4):
    started.acquire()
print("ready", flush=True)
input()
"""


@pytest.mark.parametrize("build", BUILDS)
def test_a_process_is_called_by_its_name_or_after_the_class_that_forked_it(build, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "loaders.py").write_text(LIBRARY, encoding="utf-8")
    (packages / "progress.py").write_text(WRAPPER, encoding="utf-8")
    with running(python_for(build), "-c", PROGRAM, env=os.environ | {"PYTHONPATH": str(packages)}) as process:
        processes = dump([process.pid]).processes.values()
    assert {each.role: each.rank for each in processes} == {
        None: None,
        "ForkProcess-1": 0,
        "renderer": 7,
        "Loader worker": None,
        "ForkPoolWorker-4": None,
    }

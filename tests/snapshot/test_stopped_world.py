"""What a snapshot says of a stop-the-world pause that can't finish."""

import pytest
from gilscope.tracefile.records import Releaser
from gilscope.tracefile.resources import Resource, Scope

from tests.pythons import build, python_for
from tests.snapshot.stuck import running, target_of, until

# A function that is called through PyDLL leaves its thread attached.
PROGRAM = """
import ctypes, gc, os, sys, threading, time
def later(delay, function):
    time.sleep(delay)
    function()
pause = ctypes.PyDLL(None).pause
stop = {"collect": gc.collect, "fork": os.fork}[sys.argv[1]]
for name, delay, function in ("attached", 0.2, pause), ("stopper", 0.4, stop), ("suspended", 0.6, int):
    threading.Thread(name=name, target=later, args=(delay, function)).start()
print("ready", flush=True)
input()
"""


@pytest.mark.parametrize("cause", ["collect", "fork"])
@pytest.mark.parametrize("name", [build("conda-3.13t"), build("conda-3.14t")])
def test_the_stopper_needs_the_attached_thread_and_the_others_need_the_stopper(name, cause):
    def all_wait(view):
        needs = view.states["suspended"].needs
        return needs and needs[0].resource is Resource.WORLD_START

    with running(python_for(name), "-c", PROGRAM, cause) as process, target_of(process.pid) as target:
        view = until(target, all_wait)
    for waiter, resource, releaser in (
        ("stopper", Resource.WORLD_STOP, "attached"),
        ("suspended", Resource.WORLD_START, "stopper"),
    ):
        (need,) = view.states[waiter].needs
        assert (need.resource, need.scope) == (resource, Scope.NOBODY)
        assert need.releasers == (Releaser(process.pid, view.threads[releaser].tid),)
        assert not view.states[waiter].timed

"""Free-threaded builds: PyMutex waits, stop-the-world pauses, the GIL's return, and suspended sections."""

import pytest
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.reader import open_trace

from tests import pythons
from tests.live.builds import headers, names
from tests.live.harness import functions, library, record, script

pytestmark = [pytest.mark.live, pytest.mark.matrix, pytest.mark.both_sources]

EXTENSION = """
    #include <Python.h>
    #include <unistd.h>

    PyMutex ledger_mutex;

    /* The second bit says that a thread is parked on the mutex. */
    static void until_wanted(PyMutex *mutex) {
        while (!(__atomic_load_n(&mutex->_bits, __ATOMIC_RELAXED) & 2))
            usleep(1000);
        usleep(200000);
    }
    static PyObject *keep_ledger(PyObject *self, PyObject *announce) {
        PyMutex_Lock(&ledger_mutex);
        Py_DECREF(PyObject_CallNoArgs(announce));
        until_wanted(&ledger_mutex);
        PyMutex_Unlock(&ledger_mutex);
        Py_RETURN_NONE;
    }
    static PyObject *want_ledger(PyObject *self, PyObject *unused) {
        PyMutex_Lock(&ledger_mutex);
        PyMutex_Unlock(&ledger_mutex);
        Py_RETURN_NONE;
    }
    static PyObject *guarded_call(PyObject *self, PyObject *callback) {
        PyObject *result;
        Py_BEGIN_CRITICAL_SECTION(self);
        result = PyObject_CallNoArgs(callback);
        Py_END_CRITICAL_SECTION();
        return result;
    }
    static PyObject *intrude(PyObject *self, PyObject *pipe) {
        Py_BEGIN_CRITICAL_SECTION(self);
        if (write(PyLong_AsLong(pipe), "!", 1) == 1)
            until_wanted(&self->ob_mutex);
        Py_END_CRITICAL_SECTION();
        Py_RETURN_NONE;
    }
    static PyMethodDef methods[] = {{"keep_ledger", keep_ledger, METH_O}, {"intrude", intrude, METH_O},
        {"want_ledger", want_ledger, METH_NOARGS}, {"guarded_call", guarded_call, METH_O}, {0}};
    static PyModuleDef_Slot slots[] = {{Py_mod_gil, Py_MOD_GIL_NOT_USED}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "ledger", 0, 0, methods, slots};
    PyObject *PyInit_ledger(void) { return PyModuleDef_Init(&definition); }
"""
NEEDS_GIL = """
    #include <Python.h>
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "needs_gil"};
    PyObject *PyInit_needs_gil(void) { return PyModuleDef_Init(&definition); }
"""
PROGRAM = """
    import gc, os, threading, ledger

    gc.disable()

    def beside(name, function, *args):
        thread = threading.Thread(target=function, args=args, name=name)
        thread.start()
        return thread

    def collect_alone():
        gc.collect()

    def collect_in_company():
        for _ in range(7):
            gc.collect()

    def blocked():
        beside("intruder", ledger.intrude, writable)
        os.read(readable, 1)

    def load_plugin():
        import needs_gil

    collect_alone()
    kept, finished = threading.Event(), threading.Event()
    keeper = beside("keeper", ledger.keep_ledger, kept.set)
    kept.wait()
    ledger.want_ledger()
    keeper.join()

    bystander = beside("bystander", finished.wait)
    collect_in_company()
    finished.set()
    bystander.join()

    readable, writable = os.pipe()
    ledger.guarded_call(blocked)
    load_plugin()
"""


@pytest.fixture(scope="module", params=["conda-3.13t", "conda-3.14t"])
def recorded(request, tmp_path_factory, source):
    folder, python = tmp_path_factory.mktemp("free"), pythons.python_for(request.param)
    library(folder, EXTENSION, headers(python), name="ledger.c")
    library(folder, NEEDS_GIL, headers(python), name="needs_gil.c")
    recorded = record(folder, python, script(folder, PROGRAM))
    assert (recorded.status, recorded.findings("error")) == (0, []), recorded.stderr
    return recorded


def test_a_wait_for_a_pymutex_has_its_lock_and_its_stack(recorded):
    (lock,) = (lock for lock in recorded.json["locks"] if lock["name"] == "ledger_mutex")
    assert (lock["kind"], lock["contended"]) == ("py_mutex", 1)
    assert lock["wait_ns"] >= 190e6
    sites = open_trace(recorded.path).sites.values()
    (site,) = (site for site in sites if "want_ledger" in [frame.function for frame in site.frames])
    assert (site.primitive, site.frames[-1].python) == (Kind.PY_MUTEX, False)
    assert "<module>" in [frame.function for frame in site.frames]


@pytest.mark.ebpf_only
def test_only_pauses_with_another_thread_to_stop_are_listed_with_their_cause(recorded):
    stacks = [(names(pause["stack"]), pause["count"]) for pause in recorded.json["pauses"]]
    assert sum(count for stack, count in stacks if "collect_in_company" in stack) == 14  # two a collection
    assert not [stack for stack, _ in stacks if "collect_alone" in stack]
    table = recorded.stderr.partition("Stop-the-world pauses")[2]
    assert "collect_in_company" in table
    assert "gc_collect" in table


@pytest.mark.ebpf_only
def test_the_import_that_turns_the_gil_on_is_named(recorded):
    finding = recorded.finding("gil-reenabled", "warning")
    assert "Importing needs_gil " in finding["summary"]
    assert "load_plugin" in functions(finding)


@pytest.mark.ebpf_only
def test_a_thread_that_came_into_a_suspended_section_is_seen(recorded):
    finding = recorded.finding("critical-section-suspended", "warning")
    assert "guarded_call" in finding["summary"]
    assert "another thread came in" in finding["summary"]
    assert "blocked" in functions(finding)

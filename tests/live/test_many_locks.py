"""A thread may hold any number of locks. Its holds are all counted, and its orders all checked."""

import numpy as np
import pytest
from gilscope.tracefile.events import Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.reader import open_trace

from tests.live.harness import PROGRAMS, library, record, script
from tests.live.test_loss import sized
from tests.pythons import python_for

pytestmark = pytest.mark.both_sources
FULL = pytest.mark.full
HEALTHY = (
    "handlers at fork",
    "stripes",
    "released before the request",
    "gate before",
    "gate around both directions",
)
INVERTED = (
    *("before", "among", "after", "before and after", "short one first", "both after", "swapped", "reversed"),
    *("three threads", "next to a released one", "gate released early"),
)


def run(folder, case, count=200, python="debian", flags=(), **options):
    program = python_for(python), PROGRAMS / "many_locks.py", case, str(count)
    recorded = record(folder, *program, flags=("--fail-on", "error", *flags), **options)
    assert [gap for gap in open_trace(recorded.path).gaps if gap.lost] == []
    return recorded


def inversions(recorded):
    return [each["severity"] for each in recorded.findings() if each["kind"] == "lock-order-inversion"]


def holds_of_many(recorded, kind=Kind.PY_LOCK):
    """Returns how many locks of this kind were taken, and for how many the takes and releases differ."""
    events = np.concatenate(list(open_trace(recorded.path).events()))
    events = events[(events["kind"] == kind) & np.isin(events["type"], (Type.ACQUIRE, Type.RELEASE))]
    lock = np.unique(events["lock"], return_inverse=True)[1]
    balance = np.bincount(lock, np.where(events["type"] == Type.ACQUIRE, 1, -1))
    return len(balance), np.count_nonzero(balance)


@pytest.mark.core
@pytest.mark.parametrize("case", ["futures", "gate among", *(pytest.param(c, marks=FULL) for c in HEALTHY)])
def test_a_healthy_program_passes(tmp_path, case):
    recorded = run(tmp_path, case)
    assert (recorded.status, inversions(recorded)) == (0, []), recorded.stderr


@pytest.mark.parametrize("case", ["both deep", *(pytest.param(case, marks=FULL) for case in INVERTED)])
def test_an_inversion_is_found_wherever_its_locks_are(tmp_path, case):
    recorded = run(tmp_path, case)
    assert (recorded.status, set(inversions(recorded))) == (1, {"error"}), recorded.stderr


@FULL
def test_rows_stacks_and_holds_grow_no_faster_than_the_locks(tmp_path):
    recorded = run(tmp_path, "after", 20_000)
    trace = open_trace(recorded.path)
    assert inversions(recorded) == ["error"]
    assert len(trace.orders()) < 30_000 and len(trace.sites) < 500
    taken = [lock for lock in recorded.json["locks"] if lock["kind"] == "py_lock" and lock["acquisitions"]]
    events = np.concatenate(list(trace.events()))
    takes = np.count_nonzero((events["type"] == Type.ACQUIRE) & (events["kind"] == Kind.PY_LOCK))
    assert 20_000 < sum(lock["acquisitions"] for lock in taken) <= takes


@FULL
@pytest.mark.parametrize("python", ["debian", pytest.param("conda-3.14", marks=pytest.mark.matrix)])
def test_each_release_is_seen_though_the_probes_have_forgotten_its_lock(tmp_path, python):
    taken, unbalanced = holds_of_many(run(tmp_path, "stripes", 3000, python, **sized(locks=1024)))
    assert taken >= 3000 and unbalanced <= 10  # those that a Thread uses as signals


@FULL
def test_a_deadlock_on_a_lock_that_was_set_aside_names_its_holder(tmp_path):
    recorded = run(tmp_path, "deadlock", 3000, flags=("--stop-on", "deadlock", "--grace", "0"))
    assert len({side["thread"] for side in recorded.finding("deadlock")["evidence"]}) == 2


@FULL
@pytest.mark.parametrize(("inverted", "found"), [(0, []), (1, ["error"])])
def test_native_stripes(tmp_path, inverted, found):
    source = """
        #include <pthread.h>
        enum { STRIPES = 1000 };
        static pthread_mutex_t stripes[STRIPES], statistics;
        static pthread_rwlock_t shards[STRIPES];
        void resize(void) {
            for (int i = 0; i < STRIPES; i++)
                pthread_mutex_lock(&stripes[i]), pthread_rwlock_rdlock(&shards[i]);
            pthread_mutex_lock(&statistics), pthread_mutex_unlock(&statistics);
            for (int i = 0; i < STRIPES; i++)
                pthread_mutex_unlock(&stripes[i]), pthread_rwlock_unlock(&shards[i]);
        }
        void insert(int inverted) {
            pthread_mutex_t *first = inverted ? &statistics : &stripes[500];
            pthread_mutex_t *second = inverted ? &stripes[500] : &statistics;
            pthread_mutex_lock(first), pthread_mutex_lock(second);
            pthread_mutex_unlock(second), pthread_mutex_unlock(first);
        }
    """
    program = f"""
        import ctypes, threading
        table = ctypes.CDLL({str(library(tmp_path, source, name="table.c"))!r})
        for _ in range(3):
            table.resize()
        threading.Thread(target=table.insert, args=[{inverted}]).start()
    """
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, program))
    assert inversions(recorded) == found, recorded.stderr
    assert holds_of_many(recorded, Kind.RWLOCK)[1] == 0

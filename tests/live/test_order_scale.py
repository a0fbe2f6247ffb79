"""Programs with very many locks get the right verdict on their order, and reach no limit."""

import sys

import pytest

from tests.live.harness import CASES, record, script
from tests.machine import SLOWDOWN
from tests.pythons import python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources, pytest.mark.timeout(900 * SLOWDOWN)]
FULL = pytest.mark.full
GATE = "--fail-on", "error"

# As PyTorch does when a DataLoader's worker moves a batch to shared memory.
LOCK_FOR_EACH_BATCH = """
    import sys, threading, time
    table_lock = threading.Lock()
    def feed():
        for number in range(int(sys.argv[1])):
            batch = threading.RLock()
            with table_lock:
                batch.acquire()
            with table_lock:
                batch.release()
            if number % 100 == 0:
                time.sleep(0.001)
    thread = threading.Thread(target=feed)
    thread.start()
    thread.join()
"""

BANK = """
    import random, sys, threading, time
    count, arrange = int(sys.argv[1]), {"any": list, "sorted": sorted}[sys.argv[2]]
    accounts, chance = [threading.Lock() for _ in range(count)], random.Random(1)
    def transfers():
        for number in range(5 * count):
            source, target = (accounts[at] for at in arrange(chance.sample(range(count), 2)))
            with source:
                with target:
                    pass
            if number % 100 == 0:
                time.sleep(0.001)
    for _ in range(2):
        thread = threading.Thread(target=transfers)
        thread.start()
        thread.join()
"""


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A million transfers under uprobes take minutes on a busy machine."""
    monkeypatch.setattr("tests.live.harness.TIMEOUT_S", 500 * SLOWDOWN)


def inversions(recorded):
    assert (recorded.json["complete"], recorded.json["lost_events"]) == (True, 0), recorded.stderr
    return [each["severity"] for each in recorded.findings() if each["kind"] == "lock-order-inversion"]


@pytest.mark.parametrize("batches", [2_000, pytest.param(100_000, marks=FULL)])
def test_a_lock_for_each_batch_passes_the_gate(tmp_path, batches):
    recorded = record(tmp_path, sys.executable, script(tmp_path, LOCK_FOR_EACH_BATCH), batches, flags=GATE)
    assert (inversions(recorded), recorded.status) == ([], 0), recorded.stderr
    assert "lock-order-inversion" in [each["kind"] for each in recorded.findings("info")]


@pytest.mark.parametrize(
    "locks", [1_000, pytest.param(10_000, marks=FULL), pytest.param(100_000, marks=FULL)]
)
@pytest.mark.parametrize(("order", "expected"), [("any", ["error"]), pytest.param("sorted", [], marks=FULL)])
def test_locks_in_any_order_are_one_error_and_sorted_ones_are_none(tmp_path, locks, order, expected):
    recorded = record(tmp_path, sys.executable, script(tmp_path, BANK), locks, order, flags=GATE)
    assert (inversions(recorded), recorded.status) == (expected, len(expected)), recorded.stderr


@pytest.mark.wheels
def test_distributed_training_passes_the_gate(tmp_path):
    recorded = record(tmp_path, python_for("torch-2.13"), CASES / "torch_ddp.py", 600, flags=GATE)
    assert recorded.status == 0, recorded.stderr

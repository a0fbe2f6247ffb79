"""However its arguments are spelled, an acquire that may wait for ever gives an edge, and no other does."""

import pytest

from tests.live.harness import record, script
from tests.pythons import BUILDS, python_for

pytestmark = pytest.mark.live

BLOCKING = ["1", "blocking=True", "timeout=-1", "True, timeout=-1", "timeout=-1, blocking=1", "*(), **{}"]
TRYING = ["0", "blocking=False", "timeout=1", "True, timeout=0.5", "blocking=True, timeout=2"]
INVERSION = """
def spelling_{number}(outer{number}, inner{number}):
    with outer{number}:
        inner{number}.acquire({arguments})
        inner{number}.release()

a{number}, b{number} = threading.Lock(), threading.RLock()
for pair in (a{number}, b{number}), (b{number}, a{number}):
    thread = threading.Thread(target=spelling_{number}, args=pair)
    thread.start()
    thread.join()
"""


@pytest.mark.full
@pytest.mark.both_sources
@pytest.mark.parametrize("python", BUILDS)
def test_each_spelling_of_acquire(tmp_path, python):
    spellings = [*BLOCKING, *TRYING]
    parts = (INVERSION.format(number=number, arguments=each) for number, each in enumerate(spellings))
    recorded = record(tmp_path, python_for(python), script(tmp_path, "import threading\n" + "".join(parts)))
    names = {
        frame["function"]
        for finding in recorded.findings()
        for side in finding["evidence"]
        for frame in side["stack"]
    }
    assert [each for number, each in enumerate(spellings) if f"spelling_{number}" in names] == BLOCKING

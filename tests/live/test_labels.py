"""gilscope.label: spans of the program's own, in the evidence of findings and on the timelines."""

import subprocess
import sys

import pytest

import gilscope
from tests.live.harness import record, script

pytestmark = [pytest.mark.live, pytest.mark.both_sources(default=True)]

LABELLED = """
    import ctypes, os, threading, time
    from concurrent.futures import ThreadPoolExecutor
    import gilscope

    a, b = threading.Lock(), threading.Lock()

    def forwards():
        with a, b:
            pass

    @gilscope.label("zurück ←")
    def backwards():
        with b, a:
            pass

    time.sleep(0.3)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second, gilscope.label("epoch"):
        with gilscope.label("load"):
            first.submit(forwards).result()
            time.sleep(0.1)
        assert ctypes.CDLL(None).a64l(b"/.") == 1
        second.submit(backwards).result()
        time.sleep(0.1)
"""


@pytest.mark.core
def test_each_side_has_its_own_label_or_else_the_main_threads(tmp_path):
    recorded = record(tmp_path, sys.executable, script(tmp_path, LABELLED))
    evidence = recorded.finding("lock-order-inversion")["evidence"]
    assert {(side["thread"], side["label"]) for side in evidence} == {
        ("ThreadPoolExecutor-0_0", "load"),
        ("ThreadPoolExecutor-1_0", "zurück ←"),
    }
    assert "during load" in recorded.stderr
    spans = recorded.trace.labels.set_index("label")
    assert spans["depth"].to_dict() == {"epoch": 1, "load": 2, "zurück ←": 1}
    assert 0.1e9 < spans.loc["load", "duration_ns"] < spans.loc["epoch", "duration_ns"] - 0.1e9


@pytest.mark.ebpf_only
def test_a_label_loads_nothing_heavy_and_wants_a_name():
    program = "import sys, gilscope\nwith gilscope.label('x'): print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
    with pytest.raises(gilscope.GilscopeError, match="Give it a name"), gilscope.label(3):
        pass

"""`gilscope demo` shows what it promises."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

GILSCOPE = Path(sys.executable).with_name("gilscope")


@pytest.mark.live
def test_the_demo_finds_its_one_bug_and_can_run_again(tmp_path):
    folder = tmp_path / "new/folder"
    for _ in range(2):
        text = subprocess.check_output([GILSCOPE, "demo", "-o", folder], text=True)
        assert all(word in text for word in ("lock-order-inversion", "add_rule", "compute_tax"))
        assert (folder / "demo.png").read_bytes().startswith(b"\x89PNG")

    report = json.loads(subprocess.check_output([GILSCOPE, "report", "--json", folder / "demo.gilscope"]))
    [error] = [finding for finding in report["findings"] if finding["severity"] == "error"]
    assert error["kind"] == "lock-order-inversion"
    assert {side["thread"] for side in error["evidence"]} == {"MainThread", "accountant"}
    contended = [lock["name"] for lock in report["locks"] if lock["contended"]]
    assert "GIL" in contended
    assert any("ledger_lock" in name for name in contended)

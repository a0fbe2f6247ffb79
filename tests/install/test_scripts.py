"""The scripts run in an environment that suits them, and leave a user's own alone."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.pythons import python_for

COMMON = Path(__file__).parents[2] / "scripts/common.sh"


def in_a_script(checkout, commands, **variables):
    (checkout / "scripts").mkdir()
    shutil.copy(COMMON, checkout / "scripts")
    env = {**os.environ, "GILSCOPE_VENV": "", **variables}
    command = "bash", "-c", f"source scripts/common.sh; {commands}"
    return subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("python", "flags", "chosen"),
    [
        (None, [], ".venv"),
        ("debian", ["--system-site-packages"], ".venv"),
        ("debian", [], ".venv-scripts"),
        ("pyenv-3.11", [], ".venv-scripts"),
        ("pyenv-3.11", ["--system-site-packages"], ".venv-scripts"),
    ],
)
def test_only_an_environment_with_the_systems_python_and_packages_is_reused(tmp_path, python, flags, chosen):
    if python:
        command = python_for(python), "-m", "venv", "--without-pip", *flags, tmp_path / ".venv"
        subprocess.run(command, check=True)
    assert in_a_script(tmp_path, 'echo "$VENV"').stdout == f"{tmp_path / chosen}\n"


def test_another_kind_that_is_named_is_refused_and_not_changed(tmp_path):
    subprocess.run([python_for("debian"), "-m", "venv", "--without-pip", tmp_path / "mine"], check=True)
    before = set((tmp_path / "mine").rglob("*"))
    done = in_a_script(tmp_path, "need_packages() { :; }; need_venv", GILSCOPE_VENV=str(tmp_path / "mine"))
    assert (done.returncode, "GILSCOPE_VENV" in done.stderr) == (2, True)
    assert set((tmp_path / "mine").rglob("*")) == before

"""The plugin's options leave the project's configuration as it is, however they are written."""

import os
import re
import sys

import pytest

from tests.live.harness import script
from tests.live.users import finished

pytestmark = pytest.mark.live

FULL = pytest.mark.full
COMMAND = sys.executable, "-m", "pytest"
MAIN = sys.executable, "-c", "import pytest, sys; exit(pytest.main(sys.argv[1:]))"
TESTS = """
    import pytest
    def test_quick(): pass
    @pytest.mark.slow
    def test_slow(): assert False
"""


@pytest.mark.parametrize(
    ("start", "flags", "variable", "configured"),
    [
        (COMMAND, "--gilscope --gilscope-output ../new --gilscope-suppress ../known", "", ""),
        pytest.param(MAIN, "--gilscope --gilscope-output ../new", "", "", marks=FULL),
        pytest.param(COMMAND, "--gilscope -p xdist.plugin -n 1 --gilscope-output ../new", "", "", marks=FULL),
        pytest.param(COMMAND, "--gilscope", "--gilscope-suppress ../known", "", marks=FULL),
        pytest.param(COMMAND, "--gilscope-suppress ../known", "", "--gilscope", marks=FULL),
        pytest.param(MAIN, "--gilscope-suppress ../known", "", "--gilscope", marks=FULL),
        pytest.param(COMMAND, "--gilscope-suppress ../known", "", "", marks=FULL),
    ],
)
def test_a_value_outside_the_project_does_not_move_rootdir(tmp_path, start, flags, variable, configured):
    (project := tmp_path / "project").mkdir()
    (project / "pytest.ini").write_text(f"[pytest]\nmarkers = slow\naddopts = -m 'not slow' {configured}")
    (tmp_path / "known").write_text("gil-hog-00000000")
    script(project, TESTS, "test_it.py")
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": variable}
    done = finished(*start, "-p", "gilscope.pytest_plugin", *flags.split(), cwd=project, env=env)
    assert (done.returncode, re.findall(r"rootdir: ([^\s,]+)", done.stdout)) == (0, [str(project)]), done
    is_recorded = "--gilscope" in (*flags.split(), configured)
    assert ("gilscope: recording" in done.stdout) == is_recorded
    assert ("line 1 matched no finding" in done.stdout) == (is_recorded and "known" in flags + variable)
    assert (tmp_path / "new").exists() == ("new" in flags)

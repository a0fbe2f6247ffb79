import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def hog():
    """A running process with the threads `hog` and `ticker`. It exits when its stdin is closed."""
    program = Path(__file__).parents[1] / "programs" / "views_hog.py"
    with subprocess.Popen(
        [sys.executable, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() == b"ready\n"
        yield process

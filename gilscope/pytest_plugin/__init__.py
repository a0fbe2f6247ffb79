"""`pytest --gilscope`. pytest imports this module in every run, so it imports no more without the flag.

With the flag, pytest starts over under a recorder, which needs no root.

recorder.py   Records that second pytest, answers it, and ends its deadlocks.
tests.py      Runs inside it, and inside xdist's workers: it labels each test, and reports the findings.
results.py    Chooses and words the findings.
mailbox.py    The folder through which the two speak.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator

import pytest

_STATUS = pytest.StashKey[int]()  # of the second pytest, where the first had to wait for it


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gilscope", "deadlocks and lock order, by gilscope").addoption
    add("--gilscope", action="store_true", help="record the tests, and fail on what gilscope finds")
    fail_on = "a severity or worse, or a comma list of kinds (default: %(default)s)"
    add("--gilscope-fail-on", metavar="WHAT", default="error", help=fail_on)
    add("--gilscope-output", metavar="FILE", help="where to write the trace")
    add("--gilscope-suppress", metavar="FILE", help="finding ids, and globs on functions, to leave out")


# This comes before any conftest.py is imported, and before pytest captures the standard streams.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> Generator[None]:
    options = early_config.known_args_namespace
    if options.gilscope and not (options.help or options.version):
        from .mailbox import Mailbox

        if Mailbox.of_environment() is None:
            early_config.stash[_STATUS] = _start_over(early_config)
            args[:], options.noconftest = [], True  # nothing is left for this pytest to do
    yield


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    return config.stash.get(_STATUS, None)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("gilscope"):
        from .mailbox import Mailbox
        from .tests import RecordedTests

        if mailbox := Mailbox.of_environment():
            config.pluginmanager.register(RecordedTests(config, mailbox), "gilscope-tests")


def _start_over(config: pytest.Config) -> int:
    """Runs the same tests under the recorder. It returns only to a program that has called pytest.main()."""
    import subprocess

    from ..base.own_program import own_program

    options, invocation = config.known_args_namespace, config.invocation_params
    if invocation.plugins:
        raise pytest.UsageError(
            "--gilscope runs the tests in a new process, which can't be given pytest.main()'s plugins. "
            "Name them with -p, or run pytest from a shell."
        )
    program = sys.argv[0].removesuffix("/__main__.py").rpartition("/")[2]
    is_command = program in ("pytest", "py.test") and list(invocation.args) == sys.argv[1:]
    request = {
        "command": [
            sys.executable,
            *(sys.orig_argv[1:] if is_command else ["-m", "pytest", *invocation.args]),
        ],
        "fail_on": options.gilscope_fail_on,
        "output": options.gilscope_output,
        "suppress": options.gilscope_suppress,
        "junit": getattr(options, "xmlpath", None),
    }
    recorder = own_program("pytest_plugin.recorder", request)
    sys.stdout.flush()
    return os.execv(sys.executable, recorder) if is_command else subprocess.call(recorder)

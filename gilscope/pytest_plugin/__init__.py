"""`pytest --gilscope`. pytest imports this module in every run, so it imports no more without the flag.

For the same reason it uses only what every version of pytest has, until it has checked the version.
With the flag, pytest starts over under a recorder, which needs no root.

restart.py    Starts that second pytest.
recorder.py   Records it, answers it, and ends its deadlocks.
tests.py      Runs inside it, and inside xdist's workers: it labels each test, and reports the findings.
results.py    Chooses and words the findings.
mailbox.py    The folder through which the two speak.
"""

from __future__ import annotations

from collections.abc import Generator

import pytest

# With each one's metavar, default and help.
_OPTIONS_WITH_VALUES = {
    "--gilscope-fail-on": ("WHAT", "error", "a severity or worse, or a comma list of kinds (default: error)"),
    "--gilscope-output": ("FILE", None, "where to write the trace"),
    "--gilscope-suppress": ("FILE", None, "finding ids, and globs on functions, to leave out"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gilscope", "deadlocks and lock order, by gilscope").addoption
    add("--gilscope", action="store_true", help="record the tests, and fail on what gilscope finds")
    for name, (metavar, default, about) in _OPTIONS_WITH_VALUES.items():
        add(name, metavar=metavar, default=default, help=about)


# This comes before any conftest.py is imported, and before pytest captures the standard streams.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> Generator[None]:
    options = early_config.known_args_namespace
    is_used = options.gilscope or not _OPTIONS_WITH_VALUES.keys().isdisjoint(args)
    if is_used and not (options.help or options.version):
        if not hasattr(pytest, "version_tuple"):  # which came in 7.0
            raise pytest.UsageError(
                f"gilscope's options need pytest 7 or later, and this is pytest {pytest.__version__}. "
                "Upgrade it, or run: gilscope record --fail-on error --stop-on deadlock -- pytest"
            )
        from .restart import restart_if_needed

        if restart_if_needed(early_config, _OPTIONS_WITH_VALUES):
            args[:], options.noconftest = [], True  # nothing is left for this pytest to do
    yield


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("gilscope"):
        from .mailbox import Mailbox

        if mailbox := Mailbox.of_environment():
            from .tests import RecordedTests

            config.pluginmanager.register(RecordedTests(config, mailbox), "gilscope-tests")

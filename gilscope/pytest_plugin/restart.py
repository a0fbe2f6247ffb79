"""Starts pytest over: under the recorder, and with each of our options joined to its value.

pytest chooses its rootdir and its configuration file before it knows a plugin's options. It takes a value
that is a word of its own for a path of tests, if there is such a file, and may then choose the wrong ones.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Collection, Sequence

import pytest

from ..base.own_program import own_program
from .mailbox import Mailbox

_MORE_ARGUMENTS = "PYTEST_ADDOPTS"


class _Finished:
    """A plugin that has the first pytest end with the status of the second."""

    def __init__(self, status: int) -> None:
        self._status = status

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self) -> int:
        return self._status


def restart_if_needed(config: pytest.Config, options_with_values: Collection[str]) -> bool:
    """Returns whether it has run the tests. If so, it returns only to a caller of pytest.main()."""
    options, invocation = config.known_args_namespace, config.invocation_params
    arguments, values = _joined(invocation.args, options_with_values)
    more, more_values = _joined(shlex.split(os.environ.get(_MORE_ARGUMENTS, "")), options_with_values)
    needs_recorder = options.gilscope and Mailbox.of_environment() is None
    # After a wrong choice, --gilscope itself may be missing, if it is in the project's configuration.
    if not needs_recorder and not any(os.path.lexists(value) for value in values + more_values):
        return False
    if invocation.plugins:
        raise pytest.UsageError(
            "--gilscope runs the tests in a new process, which can't be given pytest.main()'s plugins. "
            "Name them with -p, or run pytest from a shell."
            if needs_recorder
            else "pytest has taken the value of a --gilscope option for a path of tests. Join them with =."
        )
    program = sys.argv[0].removesuffix("/__main__.py").rpartition("/")[2]
    is_command = program in ("pytest", "py.test") and list(invocation.args) == sys.argv[1:]
    start = sys.orig_argv[1 : len(sys.orig_argv) - len(invocation.args)] if is_command else ["-m", "pytest"]
    command = [sys.executable, *start, *arguments]
    if needs_recorder:
        request = {
            "command": command,
            "fail_on": options.gilscope_fail_on,
            "output": options.gilscope_output,
            "suppress": options.gilscope_suppress,
            "junit": getattr(options, "xmlpath", None),
        }
        command = own_program("pytest_plugin.recorder", request)
    environment = {**os.environ, _MORE_ARGUMENTS: shlex.join(more)} if more_values else os.environ
    sys.stdout.flush()
    if is_command:
        os.execve(sys.executable, command, environment)
    config.pluginmanager.register(_Finished(subprocess.call(command, env=environment)))
    return True


def _joined(arguments: Sequence[str], options: Collection[str]) -> tuple[list[str], list[str]]:
    """Returns the arguments with those options as OPTION=VALUE, and the values that had to be joined."""
    joined: list[str] = []
    values = []
    for word in map(os.fspath, arguments):
        if joined and joined[-1] in options:
            joined[-1] += f"={word}"
            values.append(word)
        else:
            joined.append(word)
    return joined, values

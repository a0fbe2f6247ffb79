"""Gives the marks of pyproject.toml their effect."""

import os
import signal

import pytest

from tests import pythons
from tests.machine import SLOWDOWN, is_privileged


def pytest_addoption(parser):
    # An option, and not `-m`, so that it can be combined with the user's own `-m`.
    about = "run only the tests that are marked `alone`, or only the others"
    parser.addoption("--part", choices=("alone", "parallel"), help=about)


def pytest_configure():
    # A shell's `&` and nohup start a command with these ignored, which the tests' programs would inherit.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def pytest_collection_modifyitems(config, items):
    if part := config.getoption("part"):
        parts = {"alone": [], "parallel": []}
        for item in items:
            parts["alone" if item.get_closest_marker("alone") else "parallel"].append(item)
        items[:] = parts.pop(part)
        config.hook.pytest_deselected(items=parts.popitem()[1])
    for item in items:
        own = item.get_closest_marker("timeout")
        seconds = own.args[0] if own else float(config.getini("timeout"))
        if SLOWDOWN != 1:
            item.add_marker(pytest.mark.timeout(seconds * SLOWDOWN), append=False)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    pythons.downloads_allowed = bool(marks & {"matrix", "wheels"})
    if "live" in marks and not is_privileged():
        reason = "needs the privilege to load eBPF: run scripts/test, which uses sudo"
        if os.environ.get("CI") == "true" or os.environ.get("GILSCOPE_REQUIRE_LIVE") == "1":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)

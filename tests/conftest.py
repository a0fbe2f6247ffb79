"""Gives the marks of pyproject.toml their effect."""

import os

import pytest

from tests import pythons
from tests.machine import SLOWDOWN, is_privileged


def pytest_collection_modifyitems(config, items):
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

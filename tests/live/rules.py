"""The library that the tests of the rules drive, and ways to pick their findings apart."""

import pytest

from tests.live.harness import PROGRAMS, library


@pytest.fixture(scope="session")
def rules(tmp_path_factory):
    source = (PROGRAMS / "lock_rules.cc").read_text()
    return library(tmp_path_factory.mktemp("rules"), source, "-fno-ipa-icf", name="rules.cc")


def about(report, lock):
    """The findings that have `lock` in the name of one of their locks."""
    return [each for each in report["findings"] if any(lock in name for name in each["locks"])]


def verdicts(report, lock):
    return [(each["kind"], each["severity"]) for each in about(report, lock)]

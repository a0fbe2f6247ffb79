"""Suppression files, and the decision to exit with 1."""

from dataclasses import replace

import pytest
from gilscope.analysis.findings import Evidence, Finding, selection, suppress
from gilscope.tracefile.records import Frame, Gap

from gilscope.base.errors import GilscopeError
from tests.analysis.history import MS, History

STACK = (
    Frame("at::autocast::clear_cache(bool)", library="libtorch_cpu.so"),
    Frame("Table::operator[](int)", library="libtable.so"),
    Frame("Shipper.emit", "/srv/app/ship.py", 3, python=True),
)
FINDING = Finding(
    id="gil-hog-0123abcd",
    kind="gil-hog",
    severity="warning",
    summary="",
    advice="",
    evidence=(Evidence(0, 0, 1, "t", "", STACK),),
)
RULES = "# known\n\ngil-hog-0123abcd  # since 2.1\n  function: at::*\nlibrary:libc10*\n"


def load(tmp_path, data):
    path = tmp_path / "rules"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return suppress.load(path)


@pytest.mark.parametrize(
    "rule",
    ["gil-hog-0123abcd", "id:gil-hog-*", "at::autocast::clear_cache", "function:*clear_cache", "libtorch*",
     "library:*/app/*", "emit", "Table::operator[]"],
)  # fmt: skip
def test_a_rule_matches_an_id_a_function_or_a_library(tmp_path, rule):
    assert load(tmp_path, rule).matches(FINDING)


@pytest.mark.parametrize(
    "rule", ["", "# *", "gil-hog-ffffffff", "function:libtorch*", "library:emit", "clear"]
)
def test_other_rules_match_nothing(tmp_path, rule):
    assert not load(tmp_path, rule).matches(FINDING)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, newline, codec):
    saved = load(tmp_path, f"\ufeff{RULES}".replace("\n", newline).encode(codec))
    assert [(rule.field, rule.pattern) for rule in saved.rules] == [
        ("id", "gil-hog-0123abcd"), ("function", "at::*"), ("library", "libc10*"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    "line", [b"fucntion:f", b"function:", b"gil-hog-0123", b"gil-hog", b"a\0b", b"caf\xe9"]
)
def test_a_rule_that_would_silently_match_nothing_is_refused_with_its_line(tmp_path, line):
    with pytest.raises(GilscopeError, match="line 2"):
        load(tmp_path, b"# caf\xe9\n" + line)


def test_a_missing_file_is_a_clear_error(tmp_path):
    with pytest.raises(GilscopeError, match="No such file"):
        suppress.load(tmp_path / "missing")


@pytest.mark.parametrize(
    ("value", "severity", "expected"),
    [
        ("error", "warning", False),
        ("warning", "error", True),
        ("info", "info", True),
        ("deadlock, GIL-hog", "warning", True),
        ("deadlock", "error", False),
        ("gil-hog", "info", False),
    ],
)
def test_a_severity_means_that_or_worse_and_a_kind_means_above_info(value, severity, expected):
    assert selection.parse(value).matches(replace(FINDING, severity=severity)) is expected


@pytest.mark.parametrize("value", ["", "deadlock,", "errors"])
def test_an_unknown_value_is_refused_with_the_choices(value):
    with pytest.raises(GilscopeError, match=r"(?s)--stop-on doesn't know.*gil-convoy"):
        selection.parse(value, "--stop-on")


def test_fail_on_fails_if_a_finding_may_have_been_missed():
    def failures(run):
        return selection.parse("error").failures(run, [FINDING])

    assert failures(History().run(MS)) == []
    assert "incomplete" in failures(replace(History().run(MS), complete=False))[0]
    assert "musl" in failures(History(problem="musl").run(MS))[0]
    assert "no Python" in failures(History(python=None).run(MS))[0]
    lossy = History()
    lossy.add(Gap(None, "ring full", 0, MS, lost=3))
    assert "3 events lost" in failures(lossy.run(MS))[0]

"""The registry of detectors: it is complete, and a kind's own declaration is all that it needs."""

import pkgutil
from pathlib import Path

from gilscope.analysis.findings import KINDS, Finding, find_all, kinds
from gilscope.analysis.findings.detector import Detector
from gilscope.analysis.findings.registry import DETECTORS
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.records import Snapshot, ThreadState, Wait

from tests.analysis.history import MS, History


def test_each_kind_has_a_module_of_its_name_and_a_section_in_the_docs():
    modules = {module.name for module in pkgutil.iter_modules(kinds.__path__)}
    assert modules == {kind.replace("-", "_") for kind in KINDS}
    docs = (Path(__file__).parents[2] / "docs" / "findings.md").read_text()
    assert [kind for kind in KINDS if f"\n## {kind}\n" not in docs] == []


def test_detectors_explain_only_kinds_that_exist():
    assert {kind for detector in DETECTORS for kind in detector.explains} <= set(KINDS)


def self_deadlock():
    h = History()
    thread, lock = h.thread("main"), h.lock("m")
    state = ThreadState(thread, "waiting", waits_for=Wait(lock.key, Kind.MUTEX, h.tid(thread)))
    for time in (100 * MS, 400 * MS):
        h.add(Snapshot(1, time, (state,)))
    return h.run()


def made_up(kind, severity):
    return Finding(id=f"{kind}-{severity}", kind=kind, severity=severity, summary="", advice="")


def test_a_kind_that_claims_a_hang_replaces_its_deadlock_though_it_is_listed_last():
    def find(run, context):
        return [made_up("cause", "error") for _ in context.claim_hangs(lambda hang: True)]

    run, cause = self_deadlock(), Detector(kind="cause", find=find, explains=("deadlock",))
    assert [finding.kind for finding in find_all(run)] == ["deadlock"]
    assert [finding.kind for finding in find_all(run, [*DETECTORS, cause])] == ["cause"]


def test_a_kind_that_hangs_explain_is_given_their_errors_and_no_others():
    given = []
    detectors = [
        Detector(
            kind="effect", find=lambda _, c: given.extend(c.explanations) or (), explained_by_hangs=True
        ),
        Detector(
            kind="hang", find=lambda *_: [made_up("hang", "info"), made_up("hang", "error")], means_hang=True
        ),
        Detector(kind="other", find=lambda *_: [made_up("other", "error")]),
    ]
    found = find_all(self_deadlock(), detectors)
    assert [finding.id for finding in given] == ["hang-error"]
    assert [finding.id for finding in found] == ["hang-error", "other-error", "hang-info"]

"""What the module of a kind of finding declares about itself, and what its search is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from ..model import Run
from .crashes import Crash
from .finding import Finding
from .waits.hangs import Hang
from .waits.moments import Moments

_Symptom = TypeVar("_Symptom")


@dataclass(slots=True, kw_only=True)
class Context:
    """What the detectors that ran earlier have left unexplained, and what they found."""

    moments: Moments  # the wait graphs
    stall_ns: int  # how long a wait or a call may last
    hangs: list[Hang]
    crashes: list[Crash]
    explanations: list[Finding] = field(default_factory=list)  # the errors of the kinds that explain this one

    def explained_threads(self) -> set[int]:
        """Returns the ids of the threads that `explanations` are about."""
        return {thread for finding in self.explanations for thread in finding.threads}

    def claim_hangs(self, is_explained: Callable[[Hang], bool]) -> list[Hang]:
        """Returns the hangs that the caller explains. No later detector sees them."""
        return _claim(self.hangs, is_explained)

    def claim_crashes(self, is_explained: Callable[[Crash], bool]) -> list[Crash]:
        """Returns the crashes that the caller explains. No later detector sees them."""
        return _claim(self.crashes, is_explained)


@dataclass(frozen=True, slots=True, kw_only=True)
class Detector:
    """One kind of finding: how to search for it, and how it relates to the other kinds."""

    kind: str  # its name in reports, ids and --fail-on
    find: Callable[[Run, Context], Iterable[Finding]]
    # These kinds run after this one: they don't see what it claims, and get its errors as explanations.
    explains: tuple[str, ...] = ()
    means_hang: bool = False  # an error of this kind means that the job is hung
    explained_by_hangs: bool = False  # every kind that means a hang explains this one

    def can_explain(self, other: Detector) -> bool:
        return other.kind in self.explains or (self.means_hang and other.explained_by_hangs)


def _claim(symptoms: list[_Symptom], is_explained: Callable[[_Symptom], bool]) -> list[_Symptom]:
    claimed: list[_Symptom] = []
    left: list[_Symptom] = []
    for symptom in symptoms:
        (claimed if is_explained(symptom) else left).append(symptom)
    symptoms[:] = left
    return claimed

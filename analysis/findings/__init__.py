"""Finds the bugs in a Run, and words each as a Finding. docs/findings.md gives the rules for users.

To add a kind of finding, write a module in kinds/ that ends with a `DETECTOR`, and add its line to
registry.py.

registry.py     The list of detectors, and `find_all`, which runs them.
labels.py       Gives evidence the labels that were active.
kinds/          One module for each kind of finding.
detector.py     What such a module declares, and what it is given.
finding.py      What it returns.
describe.py     Evidence, advice and the parts of ids that several kinds need.
waits/          The wait graph, which decides which threads are hung or stalled.
verdict.py      The one or two sentences that open a report.
unread.py       Says what was beyond a limit, and may hide a hang.
crashes.py      Decides which processes crashed.
lock_order/     The graph of lock orders, its cycles, and how severe each is.
merge.py        Makes one finding of all those that have the same id.
standstill.py   Says which processes ended at a standstill.
waiting.py      Weighs and words the places where threads waited.
gil_limit.py    Decides whether the GIL is what limits a process.
suppress.py     Reads the files of --suppress.
selection.py    Decides what --fail-on and --stop-on match.

A *detector* makes the findings of one kind. A *hang* is a wait that can never end. One kind *explains*
another if it is the deeper cause of the same symptom, as a fork is of a child's deadlock; only the cause is
then reported. A *side* is one thread's part in a finding.
"""

from .finding import SEVERITIES, Edge, Evidence, Finding, Severity
from .registry import KINDS, find_all, is_hang

__all__ = ["KINDS", "SEVERITIES", "Edge", "Evidence", "Finding", "Severity", "find_all", "is_hang"]

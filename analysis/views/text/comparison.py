"""The comparison of two traces, for people."""

from __future__ import annotations

from typing import IO

from ...comparison import Comparison, WaitChange
from ...findings import Finding
from ...words import counted, duration, listed
from ..sections import verdict
from .report import TONE_STYLES
from .terminal_writer import TerminalWriter

_MAX_WAITS = 10
_MAX_FINDINGS = 10
_MIN_CHANGE = 0.001  # seconds in a second
_CLEAR_CHANGE = 0.1  # as a share of the larger figure. Runs of one program often differ by less.


def print_comparison(comparison: Comparison, out: IO[str]) -> None:
    writer = TerminalWriter(out)
    writer.prose(_answer(comparison), "bold", indent=0)
    for caveat in comparison.caveats:
        writer.prose(caveat, "yellow", indent=0)
    for name, report in ("Before", comparison.before), ("After", comparison.after):
        writer.heading(f"{name}, over {duration(report.run.watched_ns)}")
        opening, rest = verdict.split(report.verdict)
        writer.prose(rest, lead=(opening, TONE_STYLES[verdict.tone(report)]))
    for title, findings in (
        ("Gone", comparison.gone),
        ("New", comparison.new),
        ("Still there", comparison.remaining),
    ):
        if serious := _serious(findings):
            writer.heading(title)
        for finding in serious[:_MAX_FINDINGS]:
            writer.prose(f"  {finding.summary}", lead=(f"{finding.severity} {finding.id}", "bold"))
        if len(serious) > _MAX_FINDINGS:
            writer.prose(f"… and {len(serious) - _MAX_FINDINGS:,} more: see --json", "dim")
    if changed := [each for each in comparison.waits if abs(each.change) >= _MIN_CHANGE][:_MAX_WAITS]:
        writer.heading("The waits that changed most, for each second of the run")
        rows = [[_time(each.before), _time(each.after), _change(each), _title(each)] for each in changed]
        writer.table(["before", "after", "change", "wait"], rows, left=(3,))
    writer.print()


def _serious(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity != "info"]


def _answer(comparison: Comparison) -> str:
    gone, new, remaining = (
        len(_serious(each)) for each in (comparison.gone, comparison.new, comparison.remaining)
    )
    parts = [f"{counted(gone, 'finding is', 'findings are')} gone"] * bool(gone)
    parts += [f"{counted(new, 'finding is', 'findings are')} new"] * bool(new)
    parts += [f"{counted(remaining, 'finding is', 'findings are')} still there"] * bool(remaining)
    answer = f"{listed(parts)}." if parts else "Neither trace has an error or a warning."
    before, after = (
        sum(each.before for each in comparison.waits),
        sum(each.after for each in comparison.waits),
    )
    if max(before, after) < _MIN_CHANGE:
        return answer
    if abs(after - before) < _CLEAR_CHANGE * max(before, after):
        way = f"stayed at about {_time(after)}"
    else:
        way = f"{'fell' if after < before else 'rose'} from {_time(before)} to {_time(after)}"
    return f"{answer} Waiting inside work {way} a second, over all threads."


def _time(seconds: float) -> str:
    return duration(seconds * 1e9)


def _change(each: WaitChange) -> str:
    return ("+" if each.change > 0 else "-") + _time(abs(each.change))


def _title(each: WaitChange) -> str:
    return f"{each.place}, for {each.on}" if each.place else f"for {each.on}"

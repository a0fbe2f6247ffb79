"""What a trace shows in a notebook. Its styles are inline, since a style sheet would change every cell."""

from __future__ import annotations

import base64

from ...report import Report
from ..lanes.legend import SEVERITY_COLORS
from ..sections import verdict, watched
from .markup import Markup, tag

_MAX_LISTED = 10
_TONES = SEVERITY_COLORS | {"plain": "inherit", "good": "#2e8b57"}


def summary(report: Report, png: bytes | None, text: str) -> Markup:
    """Returns the verdict, a line for each finding, the plot, and the report's `text` behind a click."""
    opening, rest = verdict.split(report.verdict)
    parts = [tag("p", tag("b", opening, style=f"color: {_TONES[verdict.tone(report)]}"), rest)]
    parts += [tag("p", tag("i", caveat)) for caveat in watched.caveats(report.run)]
    cause, serious = verdict.cause(report), [each for each in report.findings if each.severity != "info"]
    for finding in serious[:_MAX_LISTED]:
        name = tag("b", f"{finding.severity} {finding.kind}", style=f"color: {_TONES[finding.severity]}")
        parts.append(tag("p", name, ": ", "" if finding is cause else f"{finding.summary} ", finding.advice))
    if png:
        source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        parts.append(Markup(f'<img src="{source}" alt="A timeline for each thread" style="max-width: 100%">'))
    lines = (part for line in text.splitlines() for part in (line, Markup("\n")))
    parts.append(tag("details", tag("summary", "The whole report"), tag("pre", *lines)))
    # With this class, JupyterLab doesn't take the text between two dollar signs for a formula.
    return tag("div.tex2jax_ignore.mathjax_ignore", *parts)

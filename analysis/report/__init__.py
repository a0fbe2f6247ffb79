"""From recordings to a report, as text or as JSON."""

from .data import finding_json, to_json, write_json
from .report import Report, build, from_run
from .text import print_finding, print_report, render

__all__ = [
    "Report",
    "build",
    "finding_json",
    "from_run",
    "print_finding",
    "print_report",
    "render",
    "to_json",
    "write_json",
]

"""The report as text for a terminal or a log. The sections that the HTML page shares are in ../sections/.

report.py            Puts the report together.
findings.py          Writes the findings.
comparison.py        Writes the comparison of two traces.
terminal_writer.py   Wraps, aligns and styles the lines.
"""

from .report import print_finding, print_report, render, render_finding

__all__ = ["print_finding", "print_report", "render", "render_finding"]

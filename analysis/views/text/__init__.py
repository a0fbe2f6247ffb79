"""The report as text for a terminal or a log."""

from .report import print_finding, print_report, render

__all__ = ["print_finding", "print_report", "render"]

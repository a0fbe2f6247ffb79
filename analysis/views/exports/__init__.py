"""A report in other tools' formats. Each is imported only when it is asked for."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ....base.errors import GilscopeError
from ....base.transaction import Transaction
from ...words import safe
from ..outfile import create_view

if TYPE_CHECKING:
    from ...report import Report

FORMATS = ("html", "perfetto", "parquet", "folded")


def export(report: Report, format: str, path: str | Path) -> None:
    """`path` is a folder for Parquet, and a file for the others. A failure leaves it as it was."""
    if format == "parquet":
        if find_spec("pyarrow") is None:
            raise GilscopeError("Writing Parquet needs pyarrow.", "Install it: python -m pip install pyarrow")
        from .parquet import write_parquet

        write_parquet(report.run, report.findings, Path(path))
        return
    pieces = _pieces(report, format)
    with Transaction() as files, create_view(files, Path(path)) as file:
        for piece in pieces:
            file.write(piece)


def _pieces(report: Report, format: str) -> Iterable[bytes]:
    if format == "html":
        from ..html.page import page

        return [page(report).encode()]
    if format == "perfetto":
        from .perfetto import perfetto

        return perfetto(report.run, report.findings)
    if format == "folded":
        from .folded import folded

        return folded(report.run)
    raise GilscopeError(f"There is no format {safe(format)}.", f"Choose one of {', '.join(FORMATS)}.")

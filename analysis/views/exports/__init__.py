"""Writes a report in the formats of other tools.

To add a format, write a module with a `write(report, path)`, and add its line to `_FORMATS`.

perfetto.py, protobuf.py   A trace for the Perfetto UI, and its wire format.
parquet.py, tables.py      Parquet files, and the pandas tables that they and the Python API share.
folded.py                  Folded stacks for flame graphs.
flamegraph.py              Flame graphs, as a picture.
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ....base.errors import GilscopeError
from ...words import safe

if TYPE_CHECKING:
    from ...report import Report


class _Format(NamedTuple):
    title: str
    module: str  # imported only when it is asked for, since some take long to load
    needs: str | None = None  # a package that gilscope does not install by default


_FORMATS = {
    "html": _Format("HTML", "..html.document"),
    "perfetto": _Format("Perfetto", ".perfetto"),
    "parquet": _Format("Parquet", ".parquet", needs="pyarrow"),
    "folded": _Format("folded stacks", ".folded"),
    "flamegraph": _Format("a flame graph", ".flamegraph"),
}
FORMATS = tuple(_FORMATS)


def export(report: Report, format: str, path: str | Path) -> None:
    """Writes the report to `path`, a folder for Parquet and else a file. A failure leaves it as it was."""
    if format not in _FORMATS:
        raise GilscopeError(f"There is no format {safe(format)}.", f"Choose one of {', '.join(FORMATS)}.")
    title, module, needs = _FORMATS[format]
    if needs and find_spec(needs) is None:
        raise GilscopeError(f"Writing {title} needs {needs}.", f"Install it: python -m pip install {needs}")
    import_module(module, __name__).write(report, Path(path))

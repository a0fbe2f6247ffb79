"""Loads the BPF programs with one of two engines. An engine only returns file descriptors.

base.py     What the engines load, and what they return.
builtin.py  Loads the object that was compiled with the package.
bcc.py      Compiles the source at each start.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from .....base.errors import HostError
from .base import PROGRAMS, LoadedProbes

ENGINES = ("builtin", "bcc")


def load(
    engine: str, sizes: Mapping[str, int], *, multi: bool, programs: Collection[str] = tuple(PROGRAMS)
) -> LoadedProbes:
    """Loads the probes with an engine, which may be "auto". With `multi`, uprobes attach many at a time."""
    from . import bcc, builtin

    if engine != "auto":
        loader = {"builtin": builtin.load, "bcc": bcc.load}[engine]
        return loader(sizes, programs, uprobe_multi=multi)
    try:
        return builtin.load(sizes, programs, uprobe_multi=multi)
    except HostError as first:
        try:
            return bcc.load(sizes, programs, uprobe_multi=multi)
        except HostError:
            raise first from None

"""Picks the source of events for an `--engine`."""

from __future__ import annotations

from typing import Protocol

from ...base.errors import GilscopeError, HostError
from ..options import Options
from ..process import yama
from .ebpf.engines import ENGINES as EBPF_ENGINES
from .ebpf.source import EbpfSource
from .preload.source import PreloadSource
from .source import Source


class SourceType(Protocol):
    @property
    def needs_hold(self) -> bool:
        """Is that of the Source."""

    def check(self, options: Options) -> None:
        """Raises if the source can't work here. It opens nothing, since a command is forked next."""

    def __call__(self, options: Options) -> Source: ...


ENGINES: dict[str, SourceType] = {
    **dict.fromkeys(("auto", *EBPF_ENGINES), EbpfSource),
    "preload": PreloadSource,
}


def choose_source(options: Options) -> tuple[SourceType, HostError | None]:
    """Returns a source that has passed its check, and why eBPF can't be used if `auto` has passed it over."""
    if options.engine not in ENGINES:
        raise GilscopeError(f"There is no engine {options.engine!r}.", f"Choose one of {', '.join(ENGINES)}.")
    try:
        ENGINES[options.engine].check(options)
    except HostError as refusal:
        if options.engine != "auto":
            raise
        if not options.command:
            on_dump = "" if "gilscope dump" in refusal.remedy else f" {yama.advice_on_dump()}"
            raise HostError(refusal.cause, refusal.remedy + on_dump) from None
        try:
            PreloadSource.check(options)
        except HostError:
            raise refusal from None
        return PreloadSource, refusal
    return ENGINES[options.engine], None

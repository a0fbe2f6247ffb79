"""Repeats the hashes of bpf/hash.h and bpf/preload/tables.h, to find what the library has stored."""

from __future__ import annotations

from collections.abc import Iterable

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_WORD = (1 << 64) - 1


def mix_hash(start: int, values: Iterable[int]) -> int:
    """Returns `start` with each value mixed into it in turn."""
    for value in values:
        start = (start ^ value) * _GOLDEN_RATIO & _WORD
        start ^= start >> 29
    return start


def bucket_index(key: int, buckets: int) -> int:
    return ((key * _GOLDEN_RATIO & _WORD) >> 32) * buckets >> 32

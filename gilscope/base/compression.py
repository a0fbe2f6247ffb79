"""Zstandard: the standard library's module from Python 3.14, and its backport before that."""

import sys

from .errors import HostError

if sys.version_info < (3, 14):
    from backports import zstd
else:
    try:
        from compression import zstd
    except ImportError:
        raise HostError(
            "This Python was built without compression.zstd, which gilscope needs.",
            "Install libzstd's headers (Debian: libzstd-dev) and build it again, or use another Python.",
        ) from None

__all__ = ["zstd"]

"""The few pieces of protobuf's wire format that a Perfetto trace needs.

The generated classes would cost every user two more packages, and are slower than joining bytes.
"""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

_VARINT, _FIXED64, _LENGTH = 0, 1, 2
_BYTES = [bytes([value]) for value in range(0x80)]


def varint(value: int) -> bytes:
    """Encodes a number that is not negative, with seven bits in a byte and the lowest first."""
    if value <= 0x7F:
        return _BYTES[value]
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def padded_varints(values: npt.NDArray[np.int64], width: int) -> list[bytes]:
    """Encodes each number in `width` bytes. Parsers accept the padding, which Perfetto itself writes."""
    digits = (values[:, None] >> 7 * np.arange(width) & 0x7F).astype(np.uint8)
    digits[:, :-1] |= 0x80
    return list(digits.view(f"V{width}").ravel().tolist())


def number(field: int, value: int) -> bytes:
    return varint(field << 3 | _VARINT) + varint(value)


def fixed64(field: int, value: int) -> bytes:
    return varint(field << 3 | _FIXED64) + value.to_bytes(8, "little")


def message(field: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return varint(field << 3 | _LENGTH) + varint(len(body)) + body


def string(field: int, value: str) -> bytes:
    return message(field, value.encode(errors="backslashreplace"))

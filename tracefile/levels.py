"""The levels of a recording. Their numbers are part of the file format."""

from enum import IntEnum


class Level(IntEnum):
    """How much is watched. Each level sees all that the one before it sees."""

    WAITS = 1
    GIL = 2
    LOCKS = 3

"""Notes in the trace when a job was told to end. The analysis takes the last snapshots from before then."""

from __future__ import annotations

from dataclasses import dataclass

from .image import Image

# A job that got a signal may as well have carried on, and ended later for its own reasons. Unless it dies of
# that very signal, it counts as having obeyed only if it ends this soon.
_SUCCEEDS_WITHIN_NS = 1_000_000_000
_FAILS_WITHIN_NS = 10_000_000_000


@dataclass(frozen=True)
class Telling:
    """A signal for the job, with the images that were there when it came."""

    signal: int
    time: int
    images: list[Image]
    was_hung: bool = False  # so that an end with status 0 is not its own either

    def explains(self, exit_code: int, end: int) -> bool:
        """Returns whether the command ended so soon that this signal is inferred to be why."""
        within = _FAILS_WITHIN_NS if exit_code or self.was_hung else _SUCCEEDS_WITHIN_NS
        return end - self.time <= within

    def is_cause_of(self, exit_code: int) -> bool:
        return exit_code in (-self.signal, 128 + self.signal)

    def write(self) -> None:
        for image in self.images:
            if image.record.told_to_end is None:
                image.update(told_to_end=self.time)


class SharedSignals:
    """Keeps the signals that the job got beside gilscope, until it is known whether they have ended it."""

    def __init__(self) -> None:
        self._tellings: list[Telling] = []

    def add(self, telling: Telling) -> None:
        self._tellings = [each for each in self._tellings if telling.time - each.time <= _FAILS_WITHIN_NS]
        self._tellings.append(telling)

    def settle(self, exit_code: int, end: int) -> int | None:
        """Is given the command's end. Writes the signal that it has obeyed, if any, and returns it."""
        tellings, self._tellings = self._tellings, []
        obeyed = [each for each in tellings if each.explains(exit_code, end)]
        if fatal := [each for each in obeyed or tellings[-1:] if each.is_cause_of(exit_code)]:
            obeyed = fatal
        for telling in obeyed:  # It may have taken several, as Python does if it must join its threads.
            telling.write()
        return obeyed[0].signal if obeyed else None

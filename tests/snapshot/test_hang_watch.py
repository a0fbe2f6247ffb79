"""How often the recorder's looks lead to snapshots that are written."""

from gilscope.tracer.recording.hang_watch import HangWatch
from gilscope.tracer.snapshot.motion import Stay


def written(watch, *stays):
    return watch.is_worth_writing([Stay(place, int(s * 1e9), True, False) for place, s in stays], 0)


def test_a_long_wait_is_written_as_its_age_doubles():
    watch = HangWatch()
    assert [age for age in range(100) if written(watch, (1, age))] == [1, 2, 4, 8, 16, 32, 64]


def test_a_wait_that_keeps_coming_back_is_written_once():
    watch = HangWatch()
    assert sum(written(watch, (1, 0.3 + look % 2 * 0.5)) for look in range(100)) == 1


def test_an_old_wait_is_written_again_when_things_around_it_change():
    watch = HangWatch()
    assert written(watch, (1, 100), (2, 0))
    assert not written(watch, (1, 101), (2, 0))
    assert written(watch, (1, 102))  # all other threads are idle now
    watch.failures += 1
    assert written(watch, (1, 103))

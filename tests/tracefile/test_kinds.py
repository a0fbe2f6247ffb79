"""The enums that Python and the probes both spell out agree, and every kind of lock has its traits."""

import pytest
from gilscope.tracefile.events import Flag, Teardown, Type
from gilscope.tracefile.kinds import TRAITS, Kind, trait_array
from gilscope.tracefile.levels import Level
from gilscope.tracer.sources.abi import CONSTANTS
from gilscope.tracer.sources.ops import Hint, Op

NOT_IN_THE_PROBES = {"TYPE_REINIT", "HINT_NONE"}


@pytest.mark.parametrize("enum", [Kind, Level, Type, Flag, Teardown, Op, Hint])
def test_the_c_header_has_the_same_names_and_numbers(enum):
    prefix = f"{enum.__name__.upper()}_"
    ours = {prefix + name: member.value for name, member in enum.__members__.items()}
    theirs = {name: value for name, value in CONSTANTS.items() if name.startswith(prefix)}
    assert {name: value for name, value in ours.items() if name not in NOT_IN_THE_PROBES} == theirs


def test_every_kind_has_one_row_of_traits_and_a_noun_of_its_own():
    assert list(TRAITS) == list(Kind)
    assert len({kind.traits.noun for kind in Kind}) == len(Kind)


def test_a_trait_as_an_array_treats_an_unknown_kind_as_a_futex():
    has_holder = trait_array(lambda traits: traits.has_holder)
    assert has_holder[[Kind.MUTEX, Kind.FUTEX, 255]].tolist() == [True, False, False]
    assert trait_array(lambda traits: traits.holds_seen_at or 0)[Kind.GIL] == Level.GIL

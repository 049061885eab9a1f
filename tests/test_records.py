"""A record behaves as the frozen dataclass of the same fields does."""

import itertools
import pickle
from dataclasses import dataclass, field, replace

import pytest

from hloom.records import record


def family(make):
    @make
    class Base:
        size: int
        note: str = field(default="", compare=False, repr=False)

    @make
    class Derived(Base):
        dims: tuple = ()

    @make
    class Twin(Base):
        pass

    return [
        Base(1),
        Base(1, "x"),
        Base(2),
        Derived(1),
        Derived(1, dims=(2,)),
        replace(Derived(3), size=1),
        Twin(1),
    ]


def test_records_compare_hash_and_print_as_dataclasses_do():
    mine, theirs = family(record), family(dataclass(frozen=True))
    assert [*map(repr, mine)] == [*map(repr, theirs)]
    assert [a == b for a, b in itertools.product(mine, mine)] == [
        a == b for a, b in itertools.product(theirs, theirs)
    ]
    assert len(set(mine)) == len(set(theirs)) == 5


@record(slots=True)
class Slotted:
    size: int


@record(eq=False)
class Unique:
    size: int


def test_options():
    assert pickle.loads(pickle.dumps(Slotted(3))) == Slotted(3)
    assert len({Unique(1), Unique(1)}) == 2
    with pytest.raises(AttributeError):
        Slotted(3).other = 1

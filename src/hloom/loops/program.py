"""A lowered program: kernels that say what is computed and not in which order, under control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle
from typing import Any, NamedTuple, Self

from hloom.ir import Instruction, Shape
from hloom.loops import prim
from hloom.loops.build import const
from hloom.loops.complexes import Complex
from hloom.loops.functions import Combiner, Function, substitute, walk
from hloom.loops.index import meet_only_in_step, terms_of
from hloom.loops.nodes import Buffer, Expr
from hloom.loops.statements import Store
from hloom.records import record

USUAL_TRIPS = 50
"""What a loop is taken to make, if it does not say."""
Homes = Callable[[Buffer], Buffer]
"""For each buffer that some code names, the one whose memory is meant."""


@dataclass(eq=False)
class Step:
    origin: Sequence[Any] = field(default=(), kw_only=True)
    """What the step was made from. Only reports look inside."""
    after_barrier: bool = field(default=False, kw_only=True)
    """Whether it is the first after an optimization barrier, across which no steps are merged."""

    @property
    def expressions(self) -> Sequence[Expr]:
        return ()

    @cached_property
    def nodes(self) -> list[Expr]:
        """Of the expressions, each after its arguments."""
        return walk(self.expressions)

    @cached_property
    def loads(self) -> list[Expr]:
        return [each for each in self.nodes if each.op is prim.LOAD]

    @cached_property
    def folds(self) -> list[Expr]:
        return [each for each in self.nodes if each.op is prim.FOLD]

    @property
    def reads(self) -> Sequence[Buffer]:
        return list(dict.fromkeys(load.buffer for load in self.loads))

    @property
    def writes(self) -> Sequence[Buffer]:
        """The buffers whose earlier contents are lost, even if later steps are left to fill a part."""
        return ()

    @property
    def updates(self) -> Sequence[Buffer]:
        """The buffers that are changed in part."""
        return ()


def _stores_with(stores: Sequence[Store], expressions: Sequence[Expr]) -> tuple[Store, ...]:
    parts = iter(expressions)
    rounds = zip(cycle(stores), parts, parts)
    return tuple([Store(old.buffer, position, value) for old, position, value in rounds])


@dataclass(eq=False)
class Map(Step):
    """Does the stores for every value of the variables, in any order. Values are computed before stores."""

    variables: tuple[Expr, ...]
    stores: tuple[Store, ...]
    partial: bool = False
    """Whether the buffers' other elements are kept."""

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple([part for store in self.stores for part in (store.position, store.value)])

    @property
    def may_be_in_place(self) -> bool:
        """What is read where a result is stored may share its memory, so nothing may be stored twice."""
        read, written = {load.args[0] for load in self.loads}, {store.position for store in self.stores}
        chosen = any(not atom.free for each in read | written for atom in terms_of(each)[0])  # at run time
        return bool(read & written) or (
            chosen and any(meet_only_in_step(a, b) for a in written for b in read)
        )

    def stores_with(self, expressions: Sequence[Expr]) -> tuple[Store, ...]:
        """The stores, given what became of `expressions`: once, or several times over if unrolled."""
        return _stores_with(self.stores, expressions)

    def rebuilt(self, expressions: Sequence[Expr], variables: tuple[Expr, ...] | None = None) -> Self:
        """The map with those stores, and over other variables if any are given."""
        variables = self.variables if variables is None else variables
        if variables == self.variables and expressions == self.expressions:
            return self
        return replace(self, variables=variables, stores=self.stores_with(expressions))

    @property
    def writes(self) -> Sequence[Buffer]:
        return () if self.partial else list(dict.fromkeys(store.buffer for store in self.stores))

    @property
    def updates(self) -> Sequence[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores)) if self.partial else ()


@record
class Update:
    """Where `condition` holds, the values are combined into the buffers at `position`."""

    position: Expr
    values: tuple[Expr, ...]
    condition: Expr


@dataclass(eq=False)
class Accumulate(Step):
    """Applies the updates for every value of the variables. Each element gets its own in order."""

    variables: tuple[Expr, ...]
    buffers: tuple[Buffer, ...]
    changes: tuple[Update, ...]
    combiner: Combiner
    disjoint: frozenset[Expr]
    """Variables whose different values never meet in one element."""
    window: frozenset[Expr]
    """Variables whose different values do not meet while the others stay fixed."""
    rows: int
    """How many equal parts `row` divides the buffers into."""
    row: Expr | None
    """If each update stays within one part: its number, which is out of range if the update is dropped."""
    is_sorted: bool
    """Whether `row` never falls as the variables outside `window` advance."""

    @property
    def expressions(self) -> Sequence[Expr]:
        return [part for each in self.changes for part in (each.position, each.condition, *each.values)]

    @property
    def updates(self) -> Sequence[Buffer]:
        return self.buffers


@dataclass(eq=False)
class Scan(Step):
    """Stores the running combination of the elements as `along`, one of the variables, grows."""

    variables: tuple[Expr, ...]
    along: Expr
    combiner: Combiner
    initial: tuple[Expr, ...]
    elements: tuple[Expr, ...]
    finish: Function
    """From the accumulators to what is stored."""
    buffers: tuple[Buffer, ...]
    position: Expr

    @property
    def expressions(self) -> Sequence[Expr]:
        return (*self.initial, *self.elements, self.position)

    @property
    def writes(self) -> Sequence[Buffer]:
        return self.buffers


@dataclass(eq=False)
class Fourier(Step):
    """For every value of the variables, a discrete Fourier transform. The inverse is not scaled.

    Elements and results are each a real and an imaginary part. Where one side is real, it has one part,
    and the other side is the first `length // 2 + 1` places of the spectrum.
    """

    variables: tuple[Expr, ...]
    length: int
    inverse: bool
    along: Expr
    """The variable that runs over the elements."""
    elements: tuple[Expr, ...]
    to: Expr
    """The variable that runs over the results."""
    results: tuple[Expr, ...]
    """Variables, through which the stores see each result."""
    stores: tuple[Store, ...]
    has_fma: bool

    @property
    def is_real(self) -> bool:
        return len(self.elements) != len(self.results)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.elements, *(part for store in self.stores for part in (store.position, store.value)))

    @property
    def writes(self) -> Sequence[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    def rebuilt(self, expressions: Sequence[Expr], variables: tuple[Expr, ...] | None = None) -> Self:
        """Given what became of `expressions`, and over other variables if any are given."""
        count, variables = len(self.elements), self.variables if variables is None else variables
        stores = _stores_with(self.stores, expressions[count:])
        return replace(self, variables=variables, elements=tuple(expressions[:count]), stores=stores)

    def element_at(self, place: Expr, others: Mapping[Expr, Expr] | None = None) -> Complex:
        parts = substitute(self.elements, {self.along: place, **(others or {})})
        return Complex(*(*parts, const(0, parts[0].type))[:2])

    def stores_at(self, place: Expr, z: Complex, others: Mapping[Expr, Expr] | None = None) -> list[Store]:
        values = {self.to: place, **dict(zip(self.results, (z.real, z.imag))), **(others or {})}
        return [*_stores_with(self.stores, substitute(self.expressions[len(self.elements) :], values))]


@dataclass(eq=False)
class Opaque(Step):
    """A step that reads and writes whole buffers."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]

    @property
    def reads(self) -> Sequence[Buffer]:
        return self.inputs

    @property
    def writes(self) -> Sequence[Buffer]:
        return self.outputs


@dataclass(eq=False)
class Sort(Opaque):
    """Sorts each row of `length` elements, stably."""

    length: int
    sources: tuple[int | None, ...]
    """For each output, the input whose elements it gets; or None, for their places in the row."""
    less: Function
    """Of two elements of the first input, two of the second, and so on."""
    key: Function | None
    """If known: from an element of each input to unsigned integers, major first, that order as `less`."""


@dataclass(eq=False)
class Largest(Opaque):
    """Of each row of `length` elements, the `count` with the largest keys, in order, and their i32 places.

    Of equal keys the earlier comes first.
    """

    length: int
    count: int
    key: Function
    """From an element to one unsigned integer."""


@dataclass(eq=False)
class Copy(Opaque):
    """Of one buffer to one other. Planning removes most."""

    reason: str


@dataclass(eq=False)
class Swap(Opaque):
    """In place of a copy whose source is not read again: two temporaries exchange their memory."""


class Callee(NamedTuple):
    """What an external step calls. The shapes are flat, and have the layouts of the step's buffers."""

    instruction: Instruction
    operands: tuple[Shape, ...]
    results: tuple[Shape, ...]


@dataclass(eq=False)
class External(Opaque):
    """A call of something that the runtime supplies. A buffer among both inputs and outputs is updated."""

    call: Callee

    @property
    def writes(self) -> Sequence[Buffer]:
        return [buffer for buffer in self.outputs if buffer not in self.inputs]

    @property
    def updates(self) -> Sequence[Buffer]:
        return [buffer for buffer in self.outputs if buffer in self.inputs]


@dataclass(eq=False)
class Control(Step):
    selector: Expr
    blocks: list[list[Step]]

    @property
    def expressions(self) -> Sequence[Expr]:
        return (self.selector,)


@dataclass(eq=False)
class Loop(Control):
    """Runs the first block, and then the second and all again if the selector holds."""

    most_trips: int | None = None
    trips: int | None = None
    """How often the second block runs, where that is known exactly."""


class Switch(Control):
    """Runs the block that the selector numbers; the last if there is no such block."""


@dataclass(eq=False)
class Program:
    steps: list[Step]
    arguments: list[Buffer]
    results: list[Buffer]
    """A donated argument and its result are one buffer."""
    storage: dict[Buffer, Buffer] = field(default_factory=dict)
    """For a buffer that shares its memory, the one that stands for all that do."""

    def home(self, buffer: Buffer) -> Buffer:
        return self.storage.get(buffer, buffer)


def trips_of(step: Control) -> int:
    """How often its blocks may be expected to run."""
    return (step.most_trips or USUAL_TRIPS) if isinstance(step, Loop) else 1


def steps_in(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Control):
            for block in step.blocks:
                yield from steps_in(block)

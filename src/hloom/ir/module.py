"""Instructions, computations and modules. None is changed once it is built."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, Self, TypeVar, cast

from hloom.errors import Error, InvalidError, Place, Source
from hloom.ir.factors import Factors
from hloom.ir.shapes import Shape
from hloom.ir.sharding import Sharding
from hloom.records import record

E = TypeVar("E", bound=Error)
N = TypeVar("N")
Verbatim = tuple[tuple[str, str], ...]
"""Attributes that hloom gives no meaning, as (name, HLO text) pairs."""
Runs = Sequence[tuple["Computation", int]]


@record
class Op:
    """What an instruction does. A subclass's fields are its attributes, named as in HLO text.

    A subclass also states its traits, by which passes know a family of ops without naming its members.
    """

    OPCODE: ClassVar[str]

    POINTWISE: ClassVar[bool] = False
    """Each element of the result comes from the operands' elements at the same index."""
    VIEW: ClassVar[bool] = False
    """Each element of the result is one of the only operand's, at an index known when compiling."""
    FOLD: ClassVar[bool] = False
    """Each element of the result combines many of the operands'."""
    INDEXED: ClassVar[bool] = False
    """Reads or updates an array at indices that are data. `access_of` says how."""
    CONTROL: ClassVar[bool] = False
    """Decides at run time which of its computations run, and how often."""
    PLAIN: ClassVar[bool] = False
    """Calls nothing, has no effects and ignores layouts, which spares asking. Views and pointwise ops are."""
    PURE: ClassVar[bool] = False
    """Always ends and never fails, if what it calls does, so it may run unasked. Plain ops and folds are."""
    PER_DEVICE: ClassVar[bool] = False
    """Communicates, or asks which device it is on."""
    EXTERNAL: ClassVar[bool] = False
    """The runtime supplies it, as it does all that is per device."""
    FREE: ClassVar[bool] = False
    """Only names or orders values: it computes nothing and moves no bytes."""

    def __init_subclass__(cls) -> None:
        cls.PLAIN |= cls.POINTWISE or cls.VIEW
        cls.PURE |= cls.PLAIN or cls.FOLD
        cls.EXTERNAL |= cls.PER_DEVICE

    @property
    def opcode(self) -> str:
        return self.OPCODE

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        """The result's shape, or an `InvalidError`.

        `given` supplies what operands and attributes leave open, such as the dimensions of a reshape.
        """
        raise NotImplementedError(self.opcode)

    def add_factors(self, factors: Factors) -> None:
        """States which dimensions move together. Without this, only a pointwise or indexed op is split."""
        factors.pointwise()

    def flops(self, operands: Sequence[Shape], size: int) -> int:
        """For a first result of `size` elements, and apart from what it calls."""
        return size if self.POINTWISE else 0

    def runs(self, operands: Sequence[Shape], size: int) -> Runs:
        """How often it runs each computation, for a first result of `size` elements."""
        return ()

    @property
    def has_effects(self) -> bool:
        """Whether the op must run, in order, even if its result is unused."""
        return bool(self.called) and any(computation.has_effects for computation in self.called)

    @cached_property
    def key(self) -> Hashable:
        """Equal for equal ops. Hashing it runs no Python, unless an attribute's own hash does."""
        kind: Any = type(self)
        return kind, *[getattr(self, name) for name in _fields(kind)]

    @cached_property
    def called(self) -> tuple[Computation, ...]:
        found: list[Computation] = []
        for name in _computation_fields(cast(Any, type(self))):
            value = getattr(self, name)
            found += value if isinstance(value, tuple) else [value] if value else []
        return tuple(found)

    def map_called(self, change: Callable[[Computation], Computation]) -> Self:
        """This op, with `change` applied to each computation that it calls."""
        changes: dict[str, Any] = {}
        for name in _computation_fields(cast(Any, type(self))):
            value = getattr(self, name)
            changes[name] = tuple(map(change, value)) if isinstance(value, tuple) else value and change(value)
        return dataclasses.replace(self, **changes) if changes else self


@cache
def _fields(op: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(op))


@cache
def _computation_fields(op: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(op) if "Computation" in str(field.type))


@record
class Parameter(Op):
    """An argument of the computation."""

    OPCODE = "parameter"
    FREE = True
    number: int

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        if given is None or operands:
            raise InvalidError("a parameter has a shape and no operands")
        return given


@dataclass(eq=False, slots=True, repr=False)
class Instruction:
    """One value. Names are hints: the printer makes them unique."""

    op: Op
    operands: tuple[Instruction, ...]
    shape: Shape
    name: str = ""
    place: Place | None = None
    source: Source | None = None
    sharding: Sharding | None = None
    after: tuple[Instruction, ...] = ()
    """Control predecessors."""
    verbatim: Verbatim = ()

    def copy(self, operands: Iterable[Instruction], op: Op | None = None) -> Instruction:
        """The same instruction on other operands, without control predecessors."""
        return Instruction(
            op or self.op, tuple(operands), self.shape, self.name,
            self.place, self.source, self.sharding, (), self.verbatim,
        )  # fmt: skip

    def error(self, kind: type[E], message: str) -> E:
        """An error that names this instruction and its place."""
        return kind(f"{self}: {message}", self.place, self.source)

    def __repr__(self) -> str:
        return self.op.opcode[:80] + f" %{self.name[:80]}" * bool(self.name)


def post_order(roots: Iterable[N], inputs: Callable[[N], Iterable[N]]) -> list[N]:
    """All that the roots depend on, each node after its inputs. Does not recurse."""
    order: list[N] = []
    seen: set[N] = set()
    stack: list[tuple[N, Iterator[N]]] = []
    siblings = iter(roots)
    while True:
        for node in siblings:
            if node not in seen:
                seen.add(node)
                if below := inputs(node):
                    stack.append((node, siblings))
                    siblings = iter(below)
                    break
                order.append(node)
        else:
            if not stack:
                return order
            node, siblings = stack.pop()
            order.append(node)


@dataclass(eq=False, repr=False)
class Computation:
    """A function. Each instruction stands after its operands, and effects happen in the order given."""

    name: str
    instructions: tuple[Instruction, ...]
    root: Instruction
    verbatim: Verbatim = ()
    as_written: bool = False
    """Whether it comes straight from HLO text, and so prints instruction for instruction."""

    @staticmethod
    def of(name: str, root: Instruction, keep: Iterable[Instruction]) -> Computation:
        """The computation of `root` and of `keep`: its parameters, and its effects in order."""
        order = post_order([*keep, root], lambda node: node.operands + node.after)
        return Computation(name, tuple(order), root)

    @cached_property
    def parameters(self) -> tuple[Instruction, ...]:
        found = [(i.op.number, i) for i in self.instructions if type(i.op) is Parameter]
        return tuple(instruction for _, instruction in sorted(found, key=lambda pair: pair[0]))

    @cached_property
    def has_effects(self) -> bool:
        return any(instruction.op.has_effects for instruction in self.instructions)

    @cached_property
    def callees(self) -> tuple[Computation, ...]:
        callers = [i.op for i in self.instructions if not i.op.PLAIN]
        return tuple(dict.fromkeys(callee for op in callers for callee in op.called))

    def users(self) -> dict[Instruction, list[Instruction]]:
        """For each instruction, those that take it as an operand, once for each time they do."""
        users: dict[Instruction, list[Instruction]] = {instruction: [] for instruction in self.instructions}
        for instruction in self.instructions:
            for operand in instruction.operands:
                users[operand].append(instruction)
        return users

    def __repr__(self) -> str:
        return f"computation %{self.name[:80]}"


@dataclass(eq=False, repr=False)
class Module:
    """A program."""

    name: str
    entry: Computation
    num_partitions: int = 1
    replica_count: int = 1
    verbatim: Verbatim = ()
    unused: tuple[Computation, ...] = ()
    """Computations that the text held and that nothing calls."""
    refine: Callable[[Sequence[Shape]], Module] | None = None
    """For a program with symbolic dimensions: gives the static program for these flat arguments."""
    stack_frames: str = ""
    """The tables of HLO text that the instructions' metadata refers to."""
    argument_paths: tuple[str, ...] = ()
    result_paths: tuple[str, ...] = ()
    """Where each flat argument and result stood in the user's pytrees, if the file says: `params['w']`."""
    argument_dims: tuple[tuple[str, ...], ...] = ()
    """Each flat argument's dimensions as `jax.export` writes them, such as `2*b`."""

    def computations(self) -> list[Computation]:
        """Every computation, each after those that it calls; the entry is last."""
        return post_order([*self.unused, self.entry], lambda computation: computation.callees)

    @property
    def argument_shapes(self) -> list[Shape]:
        """With tuples flattened. A token is passed as an empty `bool` array."""
        return [leaf for parameter in self.entry.parameters for leaf in parameter.shape.leaves()]

    @property
    def result_shapes(self) -> list[Shape]:
        return self.entry.root.shape.leaves()

    def __str__(self) -> str:
        from hloom.formats.hlo.printer import print_module

        return print_module(self)

    def __repr__(self) -> str:
        return f"<hloom.Module {self.name}>"

    def _repr_html_(self) -> str:
        """How a notebook draws the module."""
        from hloom.views.drawing import Drawing
        from hloom.views.stages import Compilation

        return Drawing(Compilation(self, (), {}), "family", False)._repr_html_()

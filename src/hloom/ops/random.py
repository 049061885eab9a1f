"""Random numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from hloom.errors import InvalidError
from hloom.ir import Op, Shape
from hloom.ops import checks
from hloom.records import record

__all__ = ["RngBitGenerator"]

V = TypeVar("V")
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


@record
class RngBitGenerator(Op):
    """Takes a state, and gives (next state, random bits).

    `algorithm` is rng_default, rng_three_fry or rng_philox.
    """

    OPCODE = "rng-bit-generator"
    algorithm: str

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (state,) = checks.arrays(operands, 1)
        checks.one_of("algorithm", self.algorithm, "rng_default", "rng_three_fry", "rng_philox")
        result = checks.declared(given)
        if result.is_array:  # XLA drops the next state where nothing uses it
            return result
        if len(result.elements) != 2:
            raise InvalidError(f"the result is {result}, but must be a pair of the next state and the bits")
        return Shape.tuple_of([state, checks.declared_array(result.elements[1])])


def threefry_block(apply: Callable[..., V], key: Sequence[V], block: Sequence[V]) -> Sequence[V]:
    """Threefry-2x32. `apply` makes an element-wise op, by its name, of values and Python's integers."""
    keys = [*key, apply("xor", apply("xor", *key), _PARITY)]
    x, y = (apply("add", word, part) for word, part in zip(block, key))
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = apply("add", x, y)
            parts = apply("shift-left", y, distance), apply("shift-right-logical", y, 32 - distance)
            y = apply("xor", x, apply("or", *parts))
        x = apply("add", x, keys[group % 3])
        y = apply("add", y, apply("add", keys[(group + 1) % 3], group))
    return x, y

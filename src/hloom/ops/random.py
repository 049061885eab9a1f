"""Random numbers."""

from __future__ import annotations

from collections.abc import Sequence

from hloom.errors import InvalidError
from hloom.ir import Op, Shape
from hloom.ops import checks
from hloom.records import record

__all__ = ["RngBitGenerator"]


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

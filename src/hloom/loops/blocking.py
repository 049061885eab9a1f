"""Blocked (cascade) summation: how a long fold or scan is cut into runs of neighbouring terms.

Each block has a total of its own, which starts from the identity and then joins that of the block around it.
So no total takes many terms, and the rounding error grows with the logarithm of the length. Blocks keep the
order of the terms, and are cut once loops and lanes are settled, so they hold for every schedule and target.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from hloom.records import record


@record
class Blocking:
    longest: int
    """Up to so many terms need no blocks."""
    terms: int
    """The most in an innermost block."""
    blocks: int
    """The most in a block of blocks."""

    def sizes(self, trips: Sequence[int]) -> list[tuple[int, ...]]:
        """For each of these nested loops: how many of its trips make a block, outermost blocks first."""
        room = self.terms if math.prod(trips) > self.longest else self.longest
        found: list[tuple[int, ...]] = []
        for count in reversed(trips):
            sizes: tuple[int, ...] = ()
            while count > room:
                parts = -(-count // room)
                sizes = (-(-count // parts) * (sizes[0] if sizes else 1), *sizes)
                count, room = parts, self.blocks
            room //= max(count, 1)
            found.insert(0, sizes)
        return found


UNBLOCKED = Blocking(sys.maxsize, sys.maxsize, sys.maxsize)
SUM = Blocking(256, 128, 64)
"""A total of n equal f32 terms may be off by about 2e-8 * n. These keep ten million of them within 1e-5."""
MANY_SUMS = Blocking(512, 256, 64)
"""For totals that fill the registers, so that each block ends in loads and stores."""
PRODUCT = Blocking(1024, 32, sys.maxsize)
"""Blocks gain a product no accuracy. They let neighbouring steps overlap, and are too short to overflow
unless the factors are extreme."""

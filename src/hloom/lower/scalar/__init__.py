"""Element-wise ops on every element type, as expressions of the loop IR.

Every expression is free of branches and total, so it runs in vector lanes, even on garbage.
"""

from hloom.lower.scalar.conversions import constant, convert, order_key, to_index
from hloom.lower.scalar.dispatch import apply, exp_of_negative, weight

__all__ = ["apply", "constant", "convert", "exp_of_negative", "order_key", "to_index", "weight"]

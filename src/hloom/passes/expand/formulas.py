"""A long element-wise function of integers, such as a hash, stays one op in place of being inlined.

The passes then see it once, however many calls it has. Integers leave no rounding for them to choose.
"""

from __future__ import annotations

from hloom import ops
from hloom.ir import Computation, Dims, ElementType, Instruction, Shape

LEAST_OPS = 64


def as_formula(callee: Computation) -> Computation | None:
    """The function of scalars that the callee applies to each element, if it is such a function."""
    root = callee.root
    outputs = root.operands if type(root.op) is ops.Tuple else (root,)
    if not outputs or not callee.parameters:
        return None
    dims = outputs[0].shape.dims
    steps = [each for each in callee.instructions if each is not root or each in outputs]
    if not all(_is_step(each, dims) for each in steps) or sum(x.op.POINTWISE for x in steps) < LEAST_OPS:
        return None
    if any(each.shape.dims != dims for each in (*callee.parameters, *outputs)):
        return None
    scalars: dict[Instruction, Instruction] = {}
    for old in steps:
        operands = tuple([scalars[each] for each in old.operands])
        is_splat = type(old.op) is ops.Broadcast
        scalars[old] = operands[0] if is_splat else Instruction(old.op, operands, Shape(old.shape.type))
    results = tuple(scalars[each] for each in outputs)
    packed = Instruction(ops.Tuple(), results, Shape.tuple_of(each.shape for each in results))
    return Computation(callee.name, (*dict.fromkeys(scalars.values()), packed), packed)


def applied(formula: Computation, call: Instruction) -> list[Instruction]:
    """The instructions that stand for a call of the function. The last is its result."""
    whole = call.copy(call.operands, ops.EachElement(formula))
    if call.shape.is_tuple:
        return [whole]
    whole.shape, whole.sharding = Shape.tuple_of([call.shape]), None
    return [whole, call.copy([whole], ops.GetTupleElement(0))]


def _is_step(instruction: Instruction, dims: Dims) -> bool:
    op, shape = instruction.op, instruction.shape
    if shape.dims not in (dims, ()) or not (shape.type.is_integer or shape.type is ElementType.PRED):
        return False
    if type(op) is ops.Broadcast:
        return not instruction.operands[0].shape.dims
    return op.POINTWISE or type(op) is ops.Parameter or (type(op) is ops.Constant and not shape.dims)

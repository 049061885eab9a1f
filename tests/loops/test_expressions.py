"""Speed depends on how short the expressions are, and on what folds away."""

import numpy as np
import pytest
from expr_oracle import evaluate

from hloom import ops
from hloom.ir import ElementType
from hloom.loops import prim
from hloom.loops.build import const
from hloom.loops.functions import walk
from hloom.loops.nodes import Type, variable
from hloom.lower import scalar

S32, F32, BF16, C64 = ElementType.S32, ElementType.F32, ElementType.BF16, ElementType.C64


def call(name, type, *operands):
    return scalar.apply(ops.Elementwise(name), [type] * len(operands), type, operands)


def work(expr):
    nodes = (each for each in walk([expr]) if each.op is not prim.SHORTCUT or each.name != "unless_flushed")
    return [each.op.text for each in nodes if each.op not in (prim.VAR, prim.CONST, prim.BITCAST)]


@pytest.mark.parametrize(("name", "op"), [("remainder", "rem"), ("divide", "div"), ("shift-left", "shl")])
def test_guards_fold_for_a_constant(name, op):
    assert work(call(name, S32, variable("x", Type.I32), const(7, Type.I32))) == [op]


def test_a_remainder_has_bounds():
    rest = call("remainder", S32, variable("x", Type.I32), const(256, Type.I32))
    assert (rest.lo, rest.hi) == (-255, 255)


@pytest.mark.parametrize(("name", "most"), [("tanh", 19), ("exponential", 16), ("log", 14), ("sine", 28)])
def test_hot_functions_are_short(name, most):
    assert len(work(call(name, F32, variable("x", Type.F32)))) <= most


def test_a_chain_of_bf16_stays_in_wide_lanes():
    x = variable("x", Type.U16)
    once = call("multiply", BF16, x, x)
    twice = call("add", BF16, once, x)
    assert len(work(twice)) - len(work(once)) == 7  # of which a processor skips the shortcut for NaN


def test_parts_of_a_complex_number_come_back_as_they_were():
    x, y = variable("x", Type.F32), variable("y", Type.F32)
    for real, imag in ((x, y), (x, const(2, Type.F32)), (const(0, Type.F32), y)):
        z = call("complex", F32, real, imag)
        assert call("real", C64, z) is real
        assert call("imag", C64, z) is imag


def test_an_index_never_wraps():
    x = variable("x", Type.U64)
    values = np.array([5, 2**63, 2**64 - 1], np.uint64)
    assert evaluate(scalar.to_index(x, ElementType.U64), {x: values}).tolist() == [5, 2**63 - 1, 2**63 - 1]
    assert scalar.to_index(scalar.constant(-3, ElementType.S4), ElementType.S4).number == -3

"""Algebraic simplification, CSE and constant folding, in one sweep."""

from __future__ import annotations

from hloom import ops
from hloom.ir import Module
from hloom.options import Options
from hloom.passes.rewriter import Rules, rewrite
from hloom.passes.simplify import algebra, control_flow, indexing, reductions, views, windows
from hloom.passes.simplify.folding import fold, splat_constant
from hloom.passes.simplify.transposed_updates import transposed_update
from hloom.passes.simplify.views import before_views, empty

RULES: Rules = {
    **{kind: [empty, fold] for kind in ops.OP_CLASSES.values() if kind.VIEW or kind.POINTWISE},
    ops.BitcastConvert: [empty, algebra.convert, fold],
    ops.Broadcast: [empty, views.broadcast],
    ops.Compare: [empty, algebra.compare, before_views, fold],
    ops.Concatenate: [empty, views.concatenate, fold],
    ops.Conditional: [control_flow.conditional],
    ops.Constant: [empty, splat_constant],
    ops.Convert: [empty, algebra.convert, before_views, fold],
    ops.Convolution: [empty, reductions.empty_product],
    ops.Dot: [empty, reductions.empty_product, reductions.dot, fold],
    ops.DynamicSlice: [empty, indexing.dynamic_slice],
    ops.DynamicUpdateSlice: [empty, indexing.dynamic_update_slice, fold],
    ops.EachElement: [empty, fold],
    ops.Elementwise: [empty, algebra.elementwise, before_views, fold],
    ops.Fft: [empty],
    ops.Gather: [empty, indexing.gather, fold],
    ops.GetTupleElement: [empty],
    ops.Iota: [empty, views.iota],
    ops.Pad: [empty, views.pad, fold],
    ops.Reduce: [empty, reductions.reduce, fold],
    ops.ReducePrecision: [empty, before_views, fold],
    ops.ReduceWindow: [empty, reductions.spread_window, windows.separate],
    ops.Reshape: [empty, views.reshape, fold],
    ops.Reverse: [empty, views.reverse, fold],
    ops.Scatter: [empty, indexing.scatter, fold],
    ops.Slice: [empty, views.slice_, fold],
    ops.Sort: [empty, reductions.sort, fold],
    ops.TopK: [empty, fold],
    ops.Transpose: [empty, views.transpose, transposed_update, fold],
    ops.While: [control_flow.while_],
}
"""For each op, its rules in the order in which they are tried."""


def simplify(module: Module, options: Options) -> Module:
    return rewrite(module, RULES, options)

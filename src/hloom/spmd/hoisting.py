"""LICM for collectives: an array that a loop reads in small steps is gathered once, before the loop."""

from __future__ import annotations

from hloom import ops
from hloom.analysis.counters import trip_count
from hloom.spmd.program import FlowGraph, Value

_LATENCY_BYTES = 64 << 10
"""So many can move in the time that it takes devices to meet."""
_MOST_BYTES = 256 << 20
"""A larger array may be split because it does not fit."""


def gather_before_loops(program: FlowGraph) -> None:
    """Changes the tilings that propagation gave to the loops' states."""
    for node in program.nodes:
        if not isinstance(node.op, ops.While):
            continue
        body, trips = node.regions[1], trip_count(node.instruction) or 0
        for state, given, passed_on in zip(node.results, body.parameters, body.results):
            if given is passed_on and state.shape.bytes <= min(trips * _LATENCY_BYTES, _MOST_BYTES):
                stepped = _sliced_dims(given)
                state.tiling = tuple(() if dim in stepped else own for dim, own in enumerate(state.tiling))


def _sliced_dims(value: Value) -> set[int]:
    """Those along which all its users take a part."""
    dims, users = value.shape.dims, [user for user in value.users if user]
    if not users or not all(
        isinstance(user.op, ops.DynamicSlice) and user.operands[0] is value for user in users
    ):
        return set()
    return {n for n, size in enumerate(dims) if all(user.results[0].shape.dims[n] < size for user in users)}

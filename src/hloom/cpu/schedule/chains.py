"""Interleaving: a long chain of steps waits for itself, so several registers advance side by side."""

from __future__ import annotations

from collections.abc import Sequence, Set

from hloom.cpu.schedule.costs import Machine
from hloom.loops import prim
from hloom.loops.index import stride_in
from hloom.loops.nodes import Expr

WORTH_DOUBLING = (12, 1 << 14), (18, 1 << 17)
"""From each of these numbers of dependent steps and of elements on, the longer code repays compiling."""
UNOVERLAPPED = 64
"""A processor sees no second trip beyond so many steps, so half of the elements repay."""
WIDE = 5, 12
"""So many nodes for each dependent step keep a processor busy; the second, if the steps are on floats."""
MOST_NODES = 1500
MOST_NODES_DOUBLED_TWICE = 400


def chains(nodes: Sequence[Expr], varying: Set[Expr], elements: int, machine: Machine) -> int:
    """How many registers to take at a time. A processor overlaps the trips of a short chain by itself."""
    if len(nodes) > MOST_NODES:
        return 1
    depth: dict[Expr, int] = {}
    for each in nodes:
        depth[each] = max((depth[arg] for arg in each.args), default=0) + (not varying.isdisjoint(each.free))
    steps = max(depth.values())
    elements *= machine.runs * (2 if steps >= UNOVERLAPPED else 1)
    is_arithmetic = any(each.type.is_float and each.op in (prim.ADD, prim.MUL, prim.FMA) for each in nodes)
    if sum(not varying.isdisjoint(each.free) for each in nodes) >= WIDE[is_arithmetic] * steps:
        return 1
    # The indices of gathers fill the registers sooner.
    gathers = any(e.op is prim.LOAD and any(stride_in(e.args[0], v) is None for v in varying) for e in nodes)
    count = 1 << sum(steps >= long and elements >= many for long, many in WORTH_DOUBLING[gathers:])
    is_crowded = (
        sum(each.op is prim.LOAD and not varying.isdisjoint(each.free) for each in nodes)
        > machine.target.registers
    )
    return min(count, 2) if is_crowded or len(nodes) > MOST_NODES_DOUBLED_TWICE else count

"""From global to local: picks a plan for each op, and reshards its operands to suit.

A result stays as its op leaves it until a user needs something else. Where the tilings around an op
disagree, each plan that one of them suggests is built on trial, and the one that moves the fewest bytes wins.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hloom import ops
from hloom.ir import Computation, ElementType, Instruction
from hloom.ir.factors import Factors, Role
from hloom.ops.custom import PARTITIONED_CALLBACK
from hloom.passes.expand.flatten import leaves_of, nested
from hloom.passes.rewriter import Graph, Values
from hloom.spmd import access, borders, pooling, reductions  # noqa: F401  (they register their rules)
from hloom.spmd.annotations import Border, Constraint
from hloom.spmd.device import Decision, Device
from hloom.spmd.grid import Tiling, digits_in, whole
from hloom.spmd.plans import FactorTiling, merge, project, tiling_of
from hloom.spmd.program import Node, Region, Value
from hloom.spmd.reshard import Tile, cost_of, reshard
from hloom.spmd.routing import Delivery, is_routed, routed, routed_plans
from hloom.spmd.site import RULES, Site, same_op, without_rule
from hloom.spmd.steps import sparse_step

Choice = tuple[FactorTiling, Mapping[int, Tile]]
"""A plan, and the operands that it takes uncombined."""
_FLOPS_PER_BYTE = 32
"""What a device computes in the time that a byte takes to move."""
_FLOPS_TO_ROUTE = 1000
"""What it costs to sort an index and deal it out."""
_MAX_OPINIONS = 6


class Rewriter:
    """Rewrites one region."""

    def __init__(self, device: Device, regions: borders.Regions, pooled: Mapping[Value, int]) -> None:
        self.device, self.regions, self._pooled = device, regions, pooled
        self.deliveries: dict[Node, Delivery] = {}
        """The scatters that are routed."""
        self._tiles: dict[Value, list[Tile]] = {}
        self._added: list[Value] = []
        """The value of each tile in the order that they were made, so that a trial can be undone."""

    def run(self, region: Region, arguments: Sequence[Tile]) -> None:
        self._tiles.update((value, [tile]) for value, tile in zip(region.parameters, arguments))
        for node in region.nodes:
            if not any(value.is_free for value in node.results):
                self.device.origin = self.device.cause = node.instruction
                self._tiles.update((value, [tile]) for value, tile in zip(node.results, self._visit(node)))

    # Values

    def first_tile(self, value: Value) -> Tile:
        """As its op left it."""
        if not self._tiles.get(value):
            self.fetch(value, value.tiling)
        return self._tiles[value][0]

    def holds(self, value: Value, tiling: Tiling) -> bool:
        return any(tile.tiling == tiling and not tile.unreduced for tile in self._tiles.get(value, ()))

    def fetch(self, value: Value, tiling: Tiling) -> Instruction:
        """The running device's tile of a value, from whichever form of it is cheapest."""
        tiles = self._tiles.setdefault(value, [])
        for tile in tiles:
            if tile.tiling == tiling and not tile.unreduced:
                return tile.data
        cost = partial(cost_of, self.device.grid, value.shape, target=tiling)
        best, node = min(tiles, key=cost, default=None), value.node
        if best is None or value.is_free or (value.depth and value.source_bytes < cost(best)):
            assert node is not None and node.factors is not None
            origin, self.device.origin = self.device.origin, node.instruction
            plan = merge(
                self.device.grid, node.factors, [project(self.device.grid, node.factors, -1, tiling)]
            )
            (best,) = self._emit(node, plan, {})
            self.device.origin = origin
        tiles.append(Tile(reshard(self.device, value.shape, best, tiling), tiling))
        self._added.append(value)
        return tiles[-1].data

    # Ops

    def _visit(self, node: Node) -> list[Tile]:
        op = node.op
        if isinstance(op, Border):
            return [borders.cross(self, node, op)]
        if isinstance(op, ops.While | ops.Conditional):
            results = self._loop(node) if isinstance(op, ops.While) else self._conditional(node)
            return [Tile(data, value.tiling) for data, value in zip(results, node.results)]
        if isinstance(op, ops.OptimizationBarrier):
            results = self.device.barrier(self._fetch_like(node.operands, node.results))
            return [Tile(data, value.tiling) for data, value in zip(results, node.results)]
        if isinstance(op, ops.CustomCall) and op.custom_call_target == PARTITIONED_CALLBACK:
            return self._on_tiles(node, op)
        if node.factors is None:
            return self._replicate(node)
        if step := sparse_step(self, node):
            return [step]
        choices = list(self._choices(node, node.factors))
        best, least, costs = choices[0], None, dict[str, int]()
        for choice in choices if len(choices) > 1 else ():
            cost = self._try(node, choice)
            total = cost[0] + self._flops_each(node, choice[0]) / _FLOPS_PER_BYTE, *cost[1:]
            if least is None or total < least:
                best, least = choice, total
            way = self._way(node, choice[0])
            costs[way] = min(round(cost[0]), costs.get(way, round(cost[0])))
            if not cost[0]:
                break
        if "routed" in costs:
            self.device.fleet.decisions.append(Decision(node.instruction, self._way(node, best[0]), costs))
        return self._emit(node, *best)

    def _flops_each(self, node: Node, plan: FactorTiling) -> float:
        """Of a product or the like. Gathered operands may move less, but every device repeats the work."""
        if node.op.POINTWISE:
            return 0
        flops = node.op.flops([value.shape for value in node.operands], node.results[0].shape.size)
        flops += _FLOPS_TO_ROUTE * node.operands[1].shape.size if is_routed(plan) else 0
        return flops / self.device.grid.count(set(digits_in(plan)))

    def _way(self, node: Node, plan: FactorTiling) -> str:
        """How a plan brings indices and rows together."""
        assert node.factors is not None
        if is_routed(plan):
            return "routed"
        has_owners = any(digits and role is Role.OWNED for role, digits in zip(node.factors.roles, plan))
        return "pooled" if has_owners and node.results[0] in self._pooled else "gathered"

    def _emit(self, node: Node, plan: FactorTiling, carried: Mapping[int, Tile]) -> list[Tile]:
        site, op = Site(self, node, plan, carried), node.op
        if carried:
            tiles = (RULES[ops.Reduce] if isinstance(op, ops.Reduce) else pooling.carry)(site, op)
        elif isinstance(op, ops.Gather | ops.Scatter) and is_routed(plan):
            tiles = routed(site, op)
        elif isinstance(op, Constraint):
            tiles = site.tiles(site.operand(0))
        else:
            tiles = (RULES.get(type(op), without_rule) if any(plan) else same_op)(site, op)
        own = node.instruction, site.tilings[: len(node.operands)]
        cause = next((tile.cause for tile in carried.values()), own)
        return [replace(tile, cause=cause) if tile.unreduced else tile for tile in tiles]

    def _choices(self, node: Node, factors: Factors) -> Iterator[Choice]:
        """The likeliest first, since the search ends at a plan that moves nothing."""
        grid, values = self.device.grid, (*node.operands, *node.results)
        is_constraint = isinstance(node.op, Constraint)
        tiles = {n: self._tiles[value][0] for n, value in enumerate(node.operands) if not value.is_free}
        pending = {
            n: tile
            for n, tile in tiles.items()
            if tile.unreduced and values[n].only_user is node and len(self._tiles[values[n]]) == 1
        }
        if pending and pooling.can_carry(node, pending, self._pooled):
            number, tile = next(iter(pending.items()))
            plan = merge(grid, factors, [project(grid, factors, number, tile.tiling)])
            obeys = not is_constraint or tile.tiling == values[-1].tiling or values[-1] in self._pooled
            if obeys and tiling_of(grid, factors, number, plan) == tile.tiling:
                yield plan, pending
                if is_constraint:
                    return
        wishes = [(n, values[n].tiling) for n in range(len(node.operands), len(values))]
        if not is_constraint:
            held = sorted(
                ((n, tile.tiling) for n, tile in tiles.items()), key=lambda pair: -values[pair[0]].shape.bytes
            )
            wishes = [*held, *wishes, *((n, values[n].tiling) for n in pending)]
        opinions = [project(grid, factors, n, tiling) for n, tiling in wishes if any(tiling)]
        opinions = list(dict.fromkeys(opinions))[:_MAX_OPINIONS]
        orders = [[first, *opinions] for first in opinions] + [[opinion] for opinion in opinions]
        if not is_constraint or not orders:
            orders.append([])
        plans = list(dict.fromkeys(merge(grid, factors, order) for order in orders))
        for plan in dict.fromkeys([*plans, *routed_plans(node, plans)]):
            yield plan, {}

    def _try(self, node: Node, choice: Choice) -> tuple[float, int, int]:
        """The bytes moved; then, for ties, how little the work is divided, and the collectives."""
        device, transfers = self.device, self.device.fleet.transfers
        earlier, added = len(transfers), len(self._added)
        self.device = device.child()
        cost = 0.0
        for value, tile in zip(node.results, self._emit(node, *choice)):
            share = self._pooled.get(value, value.shape.size) / value.shape.size if tile.owned else 1
            cost += share * cost_of(device.grid, value.shape, tile, value.tiling)
        cost += sum(transfer.cost for transfer in transfers[earlier:])
        count = len(transfers) - earlier
        for value in self._added[added:]:
            self._tiles[value].pop()
        del transfers[earlier:], self._added[added:]
        self.deliveries.pop(node, None)
        self.device = device
        return cost, -device.grid.count(set(digits_in(choice[0]))), count

    def _replicate(self, node: Node) -> list[Tile]:
        """An op without a rule is done whole on every device."""
        device, instruction = self.device, node.instruction
        if any(any(value.tiling) for value in (*node.operands, *node.results)):
            device.fleet.replicated.append(instruction)
        leaves = [self.fetch(value, whole(value.shape.rank)) for value in node.operands]
        is_seen = node.op.has_effects or isinstance(node.op, ops.CustomCall)  # a callback may count its calls
        host = instruction.sharding.only_device if instruction.sharding and is_seen else None
        if host is not None and 0 <= host < device.grid.size > 1:
            return self._on_one_device(node, leaves, host)
        return [Tile(leaf, whole(leaf.shape.rank)) for leaf in _call(instruction, device, leaves)]

    def _on_tiles(self, node: Node, op: ops.CustomCall) -> list[Tile]:
        """For a callback that asks to see each device's own part. It gives back a token at most."""
        tiles = [self.fetch(value, value.tiling) for value in node.operands]
        layouts = (replace(s, dims=x.shape.dims) for s, x in zip(op.operand_layout_constraints or (), tiles))
        local = node.instruction.copy(tiles, replace(op, operand_layout_constraints=(*layouts,) or None))
        return [Tile(leaf, whole(leaf.shape.rank)) for leaf in _call(local, self.device, tiles)]

    def _on_one_device(self, node: Node, operands: Values, host: int) -> list[Tile]:
        """For an effect that must happen once, such as a print. The others get the results when needed."""
        device, grid = self.device, self.device.grid

        def skip(inner: Graph, _: Values) -> Values:
            return [
                inner.full(0, v.shape) if v.shape.is_array else inner.make(ops.AfterAll())
                for v in node.results
            ]

        is_host = device.own(np.arange(grid.size) == host, ElementType.PRED)
        branches = (
            device.region("here", operands, partial(_call, node.instruction)),
            device.region("elsewhere", [], skip),
        )
        return [
            Tile(data, whole(data.shape.rank), grid.digits, owned=device.broadcast(is_host, data.shape.dims))
            if data.shape.size
            else Tile(data, whole(data.shape.rank))
            for data in device.conditional(is_host, branches, [operands, []])
        ]

    # Control flow

    def _fetch_like(self, values: Sequence[Value], models: Sequence[Value]) -> list[Instruction]:
        return [self.fetch(value, model.tiling) for value, model in zip(values, models)]

    def _region(
        self, region: Region, inputs: Values, like: Sequence[Value], results: Sequence[Value] | None
    ) -> Computation:
        """`inputs` are tiled as `like`. A condition has no `results` to follow, and gives a scalar."""

        def build(device: Graph, data: Values) -> Values:
            assert isinstance(device, Device)
            inner = Rewriter(device, self.regions, self._pooled)
            inner.run(region, [Tile(x, value.tiling) for x, value in zip(data, like)])
            device.cause = self.device.cause
            return inner._fetch_like(region.results, region.results if results is None else results)

        return self.device.region(region.name, inputs, build, packed=results is not None)

    def _loop(self, node: Node) -> list[Instruction]:
        (condition, body), state = node.regions, node.results
        initial = self._fetch_like(node.operands, state)
        regions = self._region(condition, initial, state, None), self._region(body, initial, state, state)
        return self.device.loop(*regions, initial)

    def _conditional(self, node: Node) -> list[Instruction]:
        selector, *rest = node.operands
        inputs, branches = [], []
        for region in node.regions:
            inputs.append(self._fetch_like(rest, region.parameters))
            branches.append(self._region(region, inputs[-1], region.parameters, node.results))
            rest = rest[len(region.parameters) :]
        return self.device.conditional(self.fetch(selector, ()), branches, inputs)


def _call(instruction: Instruction, graph: Graph, leaves: Values) -> list[Instruction]:
    """The instruction as it is, with the tuples and layouts that it expects."""
    data = iter(leaves)
    operands = [nested(graph, operand.shape, data) for operand in instruction.operands]
    if isinstance(instruction.op, ops.Bitcast):
        operands = [graph.emit(ops.Copy(), operands, instruction.operands[0].shape)]
    local = graph.emit(instruction.op, operands, instruction.shape)
    local.verbatim = tuple(pair for pair in instruction.verbatim if "xla.sdy" not in pair[1])
    return leaves_of(graph, local)

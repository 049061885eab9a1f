"""Turns whole-buffer selects and sums around an update into updates, which the lowering does in place.

A *patch* is a dynamic-update-slice or scatter of a small part of its operand. `vmap` and `where` leave a
select between a patched buffer and the buffer; `grad` leaves a sum with patched zeros. Either would make a
step that touches a few elements pay for them all.

Every rewrite here is exact, but for what docs/semantics.md allows: elements outside a window keep their -0,
`x + scatter_add(zeros)` scatters into `x`, and a loop's small updates go straight into its running total.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from hloom import ops
from hloom.analysis.combiners import recognise
from hloom.analysis.counters import state_index
from hloom.analysis.ranges import is_integral, type_range
from hloom.ir import ElementType, Instruction, Module, Op
from hloom.ops.access import access_of
from hloom.options import Options
from hloom.passes.rewriter import Graph, Rules, Values, index_type, rewrite
from hloom.passes.simplify.algebra import function_of
from hloom.passes.simplify.folding import splat_of
from hloom.passes.simplify.indexing import index_components
from hloom.passes.simplify.sweep import RULES as SIMPLIFICATIONS
from hloom.passes.updates.running_sums import running_sums
from hloom.passes.updates.totals import is_slot_table, totalled, totals_are_cheap

MIN_ELEMENTS = 32
"""A smaller buffer fits in a few registers, where whole-buffer work is as cheap as any."""
MAX_CHAIN = 12
LEAST_GUARDED = 4096
"""A pass over fewer elements costs less than a branch between kernels."""
MOST_PAIRED = 32
"""Among more indices than this, a slot table finds repeats sooner than comparing all pairs does."""


def sparse_updates(module: Module, options: Options) -> Module:
    """Simplifies too, since the loops that the last passes trimmed often allow more."""
    if not any(map(_may_matter, module.entry.instructions)):
        return module
    return rewrite(module, _rules(running_sums(module)), options)


def _may_matter(node: Instruction) -> bool:
    kind = type(node.op)
    if kind is ops.Gather:
        return type(node.operands[0].op) is not ops.Parameter
    return kind.CONTROL or kind is ops.Pad or (kind.INDEXED and kind is not ops.DynamicSlice)


def _window(patch: Instruction) -> Instruction:
    return patch.operands[2 if type(patch.op) is ops.Scatter else 1]


def _effect(patch: Instruction) -> str:
    return recognise(patch.op.to_apply).name if isinstance(patch.op, ops.Scatter) else "overwrite"


def _is_patch(value: Instruction, options: Options) -> bool:
    kind = type(value.op)
    if kind not in (ops.DynamicUpdateSlice, ops.Scatter) or 2 * _window(value).shape.size > value.shape.size:
        return False
    if kind is ops.Scatter and options.scatter_drops == "element":
        # No gather reads back a window that is partly outside.
        return all(axis.start is None or axis.extent == 1 for axis in access_of(value).axes)
    return True


def _chain(value: Instruction, options: Options) -> list[Instruction]:
    """`value`, what it patches, what that patches, and so on."""
    chain = [value]
    while len(chain) <= MAX_CHAIN and _is_patch(chain[-1], options):
        chain.append(chain[-1].operands[0])
    return chain


def _read(graph: Graph, patch: Instruction, value: Instruction) -> Instruction:
    """The elements of `value` where `patch` writes."""
    op, dims = patch.op, _window(patch).shape.dims
    if not isinstance(op, ops.Scatter):
        return graph.dynamic_slice(value, patch.operands[2:], dims)
    gather = ops.Gather(
        op.update_window_dims, op.inserted_window_dims, op.scatter_dims_to_operand_dims, op.index_vector_dim,
        tuple(axis.extent for axis in access_of(patch).axes),
        op.input_batching_dims, op.scatter_indices_batching_dims, op.indices_are_sorted,
    )  # fmt: skip
    return graph.add(gather, (value, patch.operands[1]), value.shape.with_dims(dims))


def _write(
    graph: Graph, patch: Instruction, base: Instruction, window: Instruction, *, adding: bool = False
) -> Instruction:
    """`base` with `window` stored, or added, where `patch` writes."""
    op = patch.op
    if not isinstance(op, ops.Scatter):
        window = graph.apply("add", _read(graph, patch, base), window) if adding else window
        return graph.update(base, window, patch.operands[2:])
    combiner = graph.combiner(
        [base.shape.type] * 2, lambda g, pair: [g.apply("add", *pair) if adding else pair[1]]
    )
    return graph.add(replace(op, to_apply=combiner), (base, patch.operands[1], window), base.shape)


# Selects


def _select(graph: Graph, which: Instruction, first: Instruction, second: Instruction) -> Instruction | None:
    ours, theirs = _chain(first, graph.options), _chain(second, graph.options)
    base = next((value for value in ours if value in theirs), None)
    if base is None:
        return _marked(graph, which, first, second) or _one_hot(graph, which, first, second)
    sides = [(ours[: ours.index(base)], True), (theirs[: theirs.index(base)], False)]
    # A patch that others read must still happen as it is. It is undone afterwards where it was not chosen.
    splits = [
        next((n for n, x in enumerate(side) if not _can_mask(graph, x)), len(side)) for side, _ in sides
    ]
    undone = [(side[split:], chosen) for (side, chosen), split in zip(sides, splits) if side[split:]]
    if len(undone) > 1:
        return None

    def choice(patch: Instruction, chosen: bool, new: Instruction, old: Instruction | complex) -> Instruction:
        return graph.apply("select", _read(graph, patch, which), *((new, old) if chosen else (old, new)))

    for patches, chosen in undone:
        base = patches[0]
        for patch in patches:
            new, old = _read(graph, patch, base), _read(graph, patch, patch.operands[0])
            base = _write(graph, patch, base, choice(patch, chosen, new, old))
    for (side, chosen), split in zip(sides, splits):
        for patch in reversed(side[:split]):
            adding = _effect(patch) == "add"
            window = choice(patch, chosen, _window(patch), -0.0 if adding else _read(graph, patch, base))
            base = _write(graph, patch, base, window, adding=adding)
    return base


def _can_mask(graph: Graph, patch: Instruction) -> bool:
    has_identity = _effect(patch) == "add" and _can_reassociate(patch) and not patch.shape.type.is_complex
    return not graph.is_shared(patch) and (has_identity or _effect(patch) == "overwrite")


def _marked(graph: Graph, which: Instruction, first: Instruction, second: Instruction) -> Instruction | None:
    """A predicate that is a patched constant chooses the other side only within the patch."""
    if not _is_patched_constant(which, graph.options):
        return None
    window = graph.apply("select", _window(which), _read(graph, which, first), _read(graph, which, second))
    return _write(graph, which, first if splat_of(which.operands[0]) else second, window)


def _one_hot(graph: Graph, which: Instruction, new: Instruction, buffer: Instruction) -> Instruction | None:
    """`where(arange(n) == i, new, buffer)` changes one slice of a loop's state."""
    dimension, test = 0, which
    if isinstance(which.op, ops.Broadcast) and len(which.op.dimensions) == 1:
        dimension, test = which.op.dimensions[0], which.operands[0]
    if (
        test.op != ops.Compare("EQ")
        or test.shape.rank != 1
        or state_index(_chain(buffer, graph.options)[-1]) is None
    ):
        return None
    steps, position = sorted(test.operands, key=lambda x: type(x.op) is not ops.Iota)
    integer = steps.shape.type
    if type(steps.op) is not ops.Iota or position.op != ops.Broadcast(()) or not integer.is_integer:
        return None
    if steps.shape.size > type_range(integer)[1]:
        return None
    rank = buffer.shape.rank
    starts = [position.operands[0] if d == dimension else graph.scalar(0, integer) for d in range(rank)]
    dims = tuple(1 if d == dimension else size for d, size in enumerate(buffer.shape.dims))
    window = graph.apply("select", *(graph.dynamic_slice(x, starts, dims) for x in (which, new, buffer)))
    return graph.update(buffer, window, starts)


def _read_of_select(graph: Graph, op: Op, node: Instruction) -> Instruction | None:
    """Chooses between the parts that are read, so that nothing needs the choice between whole buffers."""
    whole, *indices = node.operands
    if function_of(whole) != "select" or whole.shape.size < max(MIN_ELEMENTS, 4 * node.shape.size):
        return None
    parts = (graph.add(op, (x, *indices), node.shape.with_type(x.shape.type)) for x in whole.operands)
    return graph.apply("select", *parts)


# Sums


def _can_reassociate(value: Instruction) -> bool:
    return not value.shape.type.is_narrow_float


def _is_zero(value: Instruction) -> bool:
    return bool(splat_of(value) == 0)


def is_sparse(value: Instruction, options: Options, depth: int = MAX_CHAIN // 2) -> bool:
    """Whether a value is zero outside a few windows, and can be added to a buffer by visiting only those."""
    *patches, base = _chain(value, options)
    if not all(map(_can_peel, patches)):
        return False
    if isinstance(base.op, ops.Pad):
        inner, filler = base.operands
        is_window = not any(base.op.interior) and min(*base.op.low, *base.op.high) >= 0
        return is_window and _is_zero(filler) and 4 * inner.shape.size <= base.shape.size
    if function_of(base) == "add" and depth and _can_reassociate(base):
        return all(is_sparse(x, options, depth - 1) for x in base.operands)
    return _is_zero(base)


def _can_peel(patch: Instruction) -> bool:
    return _effect(patch) == "overwrite" or (_effect(patch) == "add" and _can_reassociate(patch))


def _plus(graph: Graph, buffer: Instruction, term: Instruction) -> Instruction:
    """The sum with a sparse `term`. Elements outside its windows are left as they are, -0 included."""
    *patches, base = _chain(term, graph.options)
    if isinstance(base.op, ops.Pad):
        inner = base.operands[0]
        starts = [graph.scalar(low, index_type(max(base.shape.dims))) for low in base.op.low]
        total = graph.update(
            buffer, graph.apply("add", graph.slice(buffer, base.op.low, inner.shape.dims), inner), starts
        )
    elif function_of(base) == "add":
        total = _plus(graph, _plus(graph, buffer, base.operands[0]), base.operands[1])
    else:
        total = buffer
    return _patched_sum(graph, total, buffer, patches)


def _patched_sum(
    graph: Graph, total: Instruction, other: Instruction, patches: list[Instruction]
) -> Instruction:
    """`other` plus the last of `patches`, given the `total` of `other` and what they patch."""
    for patch in reversed(patches):
        if _effect(patch) == "add":
            total = _write(graph, patch, total, _window(patch), adding=True)
        else:
            total = _write(
                graph, patch, total, graph.apply("add", _read(graph, patch, other), _window(patch))
            )
    return total


def _shared_out(first: Instruction, second: Instruction) -> Instruction | None:
    """The x of `select(p, x, 0)` and `select(p, 0, x)`, which is how `grad` takes a select apart."""
    if function_of(first) == function_of(second) == "select":
        (which, a, b), (same, c, d) = first.operands, second.operands
        if which is same and a is d and b is c:
            return a if _is_zero(b) else b if _is_zero(a) else None
    return None


def _regroups(patches: Values, base: Instruction) -> bool:
    """Whether adding these to a buffer in turn takes apart a sum of floats, other than a scatter's own."""
    sums = [x for x in patches if _effect(x) == "add"]
    is_plain = function_of(base) != "add" and (not sums or (sums == patches[-1:] and _is_zero(base)))
    return not is_plain and not is_integral(base.shape.type)


def _joined(graph: Graph, first: Instruction, second: Instruction) -> Instruction | None:
    """Two arrays, each padded with zeros where the other lies, as in the gradient of a roll."""
    if not all(isinstance(x.op, ops.Pad) and _is_zero(x.operands[1]) for x in (first, second)):
        return None
    for front, back in (first, second), (second, first):
        parts, none = (front.operands[0], back.operands[0]), (0,) * first.shape.rank
        for dim in range(first.shape.rank):
            before, after = ((*none[:dim], each.shape.dims[dim], *none[dim + 1 :]) for each in parts)
            if (front.op, back.op) == (ops.Pad(none, after, none), ops.Pad(before, none, none)):
                return graph.make(ops.Concatenate(dim), *parts)
    return None


def _add(graph: Graph, first: Instruction, second: Instruction, is_running: bool) -> Instruction | None:
    options = graph.options
    for buffer, term in (first, second), (second, first):
        *patches, base = _chain(term, options)
        if any(type(x.op) is ops.Scatter and graph.is_shared(x) for x in patches) or _is_zero(term):
            continue
        if _regroups(patches, base) and not is_running:
            continue
        if is_sparse(term, options):
            # Reading from another sparse term would store it. That sum waits for a buffer to be added to.
            reads = not _is_zero(base) or any(_effect(x) == "overwrite" for x in patches)
            if not (reads and is_sparse(buffer, options)):
                return _plus(graph, buffer, term)
        elif patches and all(map(_can_peel, patches)) and (whole := _shared_out(buffer, base)):
            return _patched_sum(graph, whole, buffer, patches)
    return None


def _is_uniform(value: Instruction) -> bool:
    return value.op == ops.Broadcast(())


def _scalings(graph: Graph, term: Instruction) -> list[Instruction]:
    """`term`, the array that it scales, and so on. A scaling takes zero to zero or to NaN."""
    chain = [term]
    while len(chain) <= MAX_CHAIN and not graph.is_shared(last := chain[-1]):
        function, varying = function_of(last), [x for x in last.operands if not _is_uniform(x)]
        is_real = last.shape.type.is_float and all(x.shape.type.is_float for x in last.operands)
        if len(varying) != 1 or not (is_real or (last.shape.type.is_integer and function != "divide")):
            break
        is_quotient = function == "divide" and varying[0] is last.operands[0]
        if not (function in ("negate", "multiply") or is_quotient or (is_real and last.op == ops.Convert())):
            break
        chain += varying
    return chain


def _scaled(graph: Graph, scalings: Values, value: Instruction) -> Instruction:
    for step in reversed(scalings):
        dims = value.shape.dims
        operands = (graph.broadcast(x.operands[0], dims) if _is_uniform(x) else value for x in step.operands)
        value = graph.add(step.op, tuple(operands), step.shape.with_dims(dims))
    return value


def _step(graph: Graph, function: str, table: Instruction, term: Instruction) -> Instruction | None:
    """`table - rate * patched zeros` and the like. Each element that is touched gets its total once."""
    *scalings, patch = _scalings(graph, term)
    if not _is_patch(patch, graph.options) or graph.is_shared(patch) or not _is_zero(patch.operands[0]):
        return None
    effect = _effect(patch)
    if effect not in ("add", "overwrite") or is_sparse(table, graph.options):
        return None
    elsewhere = _scaled(graph, scalings, patch.operands[0].operands[0])
    if not _is_zero(elsewhere) and (splat_of(elsewhere) is not None or table.shape.size < LEAST_GUARDED):
        return None
    access = access_of(patch)
    batches = {axis.batch for axis in access.axes}
    is_one_each = all(dim in batches or access.slices[dim] == 1 for dim in access.position_dims)
    if is_one_each and access.position_dims and (table.op.POINTWISE or type(table.op) is ops.Broadcast):
        return None  # `dissolve_updates` makes this a comparison, which fuses with the table's own pass
    if effect == "add" and not (is_integral(patch.shape.type) or access.is_unique or is_one_each):
        if not totals_are_cheap(patch):
            return None
        patch = totalled(graph, patch)
    window = _scaled(graph, scalings, _window(patch))
    if effect == "add":
        change = window if function == "add" else graph.apply("negate", window)
        table = _write(graph, patch, table, change, adding=True)
    else:
        table = _write(graph, patch, table, graph.apply(function, _read(graph, patch, table), window))
    return table if _is_zero(elsewhere) else _with_nan_elsewhere(graph, patch, table, elsewhere)


def _with_nan_elsewhere(
    graph: Graph, patch: Instruction, table: Instruction, zero: Instruction
) -> Instruction:
    """A rate that is not finite makes `zero` NaN, and with it every element that the patch does not touch."""
    inputs = [table, zero, *access_of(patch).indices]

    def spoilt(inner: Graph, given: Values) -> Values:
        inside = dict(zip(inputs, given))
        local, nan = patch.copy(inside.get(x, x) for x in patch.operands), given[1]
        (touched,) = inner.barrier([_read(inner, local, given[0])])  # stored, so the table can be overwritten
        return [_write(inner, local, inner.broadcast(nan, table.shape.dims), touched)]

    branches = [graph.region("finite", [table], lambda _, given: given), graph.region("nan", inputs, spoilt)]
    return graph.conditional(graph.compare("EQ", zero, 0), branches, [[table], inputs])[0]


def _pointwise(
    running: set[Instruction], graph: Graph, op: ops.Elementwise, node: Instruction
) -> Instruction | None:
    if node.shape.size < MIN_ELEMENTS:
        return None
    if op.function == "select":
        return _select(graph, *node.operands)
    if op.function == "add":
        first, second = node.operands
        return (
            _joined(graph, first, second)
            or _add(graph, first, second, graph.origin in running)
            or _step(graph, "add", first, second)
            or _step(graph, "add", second, first)
        )
    return _step(graph, "subtract", *node.operands) if op.function == "subtract" else None


def _is_patched_constant(value: Instruction, options: Options) -> bool:
    return (
        _is_patch(value, options)
        and splat_of(value.operands[0]) is not None
        and _effect(value) == "overwrite"
    )


def _of_patched_constant(graph: Graph, op: Op, node: Instruction) -> Instruction | None:
    """A function of a patched constant and of constants is a patched constant."""
    varying = {x for x in node.operands if splat_of(x) is None} if node.shape.size >= MIN_ELEMENTS else set()
    if len(varying) != 1 or not _is_patched_constant(patch := varying.pop(), graph.options):
        return None
    if graph.is_shared(patch) and not isinstance(op, ops.Compare):
        return None
    dims = _window(patch).shape.dims
    base = graph.add(op, tuple(patch.operands[0] if x is patch else x for x in node.operands), node.shape)
    parts = (_window(patch) if x is patch else graph.broadcast(x.operands[0], dims) for x in node.operands)
    return _write(graph, patch, base, graph.add(op, tuple(parts), node.shape.with_dims(dims)))


def _read_of_patched_constant(graph: Graph, op: ops.Gather, node: Instruction) -> Instruction | None:
    """Finds each row's last writer among a few indices. `grad` asks this of a scatter that overwrites."""
    patch = node.operands[0]
    if type(patch.op) is not ops.Scatter or not _is_patched_constant(patch, graph.options):
        return None
    read, write = access_of(node), access_of(patch)
    if (read.axes, read.slices) != (write.axes, write.slices) or len(read.position_dims) != 1:
        return None
    along, dims, s64 = read.position_dims[0], read.slices, ElementType.S64
    pairs, indexed = (dims[along],) * 2, [axis for axis in read.axes if axis.start is not None]
    if (
        op.operand_batching_dims
        or any(axis.extent > 1 for axis in indexed)
        or dims[along] ** 2 > patch.shape.size
    ):
        return None
    if dims[along] > MOST_PAIRED and not graph.is_shared(patch) and is_slot_table(patch, [node]):
        return None
    if ElementType.U64 in (read.indices[0].shape.type, write.indices[0].shape.type):
        return None
    wanted, written = (
        [graph.convert(x, s64) for x in index_components(graph, side)] for side in (read, write)
    )
    writers = graph.iota(s64, pairs, 1)
    for axis in indexed:
        row = graph.broadcast(graph.apply("clamp", 0, wanted[axis.start or 0], axis.last_start), pairs, [0])
        is_same = graph.compare("EQ", row, graph.broadcast(written[axis.start or 0], pairs, [1]))
        writers = graph.apply("select", is_same, writers, -1)
    last = graph.reduce("maximum", writers, [1], -1)
    others = tuple(d for d in range(len(dims)) if d != along)
    rows = ops.Gather(
        others, (along,), (along,), 1, tuple(1 if d == along else n for d, n in enumerate(dims))
    )
    found = graph.broadcast(graph.compare("GE", last, 0), dims, [along])
    return graph.apply("select", found, graph.make(rows, _window(patch), last), patch.operands[0].operands[0])


def _rules(running: set[Instruction]) -> Rules:
    added: Rules = {
        ops.Compare: [_of_patched_constant],
        ops.Elementwise: [partial(_pointwise, running), _of_patched_constant],
        ops.DynamicSlice: [_read_of_select],
        ops.Gather: [_read_of_select, _read_of_patched_constant],
        ops.Slice: [_read_of_select],
    }
    return {kind: [*rules, *added.get(kind, ())] for kind, rules in SIMPLIFICATIONS.items()}

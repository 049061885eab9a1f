"""Emits a load in the cheapest form that the lanes' positions allow. A gather is the last resort."""

from __future__ import annotations

import math
from dataclasses import replace

from hloom.backend.code import Code, Value, filled, i64, listed
from hloom.backend.emitter import Scope
from hloom.cpu.emit import lookups, memory
from hloom.cpu.emit.interleaved import Window, lane_offsets, load_window
from hloom.cpu.emit.values import ValueEmitter
from hloom.cpu.policy import MOST_SHUFFLED
from hloom.cpu.target import Target
from hloom.ir import post_order
from hloom.loops import prim
from hloom.loops.build import clamp, minimum
from hloom.loops.index import linear, stride_in, terms_of
from hloom.loops.nodes import BOOL, Buffer, Expr, Type

WORD_BYTES = 4
LEAST_RUN = 64
LEAST_STRAY = 256
_KEEP_PACE = (prim.ADD, prim.ASSUME, prim.CAST, prim.MAX, prim.MIN)


def load(emitter: ValueEmitter, node: Expr, scope: Scope) -> Value:
    buffer, (position,), code = node.buffer, node.args, scope.code
    if shuffled := _shuffled(emitter, node, scope):
        return shuffled
    if (position.lo < 0 or position.hi >= buffer.size) and (row := _in_some_row(emitter, node)) is not None:
        return emitter.widened(row, scope.lanes.count if scope.lanes else 1)
    place, inside = emitter.place(buffer, position, scope), None
    mask = emitter.mask_for(place, scope)
    if position.lo < 0 or position.hi >= buffer.size:
        wide = "i64" if buffer.size >= 1 << 31 else None
        inside = code.binary("icmp ult", emitter.widened(position, place.lanes, wide), buffer.size)
        if place.lanes == 1:
            return memory.load(code, place._replace(start=code.select(inside, place.start, i64(0))), None)
        if place.stride == 1 and max(-position.lo, position.hi - buffer.size) > LEAST_STRAY:
            place = _near_the_buffer(code, place)
    elif place.lanes > 1 and abs(place.stride) != 1 and (value := _apart(emitter, node, place, scope)):
        return value
    if mask and not inside and emitter.ends_in_padding(place):
        whole = memory.load(code, place, None)
        return code.select(mask, whole, whole._replace(ref="zeroinitializer"))
    if mask and not inside and (first := _lanes_just_stored(emitter, node, place, scope)):
        return memory.load_first(code, place, first)
    mask = code.both(mask, inside)
    if mask and (place.stride >= 1 or place.stride == -1) and _has_no_masks(place, emitter.target):
        return _whole_where_it_fits(code, place, mask)
    return memory.load(code, place, mask)


def _in_some_row(emitter: ValueEmitter, node: Expr) -> Expr | None:
    """Where the lanes leave the buffer only all together, a load from the nearest row needs no mask."""
    (position,), size, moving = node.args, node.buffer.size, _moving(emitter, node.args[0])
    terms, offset = terms_of(position - moving + moving.lo)
    pitch = math.gcd(size, *terms.values())
    column = moving - moving.lo + offset % pitch
    if not column.free or not terms or column.hi >= pitch:
        return None
    return node.buffer[clamp(position - column, 0, size - pitch) + column]


def _lanes_just_stored(emitter: ValueEmitter, node: Expr, place: memory.Place, scope: Scope) -> int | None:
    """Of one short row that a loop's state picks. Its last trip is likely to have stored that, in pieces."""
    assert scope.lanes
    is_picked = node.free == {scope.lanes.variable} and place.start.ref.startswith("%") and place.stride == 1
    return emitter.in_pieces(place, scope) if is_picked else None


def _has_no_masks(place: memory.Place, target: Target) -> bool:
    """Whether a masked load would take a branch for each lane."""
    return place.buffer.type.bytes < WORD_BYTES and (abs(place.stride) != 1 or not target.masks_narrow_lanes)


def _near_the_buffer(code: Code, place: memory.Place) -> memory.Place:
    """A masked load from memory that is not mapped takes hundreds of cycles, although it loads nothing."""
    last = code.binary("add", place.start, place.lanes - 1)
    touches = code.binary("icmp ult", last, place.buffer.size + place.lanes - 1)
    return place._replace(start=code.select(touches, place.start, i64(0)))


def _whole_where_it_fits(code: Code, place: memory.Place, mask: Value) -> Value:
    """Only a vector that crosses an end of the buffer needs its mask to load."""
    span = (place.lanes - 1) * abs(place.stride) + 1
    if span > place.buffer.size:
        return memory.load(code, place, mask)
    lowest = place.start if place.stride > 0 else code.binary("sub", place.start, span - 1)
    fits = code.binary("icmp ule", lowest, place.buffer.size - span)
    plain, masked = code.nested(), code.nested()
    whole = memory.load(plain, place, None)
    values = (
        plain.select(mask, whole, whole._replace(ref="zeroinitializer")),
        memory.load(masked, place, mask),
    )
    return code.either(fits, (plain, masked), values)


def _apart(emitter: ValueEmitter, node: Expr, place: memory.Place, scope: Scope) -> Value | None:
    """For lanes that are not neighbours, and all in range."""
    if not scope.lanes:
        return None
    if 1 < place.stride <= memory.MOST_INTERLEAVED:
        return _field(emitter, node, place, scope)
    is_short = memory.is_short_record(place.stride, place.buffer.type)
    is_short &= abs(place.stride) <= memory.MOST_INTERLEAVED or node not in emitter.windows()
    if is_short and not scope.lanes.mask and (field := _field(emitter, node, place, scope)):
        return field
    moving = _moving(emitter, node.args[0])
    if place.offsets and (
        found := _looked_up(emitter, node, scope)
        or _stretched(emitter, moving, place, scope)
        or _as_a_run(moving, place, scope)
    ):
        return found
    return (place.offsets and _in_word(emitter, node, scope)) or _in_window(emitter, node, place, scope)


def _stretched(emitter: ValueEmitter, moving: Expr, place: memory.Place, scope: Scope) -> Value | None:
    """Indices that advance more slowly than the lanes, as a repeat's do, pick from one short run."""
    assert scope.lanes and place.offsets
    type, lanes, target = place.buffer.type, place.lanes, emitter.target
    pace = stride_in(moving.args[0], scope.lanes.variable) if moving.op is prim.FLOORDIV else None
    if not pace or not 0 < pace < moving.divisor or scope.lanes.mask or type is BOOL:
        return None
    if emitter.varying & moving.free != {scope.lanes.variable} or not target.is_x86:  # Arm has no masks
        return None
    word = type if type.bytes >= WORD_BYTES else Type.U32
    span, register = (lanes - 1) * pace // moving.divisor + 2, target.vector_bytes // word.bytes
    if span > lookups.most_entries(word, target) or _has_no_masks(place._replace(stride=1), target):
        return None
    code, count = scope.code, span + -span % register
    first = code.shuffle(place.offsets, None, [0])
    picks = code.binary("sub", place.offsets, code.splat(first, lanes))
    last = code.shuffle(picks, None, [lanes - 1] * count)
    start = code.binary("add", place.start, code.resize(first, "i64"))
    near = place._replace(start=start, lanes=count, stride=1, offsets=None)
    run = memory.load(code, near, code.binary("icmp ule", listed(range(count), picks.element), last))
    words = run if word is type else code.resize(run, "i32", signed=False)
    table = [code.shuffle(words, None, range(at, at + register)) for at in range(0, count, register)]
    found = lookups.look_up(code, table, picks)
    return found if word is type else code.resize(found, run.element)


def _as_a_run(moving: Expr, place: memory.Place, scope: Scope) -> Value | None:
    """Indices that count up, but for a clamp or a wrap, are mostly consecutive. Each vector finds out."""
    assert scope.lanes and place.offsets
    repeats = moving.divisor if moving.op is prim.FLOORDIV and 2 * moving.divisor <= place.lanes else 1
    counts = moving.args[0] if repeats > 1 else moving
    if not _mostly_counts(counts, scope.lanes.variable) or scope.lanes.variable.hi < 2 * place.lanes:
        return None
    if place.lanes % repeats:
        return None
    steps = [lane // repeats for lane in range(place.lanes)]
    code, offsets, mask = scope.code, place.offsets, scope.lanes.mask
    first = code.shuffle(offsets, None, [0])
    run = code.binary("add", code.splat(first, place.lanes), listed(steps, first.element))
    strays = code.both(mask, code.binary("icmp ne", offsets, run))
    assert strays
    plain, gathered = code.nested(), code.nested()
    start = plain.binary("add", place.start, plain.resize(first, "i64"))
    near = place._replace(start=start, lanes=place.lanes // repeats, stride=1, offsets=None)
    run = memory.load(plain, near, mask and plain.shuffle(mask, None, range(0, place.lanes, repeats)))
    values = plain.shuffle(run, None, steps), memory.load(gathered, place, mask)
    is_run = code.binary("icmp eq", code.convert("bitcast", strays, f"i{place.lanes}", 1), 0)
    return code.either(is_run, (plain, gathered), values)


def _mostly_counts(position: Expr, variable: Expr) -> bool:
    counting = {variable}
    for each in post_order([position], lambda each: each.args if variable in each.free else ()):
        moving = [arg for arg in each.args[each.op is prim.SELECT :] if variable in arg.free]
        if not moving or not counting.issuperset(moving) or each.type.is_float:
            continue
        if each.op is prim.SUM:
            keeps_pace = [terms_of(each)[0][arg] for arg in moving] == [1]
        elif each.op in (prim.SUB, prim.REM, prim.FLOORMOD):
            period = each.divisor if each.op is prim.FLOORMOD else each.args[1].hi
            keeps_pace = moving == [each.args[0]] and (each.op is prim.SUB or period >= LEAST_RUN)
        else:
            keeps_pace = each.op is prim.SELECT or (each.op in _KEEP_PACE and len(moving) == 1)
        if keeps_pace:
            counting.add(each)
    return position in counting


def _field(emitter: ValueEmitter, node: Expr, place: memory.Place, scope: Scope) -> Value | None:
    """Neighbouring fields of the same records come from one wide load."""
    assert scope.lanes
    buffer, (position,) = node.buffer, node.args
    if scope.lanes.mask and _has_no_masks(place._replace(stride=1), emitter.target):
        return None
    width = abs(place.stride)
    phase = terms_of(position)[1] % width
    record = position - phase
    if record.lo < 0 or record.hi + width > buffer.size:
        return None
    if (buffer, record) not in scope.known:
        first = emitter.place(buffer, record, scope)
        if place.stride < 0:
            last = scope.code.binary("sub", first.start, (place.lanes - 1) * width)
            first = first._replace(start=last, stride=width)
        scope.known[buffer, record] = memory.load_records(scope.code, first.of_bytes(), scope.lanes.mask)
    picks = range(phase, place.lanes * width, width)[:: place.stride // width]
    value = scope.code.shuffle(scope.known[buffer, record], None, picks)
    return scope.code.binary("icmp ne", value, 0) if buffer.type is BOOL else value


def _moving(emitter: ValueEmitter, position: Expr) -> Expr:
    """The terms in which the lanes differ."""
    return linear(term for term in terms_of(position)[0].items() if emitter.varying & term[0].free)


def _loads_singly(emitter: ValueEmitter, buffer: Buffer, position: Expr) -> bool:
    moving = _moving(emitter, position)
    return lookups.loads_singly(min(moving.hi - moving.lo, buffer.size) * buffer.type.bytes, emitter.target)


def _in_window(emitter: ValueEmitter, node: Expr, place: memory.Place, scope: Scope) -> Value | None:
    assert scope.lanes
    buffer, (position,), window = node.buffer, node.args, emitter.windows().get(node)
    offset = terms_of(position)[1]
    singly = _loads_singly(emitter, buffer, position) if place.offsets else not scope.lanes.mask
    if window is None and (singly or buffer.type is Type.U128):
        window = Window(buffer, position - offset, offset, 1, 1)
    if window is None:
        return None
    window = window.around(offset, place.lanes)
    if window not in scope.known:
        *steps, start = _each_lane_of(emitter, buffer, window.base, scope)
        fields = load_window(scope.code, window, memory.Place(buffer, place.pointer, start).of_bytes(), steps)
        scope.known |= {window: fields[0]} | {(window, n): each for n, each in enumerate(fields)}
    value = scope.known[window, offset - window.start]
    return scope.code.binary("icmp ne", value, 0) if buffer.type is BOOL else value


def _in_word(emitter: ValueEmitter, node: Expr, scope: Scope) -> Value | None:
    """Nothing gathers narrow elements, so each lane loads a word, which neighbouring loads share."""
    buffer, (position,), code = node.buffer, node.args, scope.code
    count, window = WORD_BYTES // buffer.type.bytes, emitter.windows().get(node)
    if not 1 < count <= buffer.size or (window and window.width > count):
        return None
    singly = _loads_singly(emitter, buffer, position)
    phase, entries = terms_of(position)[1] % count, buffer.size // count
    first = minimum(position - phase * (position.lo >= phase), buffer.size - count)
    if emitter.varying.isdisjoint(first.free):
        return None
    is_small = not buffer.size % count and entries <= lookups.most_entries(Type.U32, emitter.target)
    if is_small and not window and emitter(position // count).lanes > 1:
        table = memory.Place(buffer, emitter.pointer_to(buffer), i64(0))
        registers, within = _table(table, entries, emitter.top, emitter.target), position % count
        words = lookups.look_up(code, registers, emitter(position // count))
    elif singly and not window:
        return None
    else:
        if (buffer, first, "words") not in scope.known:
            scope.known[buffer, first, "words"] = _words(emitter, buffer, first, singly, scope)
        words, within = scope.known[buffer, first, "words"], position - first
    bits = emitter.widened(within * (8 * buffer.type.bytes), words.lanes, "i32")
    value = code.resize(code.binary("lshr", words, bits), f"i{8 * buffer.type.bytes}")
    return code.binary("icmp ne", value, 0) if buffer.type is BOOL else value


def _words(emitter: ValueEmitter, buffer: Buffer, first: Expr, singly: bool, scope: Scope) -> Value:
    assert scope.lanes
    code, place = scope.code, emitter.place(buffer, first, scope)
    if "avx2" in emitter.target.features and not singly:
        addresses, nothing = place.addresses(code), Value("zeroinitializer", "i32", place.lanes)
        mask = scope.lanes.mask or filled(1, "i1", place.lanes)
        return code.intrinsic("masked.gather", nothing, place.aligned(addresses), mask, nothing)
    *steps, start = _each_lane_of(emitter, buffer, first, scope)
    origin = memory.Place(buffer, place.pointer, start).address(code)
    each_lane = (memory.Place(buffer, origin, step).address(code) for step in steps)
    return code.concatenate([code.op(f"load i32, {each}, align 1", "i32") for each in each_lane])


def _shuffled(emitter: ValueEmitter, node: Expr, scope: Scope) -> Value | None:
    """Where the lanes' positions are known and near. A tiny buffer is loaded whole, as a register."""
    buffer, lanes = node.buffer, scope.lanes
    if not lanes or lanes.first.op is not prim.CONST or emitter.varying & node.free != {lanes.variable}:
        return None
    if stride_in(node.args[0], lanes.variable) == 1 and buffer.size > MOST_SHUFFLED:
        return None
    first = lanes.first.number
    found = lane_offsets(node, lanes.variable, range(first, first + (lanes.active or lanes.count)))
    if not found:
        return None
    start, picks = found
    count = max(picks) + 1
    if start.op is prim.CONST and buffer.size <= MOST_SHUFFLED:
        home = emitter.home_of(buffer)
        count = memory.padded_size(home) if home.kind == "temporary" else buffer.size
    if (buffer, start, count) not in scope.known:
        place = memory.Place(buffer, emitter.pointer_to(buffer), emitter(start), count, 1)
        scope.known[buffer, start, count] = memory.load(scope.code, place, None)
    near, spare = scope.known[buffer, start, count], lanes.count - len(picks)
    if count == 1:
        return scope.code.splat(near, lanes.count)
    return scope.code.shuffle(near, None, picks + picks[:1] * spare)


def _looked_up(emitter: ValueEmitter, node: Expr, scope: Scope) -> Value | None:
    buffer, (position,) = node.buffer, node.args
    moving = _moving(emitter, position)
    entries, start = moving.hi - moving.lo + 1, position - moving + moving.lo
    by_bytes = scope.lanes and lookups.shuffles_bytes(buffer.type, entries, scope.lanes.count, emitter.target)
    if not by_bytes and entries > lookups.most_entries(buffer.type, emitter.target):
        return None
    first = memory.Place(buffer, emitter.pointer_to(buffer), emitter(start))
    if by_bytes:
        rows = lookups.load_table(emitter.home(start).code, first.of_bytes(), entries, lookups.BYTE_ROW)
        value = lookups.look_up_bytes(scope.code, rows, emitter(moving - moving.lo))
        return scope.code.binary("icmp ne", value, 0) if buffer.type is BOOL else value
    table = _table(first, entries, emitter.home(start), emitter.target)
    index = moving - moving.lo
    if emitter.target.is_x86 and entries == table[0].lanes:  # a permutation looks at no higher bits
        index = _unmasked(index, entries - 1)
    return lookups.look_up(scope.code, table, emitter(index))


def _unmasked(index: Expr, mask: int) -> Expr:
    field = index.args[0] if index.op is prim.CAST else index
    is_masked = field.op is prim.AND and field.args[1].op is prim.CONST and field.args[1].number == mask
    return field.args[0] if is_masked else index


def _table(first: memory.Place, entries: int, home: Scope, target: Target) -> list[Value]:
    """Of entries that are at least a word wide."""
    key = first, entries
    if first.buffer.type.bytes < WORD_BYTES:
        first = first._replace(buffer=replace(first.buffer, type=Type.U32))
    if (key, 0) not in home.known:
        table = lookups.load_table(home.code, first, entries, target.vector_bytes // first.buffer.type.bytes)
        home.known |= {(key, n): register for n, register in enumerate(table)}
    return [home.known[key, n] for n in range(-(-entries * first.buffer.type.bytes // target.vector_bytes))]


def _each_lane_of(emitter: ValueEmitter, buffer: Buffer, base: Expr, scope: Scope) -> list[Value]:
    """How far each lane is from a shared base, and then that base. Masked lanes repeat the first."""
    assert scope.lanes
    code, count, mask = scope.code, scope.lanes.count, scope.lanes.mask
    if (base, 0) not in scope.known:
        place = emitter.place(buffer, base, scope)
        if place.offsets is None and (not mask or scope.lanes.active):
            steps = [i64(place.stride * n * (n < (scope.lanes.active or count))) for n in range(count)]
        elif not mask and (stored := _stored_indices(emitter, base, scope)):
            steps = stored
        else:
            offsets = place.offsets or listed((place.stride * n for n in range(count)), "i64")
            if mask:
                offsets = code.select(mask, offsets, code.shuffle(offsets, None, [0] * count))
            spilled = memory.Spilled(code, offsets)
            steps = [code.resize(spilled.lane(code, i64(n)), "i64") for n in range(count)]
        scope.known |= {(base, n): step for n, step in enumerate([*steps, place.start])}
    return [scope.known[base, n] for n in range(count + 1)]


def _stored_indices(emitter: ValueEmitter, base: Expr, scope: Scope) -> list[Value] | None:
    """Indices that need no arithmetic are read one by one from where they lie, and never enter a vector."""
    moving = [term for term in terms_of(base)[0].items() if not emitter.varying.isdisjoint(term[0].free)]
    (index, factor), code = moving[0], scope.code
    if len(moving) > 1 or index.op is not prim.CAST or (stored := index.args[0]).op is not prim.LOAD:
        return None
    position = stored.args[0]
    place = emitter.place(stored.buffer, position, scope)
    if place.offsets or stored.type.is_float or position.lo < 0 or position.hi >= stored.buffer.size:
        return None
    starts = (code.binary("add", place.start, n * place.stride) for n in range(place.lanes))
    each_lane = (memory.load(code, memory.Place(stored.buffer, place.pointer, at), None) for at in starts)
    return [code.binary("mul", code.resize(each, "i64", stored.type.is_signed), factor) for each in each_lane]

"""Loads, stores and prefetches of scalars and vectors, each in the cheapest form that its stride allows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from hloom.backend.code import Code, Value, filled, i64, listed
from hloom.backend.instructions import IN_MEMORY
from hloom.cpu.emit import x86
from hloom.loops.nodes import BOOL, Buffer, Type

MOST_INTERLEAVED = 4
"""Up to this stride, whole records are moved and shuffled. Beyond it, lanes are gathered."""
_SHORT_RECORD_BYTES = 8
CACHE_LINE = 64
BLOCK_BITS = 128
"""Shuffles within so many bits are cheap on every target."""


class Place(NamedTuple):
    """Lane n is at start + n * stride, or at start + offsets[n]."""

    buffer: Buffer
    pointer: Value
    start: Value
    lanes: int = 1
    stride: int = 0
    offsets: Value | None = None

    @property
    def align(self) -> int:
        """Complex numbers, the widest elements, are aligned only as their parts are."""
        size = self.buffer.type.bytes
        return size // 2 if size >= 8 else size

    def of_bytes(self) -> Place:
        """With booleans as the bytes that hold them, since vectors of bits are slow to shuffle."""
        return self._replace(buffer=replace(self.buffer, type=Type.U8)) if self.buffer.type is BOOL else self

    def aligned(self, address: Value) -> str:
        return f"{address.type} align {self.align} {address.ref}"

    def address(self, code: Code) -> Value:
        return code.offset(self.pointer, IN_MEMORY[self.buffer.type], self.start)

    def addresses(self, code: Code) -> Value:
        small = abs(self.stride) * self.lanes < 1 << 31
        offsets = self.offsets or listed(
            (n * self.stride for n in range(self.lanes)), "i32" if small else "i64"
        )
        return code.offset(self.address(code), IN_MEMORY[self.buffer.type], offsets)


def padded_size(buffer: Buffer) -> int:
    """How many elements a temporary has room for."""
    room = (
        1 << (buffer.bytes - 1).bit_length()
        if buffer.bytes < CACHE_LINE
        else buffer.bytes + -buffer.bytes % CACHE_LINE
    )
    return room // buffer.type.bytes


def is_short_record(stride: int, type: Type) -> bool:
    """Whether lanes so far apart, in either direction, are best loaded with all that lies between them."""
    return 1 < abs(stride) <= max(MOST_INTERLEAVED, _SHORT_RECORD_BYTES // type.bytes)


def load(code: Code, place: Place, mask: Value | None) -> Value:
    element, lanes = IN_MEMORY[place.buffer.type], place.lanes
    if place.buffer.type is BOOL:
        return code.binary("icmp ne", load(code, place.of_bytes(), mask), 0)
    nothing = Value("zeroinitializer", element, lanes)
    if place.stride == -1:
        backwards = range(lanes - 1, -1, -1)
        forwards = place._replace(start=code.binary("sub", place.start, lanes - 1), stride=1)
        return code.shuffle(
            load(code, forwards, mask and code.shuffle(mask, None, backwards)), None, backwards
        )
    if 1 < place.stride <= MOST_INTERLEAVED and lanes > 1 and not mask:
        # Two loads that overlap, so that the second ends with the last lane.
        half, back = lanes * place.stride // 2, place.stride - 1
        starts = place.start, code.binary("add", place.start, half - back)
        low, high = (load(code, place._replace(start=at, lanes=half, stride=1), None) for at in starts)
        picks = [n + back * (n >= half) for n in range(0, 2 * half, place.stride)]
        return code.shuffle(low, high, picks)
    if 1 < place.stride <= MOST_INTERLEAVED and place.buffer.type.bytes >= 4:  # narrower ones have no masks
        count, wanted = lanes * place.stride, mask or filled(1, "i1", lanes)
        picks = [lanes if n % place.stride else n // place.stride for n in range(count)]
        spread = code.shuffle(wanted, filled(0, "i1", lanes), picks)
        whole = load(code, place._replace(lanes=count, stride=1), spread)
        return code.shuffle(whole, None, range(0, count, place.stride))
    if lanes > 1 and place.stride != 1:
        source = place.aligned(place.addresses(code))
        value = code.intrinsic("masked.gather", nothing, source, mask or filled(1, "i1", lanes), nothing)
    elif lanes > 1 and place.buffer.type is Type.U128:
        return code.convert("bitcast", load(code, *_halves(code, place, mask)), element, lanes)
    elif mask:
        if nothing.bits >= 32:  # narrower lanes are loaded one by one, which a hidden mask makes endless
            mask = x86.safe_to_split(code, mask, nothing.bits * lanes)
        value = code.intrinsic("masked.load", nothing, place.aligned(place.address(code)), mask, nothing)
    else:
        value = code.op(f"load {nothing.type}, {place.address(code)}, align {place.align}", element, lanes)
    return value


def _records(code: Code, place: Place, mask: Value | None) -> tuple[Place, Value | None]:
    count = place.lanes * place.stride
    spread = mask and code.shuffle(mask, None, [n // place.stride for n in range(count)])
    return place._replace(lanes=count, stride=1), spread


def _halves(code: Code, place: Place, mask: Value | None) -> tuple[Place, Value | None]:
    """Neighbouring 128-bit elements as twice as many of 64 bits, since LLVM would move each by itself."""
    pairs = Place(replace(place.buffer, type=Type.U64), place.address(code), i64(0), place.lanes, 2)
    return _records(code, pairs, mask)


def load_records(code: Code, place: Place, mask: Value | None) -> Value:
    """`stride` elements for each lane."""
    return load(code, *_records(code, place, mask))


def store(code: Code, place: Place, value: Value, mask: Value | None, volatile: bool = False) -> None:
    if place.buffer.type is BOOL:
        place, value = place.of_bytes(), code.resize(value, "i8", signed=False)
    if place.stride == -1:
        backwards = range(place.lanes - 1, -1, -1)
        forwards = place._replace(start=code.binary("sub", place.start, place.lanes - 1), stride=1)
        store(
            code, forwards, code.shuffle(value, None, backwards), mask and code.shuffle(mask, None, backwards)
        )
        return
    if place.lanes > 1 and place.stride != 1:
        everywhere = mask or filled(1, "i1", place.lanes)
        code.do(
            f"call void @llvm.masked.scatter({value}, {place.aligned(place.addresses(code))}, {everywhere})"
        )
    elif place.lanes > 1 and place.buffer.type is Type.U128:
        halves, spread = _halves(code, place, mask)
        store(code, halves, code.convert("bitcast", value, "i64", halves.lanes), spread)
    elif mask:
        code.do(f"call void @llvm.masked.store({value}, {place.aligned(place.address(code))}, {mask})")
    else:
        code.do(f"store {'volatile ' * volatile}{value}, {place.address(code)}, align {place.align}")


def _pieces(code: Code, place: Place, count: int) -> Iterator[tuple[range, Place]]:
    """So many neighbouring lanes, in pieces that need no mask."""
    done = 0
    while done < count:
        lanes = 1 << (count - done).bit_length() - 1
        yield (
            range(done, done + lanes),
            place._replace(start=code.binary("add", place.start, done), lanes=lanes),
        )
        done += lanes


def store_first(code: Code, place: Place, value: Value, count: int) -> None:
    for lanes, piece in _pieces(code, place, count):
        store(code, piece, code.shuffle(value, None, lanes), None)


def load_first(code: Code, place: Place, count: int) -> Value:
    """In the pieces that were stored, each of which can then come straight from its store."""
    whole = Value("zeroinitializer", IN_MEMORY[place.buffer.type], place.lanes)
    for lanes, piece in _pieces(code, place.of_bytes(), count):
        part = load(code, piece, None)
        if part.lanes == 1:
            whole = code.op(f"insertelement {whole}, {part}, i32 {lanes[0]}", whole.element, whole.lanes)
        else:
            wide = code.shuffle(part, None, [n % part.lanes for n in range(whole.lanes)])
            whole = code.shuffle(whole, wide, [n + whole.lanes * (n in lanes) for n in range(whole.lanes)])
    return code.binary("icmp ne", whole, 0) if place.buffer.type is BOOL else whole


def store_records(code: Code, place: Place, fields: Sequence[Value], mask: Value | int | None) -> None:
    """One value for each of the `stride` fields of the lanes' records. A number stands for so many lanes."""
    order = [field * place.lanes + lane for lane in range(place.lanes) for field in range(len(fields))]
    whole, spread = _records(code, place, None if isinstance(mask, int) else mask)
    value = code.shuffle(code.concatenate(fields), None, order)
    if isinstance(mask, int):
        store_first(code, whole, value, mask * len(fields))
    else:
        store(code, whole, value, spread)


def turned(code: Code, rows: Sequence[Value]) -> list[Value]:
    """Transposes each square of the rows. Only whole blocks cross between the blocks of a register."""
    side, lanes = len(rows), rows[0].lanes
    if side == 1 or side * rows[0].bits <= BLOCK_BITS:
        return _zipped(code, rows)
    half = side // 2
    swaps = [
        [n - n % side + start + n % half + (n % side >= half) * lanes for n in range(lanes)]
        for start in (0, half)
    ]
    quarters = ([code.shuffle(a, b, picks) for a, b in zip(rows, rows[half:])] for picks in swaps)
    return [row for each in quarters for row in turned(code, each)]


def _zipped(code: Code, rows: Sequence[Value]) -> list[Value]:
    """As `turned`, by zipping the upper half of the rows with the lower once for each bit."""
    side, lanes = len(rows), rows[0].lanes
    zips = [
        [n - n % side + start + n % side // 2 + n % 2 * lanes for n in range(lanes)]
        for start in (0, side // 2)
    ]
    for _ in range(side.bit_length() - 1):
        rows = [code.shuffle(a, b, picks) for a, b in zip(rows, rows[side // 2 :]) for picks in zips]
    return list(rows)


def transpose(code: Code, buffer: Buffer, pointer: Value, side: int) -> None:
    places = [Place(buffer, pointer, i64(n * side), side, 1).of_bytes() for n in range(side)]
    for place, row in zip(places, turned(code, [load(code, place, None) for place in places])):
        store(code, place, row, None)


class Spilled:
    """A vector on the stack, whose lanes cost one load each."""

    def __init__(self, code: Code, value: Value) -> None:
        wide = code.resize(value, "i8", signed=False) if value.element == "i1" else value
        self._element, self._stored = value.element, Value("", wide.element)
        if value.element == "i128":  # which LLVM would move in pairs of integer registers
            wide, self._stored = code.convert("bitcast", value, "i64", 2 * value.lanes), Value("", "i64", 2)
        self._slot = code.frame.allocate(wide.element, wide.lanes, 64)
        # A load from the upper half of a 64-byte store waits until that has reached the cache.
        step = min(wide.lanes, 256 // wide.bits)
        for at in range(0, wide.lanes, step):
            part = wide if step == wide.lanes else code.shuffle(wide, None, range(at, at + step))
            code.do(f"store volatile {part}, {code.offset(self._slot, wide.element, i64(at))}, align 8")

    def lane(self, code: Code, number: Value) -> Value:
        _, element, lanes = stored = self._stored
        address = code.offset(self._slot, stored.type, number)
        loaded = code.op(f"load volatile {stored.type}, {address}", element, lanes)
        return code.convert("bitcast" if lanes > 1 else "trunc", loaded, self._element, 1)


def prefetch(code: Code, place: Place, soon: bool = True) -> None:
    if place.lanes > 1 and place.stride < 1:
        return
    address, step = place.address(code), max(place.stride, 1) * place.buffer.type.bytes
    for offset in range(0, place.lanes * step, max(CACHE_LINE, step)):
        line = code.offset(address, "i8", i64(offset))
        code.do(f"call void @llvm.prefetch({line}, i32 0, i32 {2 + soon}, i32 1)")

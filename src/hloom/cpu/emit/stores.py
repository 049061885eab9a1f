"""Emits stores in the cheapest form that the lanes' positions allow. A scatter is the last resort."""

from __future__ import annotations

from collections.abc import Sequence

from hloom.backend.code import Code, Value
from hloom.backend.emitter import Scope
from hloom.backend.instructions import ELEMENTS
from hloom.cpu.emit import memory, x86
from hloom.cpu.emit.interleaved import is_whole_record, runs_of, store_windows
from hloom.cpu.emit.values import ValueEmitter
from hloom.cpu.policy import STACK_BUFFER_BYTES
from hloom.loops import prim
from hloom.loops.statements import LANE, Store


def store_all(emitter: ValueEmitter, stores: Sequence[Store], scope: Scope) -> None:
    """Of two stores to one place, the later counts."""
    last = {(store.buffer, store.position): store for store in stores}
    kept = [store for store in stores if last[store.buffer, store.position] is store]
    regular = (store for store in kept if len(emitter.varying & store.position.free) == 1)
    runs = runs_of(regular, scope.lanes.variable) if scope.lanes else {}
    for store in kept:
        if store not in runs:
            _store(emitter, store, scope)
        elif store is runs[store][0]:
            _store_run(emitter, runs[store], scope)


def _store_run(emitter: ValueEmitter, run: Sequence[Store], scope: Scope) -> None:
    assert scope.lanes
    code, place = scope.code, emitter.place(run[0].buffer, run[0].position, scope)
    fields = [_as_stored(code, _value(emitter, each, place)) for each in run]
    if is_whole_record(len(run), place.stride):
        mask = emitter.in_pieces(place, scope) or _mask(emitter, place, scope)
        memory.store_records(code, place.of_bytes(), fields, mask)
    else:
        store_windows(code, place.of_bytes(), fields, scope.lanes.active or scope.lanes.mask)


def _store(emitter: ValueEmitter, store: Store, scope: Scope) -> None:
    code, place = scope.code, emitter.place(store.buffer, store.position, scope)
    value, first = _value(emitter, store, place), emitter.in_pieces(place, scope)
    if store.position is LANE:
        memory.store(code, place, value, None)
    elif first and place.stride == 1 and not _fills_the_end(emitter, store, place):
        memory.store_first(code, place, value, first)
    elif store.bypasses and place.stride == 1 and not emitter.mask_for(place, scope):
        x86.store_past_caches(code, place.address(code), _as_stored(code, value), place.align, emitter.target)
    else:
        mask = None if _fills_the_end(emitter, store, place) else _mask(emitter, place, scope)
        memory.store(code, place, value, mask, _would_be_masked(emitter, store))


def _value(emitter: ValueEmitter, store: Store, place: memory.Place) -> Value:
    return emitter.widened(store.value, place.lanes, ELEMENTS[store.buffer.type])


def _as_stored(code: Code, value: Value) -> Value:
    return code.resize(value, "i8", signed=False) if value.element == "i1" else value


def _would_be_masked(emitter: ValueEmitter, store: Store) -> bool:
    """LLVM stores a choice between a new value and the old one with a mask, unless that is volatile."""
    if store.value.op is not prim.SELECT or emitter.target.masks_narrow_lanes:
        return False
    home = emitter.home_of(store.buffer)
    olds = (each for each in store.value.args[1:] if each.op in (prim.LOAD, prim.PREFETCH, prim.VAR))
    keeps = any(each.op is prim.VAR or emitter.home_of(each.buffer) is home for each in olds)
    return keeps and home.kind != "local" and home.bytes > STACK_BUFFER_BYTES


def _mask(emitter: ValueEmitter, place: memory.Place, scope: Scope) -> Value | None:
    """Hidden from LLVM 22, which writes the wide value if it sees that a narrowing store has one lane."""
    mask, type, code = emitter.mask_for(place, scope), place.buffer.type, emitter.top.code
    if mask is None or type.is_float or type.bytes >= 8 or emitter.target.vector_bytes < 64:
        return mask
    if scope.lanes and scope.lanes.active and scope.lanes.active % 2 == 0:
        return mask
    return scope.code.both(mask, code.splat(x86.hidden(code.frame, True), mask.lanes))


def _fills_the_end(emitter: ValueEmitter, store: Store, place: memory.Place) -> bool:
    """Whether the masked lanes, if any, would land in the buffer's padding."""
    lanes = emitter.home(store.position).lanes if emitter.ends_in_padding(place) else None
    return bool(lanes and lanes.active and int(place.start.ref) + lanes.active == store.buffer.size)

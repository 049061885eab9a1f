"""`rng-bit-generator` as integer arithmetic, with the bits that XLA gives on a CPU.

Both ciphers are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

from __future__ import annotations

import math

from hloom import ops
from hloom.errors import UnsupportedError
from hloom.ir import Dims, ElementType, Instruction, Shape
from hloom.ir.types import BY_TEXT
from hloom.ops.random import threefry_block
from hloom.passes.rewriter import Graph, Values

U32, U64 = ElementType.U32, ElementType.U64
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def random_bits(graph: Graph, op: ops.RngBitGenerator, node: Instruction) -> Instruction:
    state, shape = node.operands[0], node.shape.leaves()[-1]
    is_threefry = op.algorithm == "rng_three_fry"
    type, count = state.shape.type, state.shape.bytes // 8
    if count < 2 or state.shape.bytes % 8 or type.bits < 8 or type.is_complex:
        raise node.error(UnsupportedError, f"{op.algorithm} cannot run on a state of {state.shape}")
    if f"u{shape.type.bits}" not in BY_TEXT or shape.type.kind in ("pred", "complex"):
        raise node.error(UnsupportedError, f"cannot make random values of type {shape.type}")
    split = Shape(type, (count, 8 // type.bytes) if type.bytes < 8 else (count,))
    words = graph.add(ops.BitcastConvert(), (graph.reshape(state, split.dims),), Shape(U64, (count,)))
    key, *counter = (graph.reshape(graph.slice(words, [n], [1]), ()) for n in range(count))
    bits, after = (_threefry_bits if is_threefry else _philox_bits)(graph, key, counter[:2], shape)
    bits = graph.add(ops.BitcastConvert(), (graph.convert(bits, BY_TEXT[f"u{shape.type.bits}"]),), shape)
    if not node.shape.is_tuple:
        return bits
    words = graph.reshape(_stack(graph, [key, *after, *counter[len(after) :]][:count], 0), (count,))
    return graph.pack(
        [graph.reshape(graph.add(ops.BitcastConvert(), (words,), split), state.shape.dims), bits]
    )


def _threefry_bits(
    graph: Graph, key: Instruction, counter: Values, shape: Shape
) -> tuple[Instruction, Values]:
    """A 64-bit value takes a whole block. Narrower ones take half, in pairs along one dimension."""
    dims = shape.dims or (1,)
    even = [d for d, size in enumerate(dims) if size % 2 == 0]
    split = even[0] if even else dims.index(max(dims))
    blocks = dims if shape.type.bits == 64 else _with(dims, split, (dims[split] + 1) // 2)
    count = math.prod(blocks)
    inputs = graph.apply("add", graph.reshape(graph.iota(U64, (count,)), blocks), counter[0])
    words = threefry_block(graph.apply, _halves(graph, key), _halves(graph, inputs))
    if shape.type.bits == 64:
        bits = _joined(graph, *words)
    else:
        bits = graph.reshape(_stack(graph, words, split + 1), _with(dims, split, 2 * blocks[split]))
        bits = graph.slice(bits, [0] * len(dims), dims)
    return graph.reshape(bits, shape.dims), [graph.apply("add", counter[0], count)]


def _philox_bits(graph: Graph, key: Instruction, counter: Values, shape: Shape) -> tuple[Instruction, Values]:
    """The counter has 128 bits. A state too short to hold its upper half lends the key for it."""
    low, high = (*counter, key)[:2]

    def advanced(steps: Instruction | int) -> Values:
        total = graph.apply("add", low, steps)
        return total, graph.apply("add", high, graph.convert(graph.compare("LT", total, low), U64))

    per_block = 2 if shape.type.bits == 64 else 4
    count = -(-shape.size // per_block)
    block = [word for half in advanced(graph.iota(U64, (count,))) for word in _halves(graph, half)]
    words = _philox(graph, _halves(graph, key), block)
    if shape.type.bits == 64:
        words = [_joined(graph, *words[:2]), _joined(graph, *words[2:])]
    bits = graph.slice(graph.reshape(_stack(graph, words, 1), [count * per_block]), [0], [shape.size])
    return graph.reshape(bits, shape.dims), advanced(count)


def _philox(graph: Graph, key: Values, block: Values) -> Values:
    for _ in range(10):
        first, second = (
            _halves(graph, graph.apply("multiply", graph.convert(word, U64), factor))
            for word, factor in zip(block[::2], _MULTIPLIERS)
        )
        block = [
            graph.apply("xor", graph.apply("xor", second[1], block[1]), key[0]), second[0],
            graph.apply("xor", graph.apply("xor", first[1], block[3]), key[1]), first[0],
        ]  # fmt: skip
        key = [graph.apply("add", part, step) for part, step in zip(key, _KEY_STEPS)]
    return block


def _halves(graph: Graph, value: Instruction) -> Values:
    return graph.convert(value, U32), graph.convert(graph.apply("shift-right-logical", value, 32), U32)


def _joined(graph: Graph, low: Instruction, high: Instruction) -> Instruction:
    return graph.apply("or", graph.convert(low, U64), graph.apply("shift-left", graph.convert(high, U64), 32))


def _stack(graph: Graph, values: Values, dimension: int) -> Instruction:
    dims = values[0].shape.dims
    parts = [graph.reshape(value, (*dims[:dimension], 1, *dims[dimension:])) for value in values]
    return graph.make(ops.Concatenate(dimension), *parts)


def _with(dims: Dims, dimension: int, size: int) -> Dims:
    return (*dims[:dimension], size, *dims[dimension + 1 :])

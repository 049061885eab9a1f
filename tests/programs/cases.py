"""From a seed to a program, and from a program to what is wrong with its results."""

import ctypes
import itertools
import math
import mmap
from dataclasses import dataclass
from random import Random

import numpy as np

import hloom
from hloom import ops
from hloom.ir import Module
from hloom.options import Options

from . import (
    arithmetic,
    arm,
    control,
    dense,
    fourier,
    indexing,
    matrices,
    orders,
    reals,
    scans,
    views,
    wrapping,
)
from .enclosure import Enclosure, enclosed
from .exactness import Unsuitable, expected
from .scope import Program, Scope, T, is_inexact

_LIBC = ctypes.CDLL(None)
_RARE = (
    T.S2, T.U2, T.S4, T.U4, T.F4E2M1FN, T.F6E2M3FN, T.F6E3M2FN, T.F8E3M4, T.F8E4M3, T.F8E4M3B11FNUZ,
    T.F8E4M3FN, T.F8E4M3FNUZ, T.F8E5M2, T.F8E5M2FNUZ,
)  # fmt: skip
TYPES = {
    T.F32: 12, T.S32: 6, T.F64: 2.5, T.S64: 1.5, T.BF16: 2, T.F16: 1, T.PRED: 1, T.S8: 0.7, T.U8: 0.7,
    T.S16: 0.4, T.U16: 0.4, T.U32: 0.8, T.U64: 0.5, T.C64: 0.6, T.C128: 0.3, **dict.fromkeys(_RARE, 0.1),
}  # fmt: skip
_REAL_TYPES = {T.F32: 12, T.F64: 2.5, T.BF16: 1, T.F16: 0.5, T.C64: 0.7, T.C128: 0.2}
LIMITS = (12, 16, 40, 40, 150, 150, 600, 3000)
"""How many elements arrays have at most, before scaling."""


@dataclass
class Case:
    module: Module
    arguments: list
    options: Options
    is_real: bool = False

    def expected(self, keep_values=False):
        if self.is_real:
            return enclosed(self)
        return expected(self.module, self.arguments, self.options, keep_values)


def whole_program(s):
    """Any ops. The results are all that nothing uses, and some that something does."""
    control.grow(s, s.pick(2, 3, 4, 6) if s.limit > 10_000 else s.pick(2, 3, 5, 8, 12))
    return _results(s) + ([dense.inexact_result(s)] if s.chance(0.15) else [])


def loop_program(s):
    control.grow(s, s.pick(0, 0, 1), control.FLAT)
    control.loop(s)
    control.grow(s, s.pick(0, 0, 1), {control.loop: 1, control.update: 1})
    return _results(s)


def scan_program(s):
    scans.scan(s)
    control.grow(s, s.pick(0, 0, 1), control.FLAT)
    return _results(s)


def access_program(s):
    """A gather and a scatter whose indices are arguments, since XLA misreads some constant ones."""
    dims = s.dims(s.pick(0, 1, 2, 2, 2, 3, 3, 4))
    inputs = [views.shaped(s, s.type(), dims) for _ in range(s.pick(1, 1, 2))]
    return [indexing.gather(s, inputs[0], s.argument), *indexing.scatter(s, inputs, s.argument)]


def kernel_program(s):
    """A few of the ops that have schedules of their own, with views and arithmetic to fuse."""
    heavy = {
        indexing.write: 3, indexing.messages: 4, dense.dot: 3, dense.convolution: 1.5, dense.reduce: 2,
        dense.normalize: 1.5, dense.argmax: 0.5, dense.reduce_window: 1, dense.sort: 0.5, dense.top_k: 0.5,
        dense.special_dot: 1.5, dense.masked_dot: 1,
        dense.stencil: 1.5, indexing.neighbours: 1, indexing.segments: 1.5,
        dense.filter_gradient: 0.7, dense.layers: 1,
    }  # fmt: skip
    for _ in range(s.pick(1, 1, 2, 3)):
        control.grow(s, s.pick(0, 0, 1), {views.view: 1, arithmetic.elementwise: 1})
        control.grow(s, 1, heavy)
    return _results(s)


def _beyond_registers(s):
    """Small arrays are all computed once and in order, which hides what these programs look for."""
    s.limit = s.program.limit = max(s.limit, s.pick(0, 600, 3000, 3000))


def order_program(s):
    _beyond_registers(s)
    control.grow(s, 1, {orders.ties: 1, orders.ordered_fold: 1.2})
    control.grow(s, s.pick(0, 0, 0, 1), control.FLAT)
    return _results(s)


def wrapping_program(s):
    control.grow(s, 1, {wrapping.ranges: 4, wrapping.narrow_counter: 1.5, wrapping.wrapping_limit: 1})
    control.grow(s, s.pick(0, 1, 2), {wrapping.ranges: 1})
    return _results(s)


def real_program(s):
    """Any ops, on real numbers."""
    moves = (control.NESTING if s.chance(0.4) else control.FLAT) | {reals.compute: 10}
    control.grow(s, s.pick(1, 2, 3) if s.limit > 10_000 else s.pick(2, 3, 5, 8), moves)
    return _results(s)


def sum_program(s):
    control.grow(
        s, 1, {reals.separate_sums: 4, reals.long_sum: 4, reals.long_product: 0.7, reals.log_sum_exp: 0.3}
    )
    return _results(s)


def bits_program(s):
    """One value that several kernels need."""
    _beyond_registers(s)
    return s.weighted({reals.shared: 6, reals.gaps: 3.5, reals.cancelling: 0.5})(s)


def fourier_program(s):
    control.grow(s, s.pick(1, 1, 2), {fourier.transform: 1})
    return _results(s)


def matrix_program(s):
    control.grow(s, s.pick(0, 0, 1, 2), {views.view: 1, arithmetic.elementwise: 1})
    return matrices.factorisation(s)


KINDS = {
    "whole": whole_program, "loops": loop_program, "scans": scan_program, "accesses": access_program,
    "kernels": kernel_program, "orders": order_program, "wrapping": wrapping_program, "reals": real_program,
    "sums": sum_program, "bits": bits_program, "matrices": matrix_program, "fourier": fourier_program,
}  # fmt: skip
_REAL = (real_program, sum_program, bits_program, fourier_program)
_MIX = {
    "whole": 3, "loops": 1, "scans": 0.5, "accesses": 1, "kernels": 1.5, "orders": 3, "wrapping": 1.5,
    "reals": 3.5, "sums": 2, "bits": 3, "matrices": 0.7, "fourier": 0.7,
}  # fmt: skip


def kind_of(seed):
    """The kind that the default mix gives to a seed."""
    return Random(seed).choices(list(_MIX), list(_MIX.values()))[0]


def _results(s):
    made = [x for x in s.unused if not isinstance(x.op, ops.Parameter)]
    return made + [s.value() for _ in range(s.pick(0, 0, 1, 2) + (not made))]


def generate(seed, scale=1, threads=1, build=whole_program, types=TYPES):
    """The case for a seed and what it must give. `build` takes the entry's scope and returns its results."""
    is_real = build in _REAL
    types = _REAL_TYPES if is_real else types
    for attempt in itertools.count():
        rng = Random(f"{seed} {attempt}")
        palette = rng.choices(list(types), list(types.values()), k=rng.choice((1, 1, 2, 3)))
        limit = rng.choice(LIMITS) if scale == 1 else int(rng.uniform(0.2, 1) * max(LIMITS) * scale)
        has_specials = rng.random() < 0.2 and not is_real
        program = Program(rng, np.random.default_rng([seed, attempt]), palette, limit, has_specials, is_real)
        s = Scope(program, is_entry=True)
        module = Module(f"seed_{seed}", s.computation("main", s.emit(ops.Tuple(), *build(s))))
        drops = "element" if rng.random() < 0.1 else "window"
        options = Options(threads, flush_subnormals=rng.random() < 0.3, scatter_drops=drops)
        case = Case(module, program.arguments, options, is_real)
        try:
            shapes = [x for c in module.computations() for i in c.instructions for x in i.shape.leaves()]
            if all(
                x.size <= 20 * limit + 50_000 and math.prod(filter(None, x.dims)) < 1 << 40 for x in shapes
            ):
                return case, case.expected()
        except Unsuitable:
            continue


def generate_for_xla(seed, scale=1, build=whole_program):
    """Like `generate`, but without what XLA refuses or gets wrong."""
    types = {type: weight for type, weight in TYPES.items() if type not in _RARE}
    for attempt in itertools.count(1000 * seed):
        case, wanted = generate(attempt, scale, 1, build, types)
        instructions = [i for c in case.module.computations() for i in c.instructions]
        if case.options.scatter_drops == "window" and not any(map(_troubles_xla, instructions)):
            return case, wanted


def _troubles_xla(instruction):
    """It mixes up a scatter's equal inputs, loses a bitcast's layouts, and refuses some random states."""
    op = instruction.op
    if isinstance(op, ops.Scatter) and instruction.shape.is_tuple:
        inputs = instruction.operands[: len(instruction.shape.elements)]
        return len({x if isinstance(x.op, ops.Parameter) else x.shape.type for x in inputs}) < len(inputs)
    return isinstance(op, (ops.Bitcast, ops.RngBitGenerator))


def difference(results, wanted):
    """The first way in which `results` are not what is wanted, or None."""
    if isinstance(wanted, Enclosure):
        return wanted.difference(results)
    if len(results) != len(wanted.results):
        return f"{len(results)} results, not {len(wanted.results)}"
    for number, (mine, theirs, approximate) in enumerate(zip(results, wanted.results, wanted.approximate)):
        if (mine.dtype, mine.shape) != (theirs.dtype, theirs.shape):
            return f"result {number} is {mine.dtype}{mine.shape}, not {theirs.dtype}{theirs.shape}"
        with np.errstate(all="ignore"):
            good = (mine == theirs) | ((mine != mine) & (theirs != theirs))
            if approximate and theirs.dtype.kind in "fc":
                good |= np.abs(mine - theirs) <= 200 * np.finfo(theirs.dtype).eps * np.abs(theirs)
            elif wanted.signed_zeros and is_inexact(T.of(theirs.dtype)) and theirs.dtype.kind != "c":
                good &= (np.signbit(mine) == np.signbit(theirs)) | (theirs != theirs)
        if not good.all():
            at = tuple(map(int, np.argwhere(~good)[0]))
            where = f"{np.sum(~good)} of {good.size} in result {number}"
            return f"wrong: {where}; at {at}: {mine[at]}, not {theirs[at]}"
    return None


def _fenced(array, at_end):
    """A read-only copy that touches a page which cannot be read, so that a stray access is a crash."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    for first, count, access in ((0, pages + 2, 0), (1, pages, mmap.PROT_READ)):
        address = ctypes.c_void_p(memory.ctypes.data + first * mmap.PAGESIZE)
        assert _LIBC.mprotect(address, ctypes.c_size_t(count * mmap.PAGESIZE), access) == 0
    return copy


def _scatters_floats(module):
    instructions = (each for computation in module.computations() for each in computation.instructions)
    return any(
        isinstance(each.op, ops.Scatter | ops.SelectAndScatter) and is_inexact(each.operands[0].shape.type)
        for each in instructions
    )


def fault(case, wanted, backend="cpu"):
    """What is wrong with a back end on this case, or None. The second call meets a used arena."""
    names = "threads", "flush_subnormals", "scatter_drops"
    compile = arm.compile if backend.startswith(arm.PREFIX) else hloom.compile
    run = compile(case.module, backend, **{name: getattr(case.options, name) for name in names})
    first, second = (run(*(_fenced(x, at_end) for x in case.arguments)) for at_end in (True, False))
    if problem := difference(first, wanted):
        return problem
    if backend.startswith("cuda") and _scatters_floats(case.module):  # atomic sums come in any order
        return difference(second, wanted)
    if any(x.tobytes() != y.tobytes() for x, y in zip(first, second)):
        return "unsteady: a second call gave other bits"
    return None

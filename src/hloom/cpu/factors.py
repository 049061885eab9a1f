"""Finds the matrix product in a map, and brings it into the form with the least work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from hloom.cpu.costs import Machine
from hloom.cpu.shortcuts import shortcut_for
from hloom.loops.build import bitcast, contractible, select
from hloom.loops.functions import Function, extent_of, rewrite, shortcut, substitute, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import Expr, Type, counter
from hloom.loops.spaces import Roots, Variables, extent, folds_in, merge

LEAST_PRODUCTS = 2048
FEW_ROWS = 8
"""Up to so many rows do not repay turning the other factor."""
LEAST_SYMMETRIC = 64
LEAST_TURNED = 32
"""With so many rows and columns, a tile repays storing its results one by one."""


def _multiply_add(total: Expr, a: Expr, b: Expr) -> Expr:
    return contractible("add", total, contractible("mul", a, b))


@dataclass(frozen=True)
class Product:
    """`sum` adds left * right over `depth`. Only `left` varies with `row`, and only `right` with `column`."""

    sum: Expr
    left: Expr
    right: Expr
    row: Expr
    column: Expr
    depth: Variables
    multiply_add: Callable[[Expr, Expr, Expr], Expr] = _multiply_add
    upper_half: bool = False
    """Whether the sums below the diagonal may be left out."""


def is_plain(factor: Expr) -> bool:
    return factor.op == "load" and factor.args[0].lo >= 0 and factor.args[0].hi < factor.data.size


def is_contiguous(factor: Expr, along: Expr) -> bool:
    return is_plain(factor) and stride_in(factor.args[0], along) == 1


def find_product(variables: Variables, nodes: list[Expr]) -> Product | None:
    folds = folds_in(nodes)
    if len(folds) != 1 or len(folds[0].args) != 2 or len(variables) < 2:
        return None
    whole, column = folds[0], variables[-1]
    initial, term = whole.args
    combiner = whole.data.combiner
    if term.op != "mul" or initial.free or not combiner.identity or combiner.function.results[0].op != "add":
        return None
    left, right = term.args if column in term.args[1].free else term.args[::-1]
    rows = [each for each in variables if each in left.free - right.free]
    columns = [each for each in variables if each in right.free - left.free]
    if not rows or column not in columns or term.type.bytes < 4:
        return None
    if extent(column) < 4 and min(extent_of(rows), max(map(extent, columns))) < LEAST_TURNED:
        return None
    if extent_of(variables) * extent_of(whole.data.variables) < LEAST_PRODUCTS:
        return None
    if extent_of(rows) < 4 and not is_contiguous(right, column):
        return None
    row = rows[-1] if extent(rows[-1]) >= 4 else max(rows, key=extent)
    return Product(whole, left, right, row, column, whole.data.variables)


def few_rows(variables: Variables, nodes: list[Expr]) -> Expr | None:
    """The variable, if any, over a few rows that each meet all long rows of a matrix, as in `x @ w.T`."""
    folds = folds_in(nodes)
    if len(folds) != 1 or len(variables) < 2 or folds[0].args[-1].op != "mul":
        return None
    along, factors = folds[0].data.variables[-1], folds[0].args[-1].args
    loads = [each for each in walk(factors) if each.op == "load" and along in each.free]
    if extent(along) < 128 or any(stride_in(each.args[0], along) != 1 for each in loads):
        return None
    one_sided = factors[0].free ^ factors[1].free
    return next((e for e in variables[-2:] if e in one_sided and extent(e) <= FEW_ROWS), None)


def with_small_factor_packed(product: Product, lanes: int) -> Product:
    """With rows and columns exchanged, where that packs a small factor in place of a large one.

    Packing across the grain takes about half a cycle an element, and the results are then stored singly.
    """
    rows, depth, along = extent(product.row), extent_of(product.depth), product.depth[-1]
    if not is_contiguous(product.right, along) or product.left.free - product.right.free != {product.row}:
        return product
    idle_lanes = -rows % lanes / lanes / 2
    if idle_lanes + 8 * rows / depth >= 0.5 or extent(product.column) < 4 * rows:
        return product
    return replace(product, left=product.right, right=product.left, row=product.column, column=product.row)


def is_symmetric(product: Product) -> bool:
    """Whether it multiplies a large matrix by its own transpose."""
    row, column = product.row, product.column
    if extent(row) != extent(column) or min(extent(row), extent_of(product.depth)) < LEAST_SYMMETRIC:
        return False
    return substitute([product.left], {row: column})[0] is product.right


def with_long_columns(
    product: Product, variables: Variables, roots: Roots, lanes: int
) -> tuple[Product, Variables, Roots]:
    """Joins the last two dimensions of the right factor, where the last alone would leave lanes idle.

    Failing that, a very short one gives way to the longest.
    """
    outer, column = variables[-2:]
    if -extent(column) % (2 * lanes) * 8 <= extent(column):
        return product, variables, roots
    around = rewrite(roots, lambda old, new: old.args[0] if old is product.sum else new)
    if outer in product.left.free or len(merge((outer, column), around)[0]) > 1:
        longest = max((e for e in variables if e in product.right.free - product.left.free), key=extent)
        return replace(product, column=longest) if extent(column) < 4 else product, variables, roots
    whole = counter("c", extent(outer) * extent(column))
    values = {outer: whole // extent(column), column: whole % extent(column)}
    total, right, *rest = substitute([product.sum, product.right, *roots], values)
    return replace(product, sum=total, right=right, column=whole), (*variables[:-2], whole), tuple(rest)


_HIGH_HALF = 0xFFFF0000
_PAIR_SUM = Function.of(
    [Type.I32] * 2, lambda a, b: [(a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)]
)


def _add_halves(total: Expr, a: Expr, b: Expr) -> list[Expr]:
    for halves in (a & _HIGH_HALF, b & _HIGH_HALF), (a << 16, b << 16):
        total = _multiply_add(total, *(bitcast(each, Type.F32) for each in halves))
    return [total]


_ADD_HALVES = Function.of([Type.F32, Type.U32, Type.U32], _add_halves)


def _is_bf16(value: Expr) -> bool:
    """Whether the low half of its 32 bits is known to be zero."""
    known: set[Expr] = set()
    for each in walk([value]):
        if (
            (each.op in ("bitcast", "select") and known.issuperset(each.args[-2:]))
            or (each.op == "and" and not known.isdisjoint(each.args))
            or (each.op == "shl" and each.args[1].lo >= 16)
            or (each.op == "const" and not each.data & 0xFFFF)
        ):
            known.add(each)
    return value in known


def in_pairs(product: Product, machine: Machine) -> Product:
    """Numbers of up to 16 bits go two to a lane, where one instruction multiplies and adds both."""
    factors, target = (product.left, product.right), machine.target
    if extent(product.depth[-1]) < 16:
        return product
    narrow = all(e.type is Type.I32 and Type.I16.lo <= e.lo and e.hi <= Type.I16.hi for e in factors)
    if narrow and shortcut_for("pair_sum", target):
        return _paired(product, factors, lambda total, a, b: total + shortcut("pair_sum", _PAIR_SUM, a, b))
    halves = all(e.type is Type.F32 and _is_bf16(e) for e in factors)
    if halves and machine.flushes_subnormals and shortcut_for("add_halves", target):  # which always flushes
        bits = tuple(bitcast(each, Type.U32) >> 16 for each in factors)
        return _paired(product, bits, partial(shortcut, "add_halves", _ADD_HALVES))
    return product


def _paired(product: Product, factors: Roots, multiply_add: Callable[[Expr, Expr, Expr], Expr]) -> Product:
    *outer, last = product.depth
    step = counter("k", -(-extent(last) // 2))
    lows, highs = (substitute(factors, {last: 2 * step + n}) for n in (0, 1))
    left, right = (
        low & 0xFFFF | select(2 * step + 1 < extent(last), high, 0) << 16 for low, high in zip(lows, highs)
    )
    return replace(product, left=left, right=right, depth=(*outer, step), multiply_add=multiply_add)

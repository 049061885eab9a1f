"""Finds the matrix product in a map, and changes its form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from hloom.loops import prim
from hloom.loops.build import is_term, term
from hloom.loops.functions import rewrite, substitute
from hloom.loops.index import stride_in
from hloom.loops.nodes import Expr, counter
from hloom.loops.program import Map
from hloom.loops.spaces import Roots, Variables, extent, fuse, merge
from hloom.records import record


def multiply_add(total: Expr, a: Expr, b: Expr) -> Expr:
    return total + term(a * b)


def _multiply_then_add(total: Expr, a: Expr, b: Expr) -> Expr:
    return total + a * b


@record
class Product:
    """`sum` adds left * right over `depth`. Only `left` varies with `row`, and only `right` with `column`."""

    sum: Expr
    left: Expr
    right: Expr
    row: Expr
    column: Expr
    depth: Variables
    multiply_add: Callable[[Expr, Expr, Expr], Expr] = multiply_add
    upper_half: bool = False
    """Whether the sums below the diagonal may be left out."""

    def rows(self, variables: Variables) -> list[Expr]:
        """Those that only the left factor varies with."""
        return [each for each in variables if each in self.left.free and each not in self.right.free]

    def columns(self, variables: Variables) -> list[Expr]:
        return [each for each in variables if each in self.right.free and each not in self.left.free]


def is_plain(factor: Expr) -> bool:
    return factor.op is prim.LOAD and factor.args[0].lo >= 0 and factor.args[0].hi < factor.buffer.size


def is_contiguous(factor: Expr, along: Expr) -> bool:
    return is_plain(factor) and stride_in(factor.args[0], along) == 1


def sums_products(whole: Expr) -> bool:
    """Whether each total of the fold is a sum of products."""
    combiner, count = whole.folding.combiner, len(whole.initial)
    if not combiner.identity or any(each.free for each in whole.initial):
        return False
    names, results = combiner.function.parameters, combiner.function.results
    adds = (e.op is prim.ADD and set(e.args) == set(names[n::count]) for n, e in enumerate(results))
    return all(adds) and all(each.op is prim.MUL for each in whole.elements)


def factors_of(whole: Expr) -> tuple[Expr, ...] | None:
    """Of a fold that is one sum of products."""
    return whole.args[1].args if len(whole.args) == 2 and sums_products(whole) else None


def with_totals(values: Sequence[Expr], whole: Expr, roots: Sequence[Expr]) -> Roots:
    """The roots with these values in place of the fold's totals."""
    return rewrite(
        roots, lambda old, new: values[old.which] if old.op is prim.RESULT and old.args[0] is whole else new
    )


def as_product(step: Map) -> Product | None:
    """With the last variable as its column, and the last that can be as its row."""
    variables, folds = step.variables, step.folds
    if len(folds) != 1 or len(variables) < 2 or not factors_of(folds[0]):
        return None
    whole, column, element = folds[0], variables[-1], folds[0].args[1]
    left, right = element.args if column in element.args[1].free else element.args[::-1]
    rows = [each for each in variables if each in left.free - right.free]
    if not rows or column not in right.free - left.free:
        return None
    add = multiply_add if is_term(element) else _multiply_then_add
    return Product(whole, left, right, rows[-1], column, whole.folding.variables, add)


def with_rows_joined(product: Product, step: Map, count: int) -> tuple[Product, Map]:
    """With so many of the last variables that only the left factor has as one row."""
    joined = tuple(product.rows(step.variables)[-count:])
    whole, values = fuse(joined)
    total, left, *rest = substitute([product.sum, product.left, *step.expressions], values)
    variables = tuple(whole if e is joined[-1] else e for e in step.variables if e not in joined[:-1])
    return replace(product, sum=total, left=left, row=whole), step.rebuilt(rest, variables)


def with_columns_joined(product: Product, step: Map) -> tuple[Product, Map] | None:
    """With the last two variables as one column, if all but the right factor takes them as one."""
    (outer, column), roots = step.variables[-2:], step.expressions
    around = rewrite(roots, lambda old, new: old.args[0] if old is product.sum else new)
    if outer in product.left.free or len(merge((outer, column), around)[0]) > 1:
        return None
    whole = counter("c", extent(outer) * extent(column))
    values = {outer: whole // extent(column), column: whole % extent(column)}
    total, right, *rest = substitute([product.sum, product.right, *roots], values)
    joined = step.rebuilt(rest, (*step.variables[:-2], whole))
    return replace(product, sum=total, right=right, column=whole), joined

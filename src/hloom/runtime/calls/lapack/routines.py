"""What each target does to one matrix. Buffers are in jaxlib's order, and arguments in LAPACK's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from hloom.backend.artifact import ExternalCall
from hloom.ir import ElementType
from hloom.ops import CustomCall
from hloom.runtime.calls.externals import External
from hloom.runtime.calls.lapack import own_recipes as own
from hloom.runtime.calls.lapack.own_recipes import Matrix
from hloom.runtime.calls.lapack.recipe import PREFIXES, Recipe, Ref, Work
from hloom.runtime.workers import Workers

INT = ElementType.S32


def lapack_external(call: ExternalCall, op: CustomCall, workers: Workers) -> External | None:
    target = op.custom_call_target
    routine: Callable[[Recipe], None]
    if target == "tridiagonal_solve_perturbed_ffi" and call.operands and call.operands[0].type in _REAL:
        type, routine = call.operands[0].type, _perturbed_tridiagonal_solve
    elif target in _TARGETS:
        type, routine = _TARGETS[target]
    else:
        return None
    recipe = Recipe(call, target, op.backend_config, type, workers)
    routine(recipe)
    return recipe.finish()


def _lead(rows: int) -> int:
    return max(rows, 1)


def _info(p: Recipe) -> Ref:
    return p.result(type=INT)


def _work(p: Recipe, least: int, reals: int) -> list[Work | Ref]:
    """The workspace, and after it the real one that only the complex routines take."""
    work = Work(p.type, least)
    return [work, p.scratch(p.countable(reals), p.type.real)] if p.type.is_complex else [work]


def _getrf(p: Recipe) -> None:
    m, n = p.dims(0, 2)
    a = p.updated(m, n)
    p.call("getrf", m, n, a, _lead(m), p.result(min(m, n), type=INT), _info(p))
    p.spread_nan_pivot(a, m, n)


def _potrf(p: Recipe) -> None:
    _, n = p.dims(0, 2)
    a, info = p.updated(n, n), _info(p)
    p.call("potrf", p.letter("uplo", "LU"), n, a, _lead(n), info)
    p.fail_at_nan_pivot(a, n, info)


def _trsm(p: Recipe) -> None:
    m, n = p.dims(1, 2)
    side = p.letter("side", "LR")
    k, sides = (m, n) if side == "L" else (n, m)
    a, b, x = p.operand(k, k), p.operand(m, n), p.result(m, n)
    uplo, trans, diag = modes = p.letter("uplo", "LU"), p.letter("trans_x", "NTC"), p.letter("diag", "NU")
    is_own = side + trans == "RN" and not p.has_more_operands and own.suits_solve(p, m, n)
    alpha = (
        p.operand(batched=False) if p.has_more_operands else p.constant(1, p.type)
    )  # older exports pass it
    counts = p.share_sides(sides, k)
    if len(counts) > 1:
        stride = counts[0] * (m if side == "L" else 1) * p.type.bytes
        a, b, x = replace(a, stride=0), replace(b, stride=stride), replace(x, stride=stride)
    if is_own:
        own.trsm(p, a, b, x, m, n, counts[0], uplo == "U", diag == "U")
        return
    size = (m, p.one_each(counts)) if side == "L" else (p.one_each(counts), n)
    if len(counts) > 1:
        p.call("lacpy", "G", *size, b, m, x, m)
    else:
        p.copy(b, x)
    p.call("trsm", side, *modes, *size, alpha, a, _lead(k), x, _lead(m))


def _geqrf(p: Recipe) -> None:
    m, n = p.dims(0, 2)
    a, taus = p.updated(m, n), p.result(min(m, n))
    if own.suits_qr(p, m, n):
        own.geqrf(p, Matrix.dense(a, m, n), taus)
    else:
        p.call("geqrf", m, n, a, _lead(m), taus, Work(p.type, n), p.scratch(1, p.integer))


def _geqp3(p: Recipe) -> None:
    m, n = p.dims(0, 2)
    a, pivots, taus = p.updated(m, n), p.updated(n, type=INT), p.result(min(m, n))
    p.call("geqp3", m, n, a, _lead(m), pivots, taus, *_work(p, 3 * n + 1, 2 * n), p.scratch(1, p.integer))


def _orgqr(name: str, p: Recipe) -> None:
    (m, n), (k,) = p.dims(0, 2), p.dims(1, 1)
    p.require(m >= n >= k, f"rows ({m}), columns ({n}) and reflectors ({k}) must not increase")
    a, taus = p.updated(m, n), p.operand(k)
    if own.suits_qr(p, m, n):
        own.orgqr(p, Matrix.dense(a, m, n), taus)
    else:
        p.call(name, m, n, k, a, _lead(m), taus, Work(p.type, n), p.scratch(1, p.integer))


def _ormqr(name: str, p: Recipe) -> None:
    (_, columns), (k,), (m, n) = p.dims(0, 2), p.dims(1, 1), p.dims(2, 2)
    side, rows = ("L", m) if p.number("left") else ("R", n)
    p.require(k <= min(rows, columns), f"{k} reflectors do not fit in {rows} rows and {columns} columns")
    transpose = ("C" if p.type.is_complex else "T") if p.number("transpose") else "N"
    # The routine writes to the reflectors for a moment, and an operand may be shared or read-only.
    a, taus, c = p.copy(p.operand(rows, columns)), p.operand(k), p.updated(m, n)
    work, info = Work(p.type, n if side == "L" else m), p.scratch(1, p.integer)
    p.call(name, side, transpose, m, n, k, a, _lead(rows), taus, c, _lead(m), work, info)


def _svd(name: str, p: Recipe) -> None:
    m, n = p.dims(0, 2)
    mode, small, large = p.letter("mode", "ASN"), min(m, n), max(m, n)
    a, s = p.updated(m, n), p.result(small, type=p.type.real)
    u_columns, vt_rows = (m, n) if mode == "A" else (small, small)
    u = p.unused_result() if mode == "N" else p.result(m, u_columns)
    vt = p.unused_result() if mode == "N" else p.result(vt_rows, n)
    info = _info(p)
    p.stop_unless_finite(a, info)
    shared = m, n, a, _lead(m), s, u, _lead(m), vt, _lead(vt_rows)
    if name == "gesvd":
        # Only a matrix that is nearly square is reduced as it stands, which takes a vector of its long side.
        least = 5 * small if large >= 2 * small and mode != "A" else max(3 * small + large, 5 * small)
        p.call(name, mode, mode, *shared, *_work(p, least, 5 * small), info)
    elif own.suits(p, m, n) and own.suits(p, large, max(u_columns, vt_rows)):
        vectors = [] if mode == "N" else [Matrix.dense(u, m, u_columns), Matrix.dense(vt, vt_rows, n)]
        own.gesdd(p, Matrix.dense(a, m, n), s, info, _is_oblong(small, large, p.type.is_complex), *vectors)
    else:
        work = _work(p, *_gesdd_needs(mode, small, large, p.type.is_complex))
        p.call(name, mode, *shared, *work, p.scratch(8 * small, p.integer), info)


def _is_oblong(small: int, large: int, is_complex: bool) -> bool:
    """Whether `gesdd` first cuts the matrix to a square by QR."""
    return large >= (17 * small // 9 if is_complex else 11 * small // 6)


def _gesdd_needs(mode: str, small: int, large: int, is_complex: bool) -> tuple[int, int]:
    """Of the workspace and of the real one."""
    is_oblong = _is_oblong(small, large, is_complex)
    side = large if mode == "A" or not is_oblong else small
    if mode == "N":
        return 3 * small + max(side, 7 * small), 7 * small
    square = small * small * is_oblong
    if is_complex:
        return square + 2 * small + side, small * max(5 * small + 7, 2 * large + 2 * small + 1)
    return square + 3 * small + max(side, small * (3 * small + 4)), 0


def _syevd(name: str, p: Recipe) -> None:
    _, n = p.dims(0, 2)
    mode, a, values = p.letter("mode", "NV"), p.updated(n, n), p.result(n, type=p.type.real)
    v = n if mode == "V" else 0
    if own.suits(p, n, n) and n > 1:
        own.syevd(p, Matrix.dense(a, n, n), values, _info(p), p.letter("uplo", "LU") == "L", mode == "V")
        return
    if p.type.is_complex:
        work = [Work(p.type, 1 + n + v + v * v), Work(p.type.real, 1 + n + 4 * v + 2 * v * v)]
    else:
        work = [Work(p.type, 1 + 2 * n + 4 * v + 2 * v * v)]
    work.append(Work(p.integer, 3 + 5 * v))
    p.call(name, mode, p.letter("uplo", "LU"), n, a, _lead(n), values, *work, _info(p))


def _eigenvalues(p: Recipe, n: int) -> list[Ref]:
    """The real routines give real and imaginary parts apart."""
    return [p.result(n) for _ in range(1 if p.type.is_complex else 2)]


def _geev(p: Recipe) -> None:
    _, n = p.dims(0, 2)
    jobs = p.letter("compute_left", "NV"), p.letter("compute_right", "NV")
    a, values = p.copy(p.operand(n, n)), _eigenvalues(p, n)
    complex_type = ElementType.C64 if p.type.real is ElementType.F32 else ElementType.C128
    vectors = [p.result(n, n, type=complex_type) for _ in jobs]
    packed = vectors if p.type.is_complex else [p.scratch(n * n * (job == "V")) for job in jobs]
    info, lead = _info(p), _lead(n)
    p.stop_unless_finite(a, info)
    work = _work(p, 4 * n, 2 * n)
    p.call("geev", *jobs, n, a, lead, *values, packed[0], lead, packed[1], lead, *work, info)
    for job, target, source in zip(jobs, vectors, packed):
        if job == "V" and not p.type.is_complex:
            p.unpack_eigenvectors(target, source, values[1])


def _gees(p: Recipe) -> None:
    _, n = p.dims(0, 2)
    a, vectors, values, selected = p.updated(n, n), p.result(n, n), _eigenvalues(p, n), p.result(type=INT)
    modes, info, lead = (p.letter("mode", "NV"), p.letter("sort", "N")), _info(p), _lead(n)
    work, unused = _work(p, 3 * n, n), p.scratch(n, p.integer)
    p.stop_unless_finite(a, info)
    p.call("gees", *modes, unused, n, a, lead, selected, *values, vectors, lead, *work, unused, info)


def _gehrd(p: Recipe) -> None:
    _, n = p.dims(0, 2)
    low, high = p.number("low"), p.number("high")
    p.require(
        1 <= low <= _lead(n) and min(low, n) <= high <= n, f"low {low} and high {high} must lie in 1..{n}"
    )
    a, taus = p.updated(n, n), p.result(max(n - 1, 0))
    p.call("gehrd", n, low, high, a, _lead(n), taus, Work(p.type, n), _info(p))


def _sytrd(name: str, p: Recipe) -> None:
    _, n = p.dims(0, 2)
    a, below = p.updated(n, n), max(n - 1, 0)
    d, e, taus = p.result(n, type=p.type.real), p.result(below, type=p.type.real), p.result(below)
    p.call(name, p.letter("uplo", "LU"), n, a, _lead(n), d, e, taus, Work(p.type, 1), _info(p))


def _gtsv(p: Recipe) -> None:
    n, k = p.dims(3, 2)
    lower, diagonal, upper, b = p.updated(n), p.updated(n), p.updated(n), p.updated(n, k)
    p.call("gtsv", n, k, lower.skip(1), diagonal, upper, b, _lead(n), _info(p))


def _perturbed_tridiagonal_solve(p: Recipe) -> None:
    n, k = p.dims(3, 2)
    lower, diagonal, upper = (p.copy(p.operand(n)) for _ in range(3))
    b, zero, info = p.updated(n, k), p.constant(0, p.type), p.scratch(1, p.integer)
    second_upper, pivots, tolerance = p.scratch(n), p.scratch(n, p.integer), p.copy(zero)
    p.call("lagtf", n, diagonal, zero, upper, lower.skip(1), zero, second_upper, pivots, info)
    factors = diagonal, upper, lower.skip(1), second_upper, pivots
    for column in range(k):
        p.call("lagts", -1, n, *factors, b.skip(column * n), tolerance, info)


_REAL = (ElementType.F32, ElementType.F64)


def _routines(type: ElementType) -> dict[str, Callable[[Recipe], None]]:
    orthogonal, symmetric = ("un", "he") if type.is_complex else ("or", "sy")
    named: dict[str, Callable[[str, Recipe], None]] = {
        "gesdd": _svd,
        "gesvd": _svd,
        f"{orthogonal}gqr": _orgqr,
        f"{orthogonal}mqr": _ormqr,
        f"{symmetric}evd": _syevd,
        f"{symmetric}trd": _sytrd,
    }
    return {
        "gees": _gees,
        "geev": _geev,
        "gehrd": _gehrd,
        "geqp3": _geqp3,
        "geqrf": _geqrf,
        "getrf": _getrf,
        "gtsv": _gtsv,
        "potrf": _potrf,
        "trsm": _trsm,
        **{name: partial(routine, name) for name, routine in named.items()},
    }


_TARGETS = {
    f"lapack_{prefix}{name}_ffi": (type, routine)
    for prefix, type in PREFIXES.items()
    for name, routine in _routines(type).items()
}

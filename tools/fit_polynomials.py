"""Fits the polynomials of the inline math functions, and writes lower/scalar/coefficients.py.

Run it with `python tools/fit_polynomials.py`; it needs mpmath. Each fit is minimax in the relative error of
the function that the polynomial serves, which is printed in units of the type's rounding error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp

mp.mp.dps = 70
OUTPUT = Path(__file__).parent.parent / "src/hloom/lower/scalar/coefficients.py"
PRECISION = {"F32": 24, "F64": 53}
POINTS = 400
Real = Callable[[mp.mpf], mp.mpf]


@dataclass
class Fit:
    name: str
    meaning: str
    interval: tuple[float, float]
    terms: dict[str, int]
    target: Real
    """What the polynomial stands for."""
    weight: Real
    """The relative error of the result for each unit of error in the polynomial."""


def remez(xs, values, weights, terms):
    """The coefficients that make the largest weighted error on the grid least."""
    count = terms + 1
    rows = [[x**power for power in range(terms)] for x in xs]
    chosen = [(2 * n + 1) * len(xs) // (2 * count + 1) for n in range(count)]
    for _ in range(40):
        system = mp.matrix([[*rows[i], (-1) ** n / weights[i]] for n, i in enumerate(chosen)])
        *coefficients, level = mp.lu_solve(system, [values[i] for i in chosen])
        errors = [(mp.fdot(row, coefficients) - y) * w for row, y, w in zip(rows, values, weights)]
        peaks = [0]
        for i, error in enumerate(errors):
            if error * errors[peaks[-1]] < 0:
                peaks.append(i)
            elif abs(error) > abs(errors[peaks[-1]]):
                peaks[-1] = i
        while len(peaks) > count:
            peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
        if len(peaks) < count or max(map(abs, errors)) < 1.01 * abs(level):
            break
        chosen = peaks
    return coefficients


def solve(fit, terms, bits):
    """The rounded coefficients, and their error. Where that is sound, later ones make up for the rounding."""
    lo, hi = map(mp.mpf, fit.interval)
    xs = [lo + (hi - lo) * mp.sin(mp.pi * (n + 0.5) / (2 * POINTS)) ** 2 for n in range(POINTS)]
    values, weights = [fit.target(x) for x in xs], [abs(fit.weight(x)) for x in xs]
    found, rest = [], []
    for power in range(terms):
        if power == 0 or (lo >= 0 and power < 6):
            rest = remez(xs, values, weights, terms - power)
        with mp.workprec(bits):
            found.append(+rest.pop(0))
        values = [(y - found[-1]) / x for x, y in zip(xs, values)]
        weights = [w * abs(x) for x, w in zip(xs, weights)]
    return [float(each) for each in found], float(max(abs(y * w) for y, w in zip(values, weights)) * 2**bits)


def odd(name, function_name, limit, terms):
    """A fit of the form x + x**3 P(x**2), for x up to the limit."""
    function = getattr(mp, function_name)
    return Fit(
        name,
        f"{function_name}(x) = x + x**3 P(x**2)",
        (0, limit**2),
        terms,
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
    )


def odds(x):
    """The n for which tanh(x) = n / (n + 1)."""
    return mp.expm1(2 * x) / 2


def stirlings_rest(x):
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


DIGAMMA_ZERO = mp.findroot(mp.digamma, 1.46)
FITS = [
    Fit(
        "EXP",
        "exp(x) = 1 + x + x**2 P(x)",
        (-0.3467, 0.3467),
        {"F32": 5, "F64": 10},
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.expm1(x),
    ),
    Fit(
        "LOG",
        "log(1 + x) = x + x**2 P(x)",
        (-0.2929, 0.4143),
        {"F32": 8},
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / mp.log1p(x),
    ),
    Fit(
        "FAITHFUL_LOG",
        "log(1 + x) = x + x**2 P(x), with digits to spare",
        (-0.2929, 0.4143),
        {"F32": 10},
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / mp.log1p(x),
    ),
    Fit(
        "LOG_OF_FRACTION",
        "log(1 + x) = x + x**2 P(x), from 0 to 1",
        (0, 1),
        {"F32": 8, "F64": 20},
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / mp.log1p(x),
    ),
    odd("ATANH", "atanh", 0.1716, {"F64": 7}),
    Fit(
        "ATANH_TAIL",
        "atanh(x) = x + x**3 / 3 + x**5 P(x**2), to a thousandth of the rounding error",
        (0, 0.1716**2),
        {"F32": 3, "F64": 7},
        lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
        lambda z: 1000 * z**2,
    ),
    Fit(
        "TANH",
        "tanh(x) = n / (n + 1), where n = x + (x + x**2 P(x))**2",
        (0, 9),
        {"F32": 9},
        lambda x: (mp.sqrt(odds(x) - x) - x) / x**2,
        lambda x: 2 * x**2 * mp.sqrt(odds(x) - x) / (odds(x) * (odds(x) + 1)),
    ),
    odd("TANH_NEAR", "tanh", 0.1734, {"F64": 6}),
    odd("SINH", "sinh", 1, {"F32": 3, "F64": 7}),
    odd("SIN", "sin", 0.8, {"F32": 3, "F64": 6}),
    Fit(
        "COS",
        "cos(x) = 1 + x**2 P(x**2)",
        (0, 0.64),
        {"F32": 4, "F64": 7},
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
    ),
    odd("ASIN", "asin", 0.5, {"F32": 5, "F64": 12}),
    odd("ATAN", "atan", 1, {"F32": 8, "F64": 20}),
    Fit(
        "ERF",
        "erf(x) = x + x P(x**2)",
        (0, 1),
        {"F32": 7, "F64": 12},
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
    ),
    Fit(
        "ERF_TAIL",
        "erf(1 + x) = 1 - exp(P(x))",
        (0, 5),
        {"F32": 7, "F64": 18},
        lambda x: mp.log(mp.erfc(1 + x)),
        lambda x: mp.erfc(1 + x) / mp.erf(1 + x),
    ),
    Fit(
        "LGAMMA",
        "lgamma(2 + x) = (1 - euler) x + x**2 P(x)",
        (-0.5, 0.5),
        {"F32": 9, "F64": 19},
        lambda x: (mp.loggamma(2 + x) - (1 - mp.euler) * x) / x**2,
        lambda x: x**2 / mp.loggamma(2 + x),
    ),
    Fit(
        "STIRLING",
        "lgamma(1 / x) = (1 / x - 1/2) log(1 / x) - 1 / x + log(2 pi) / 2 + x P(x**2)",
        (0, 4.5**-2),
        {"F32": 2, "F64": 7},
        lambda z: stirlings_rest(z**-0.5) * z**-0.5,
        lambda z: z**0.5 / mp.loggamma(z**-0.5),
    ),
    Fit(
        "DIGAMMA",
        "digamma(7/4 + x) = (7/4 + x - its zero) P(x)",
        (-0.75, 0.75),
        {"F32": 13, "F64": 27},
        lambda x: mp.digamma(1.75 + x) / (1.75 + x - DIGAMMA_ZERO),
        lambda x: (1.75 + x - DIGAMMA_ZERO) / mp.digamma(1.75 + x),
    ),
    Fit(
        "DIGAMMA_TAIL",
        "digamma(1 / x) = log(1 / x) - x / 2 - x**2 P(x**2)",
        (0, 4.5**-2),
        {"F32": 2, "F64": 8},
        lambda z: (mp.log(z**-0.5) - z**0.5 / 2 - mp.digamma(z**-0.5)) / z,
        lambda z: z / mp.digamma(z**-0.5),
    ),
    Fit(
        "CBRT",
        "cbrt(x) = P(x), as a first guess",
        (0.35, 2.83),
        {"F32": 6, "F64": 6},
        mp.cbrt,
        lambda x: 1 / mp.cbrt(x),
    ),
]


def main():
    lines = [
        '"""Minimax polynomials P, lowest power first. Written by tools/fit_polynomials.py."""',
        "",
        "from hloom.loops.nodes import Type",
        "",
        "# fmt: off",
    ]
    for fit in FITS:
        lines += [f"# {fit.meaning}", f"{fit.name} = {{"]
        for type, terms in fit.terms.items():
            coefficients, error = solve(fit, terms, PRECISION[type])
            print(f"{fit.name:13}{type} {terms:3} terms {error:10.3g}")
            texts = [f"{each:.9g}," if type == "F32" else f"{each!r}," for each in coefficients]
            lines.append(f"    Type.{type}: (")
            lines += ["        " + " ".join(texts[n : n + 4]) for n in range(0, terms, 4)]
            lines.append("    ),")
        lines.append("}")
    OUTPUT.write_text("\n".join([*lines, "# fmt: on", ""]))


if __name__ == "__main__":
    main()

"""Programs drawn from a seed: short chains of steps from every family of ops, on random shapes and types.

A step takes a `Draw` and the abstract array so far. It returns a function from an array to an array, and
says in words what it chose.
"""

import math
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

TYPES = [*["float32"] * 8, "float64", "float64", "int32", "int32"]
TYPES += ["bfloat16", "float16", "int8", "uint8", "int16", "int64", "bool", "complex64", "complex128"]
MOST_ELEMENTS = 1 << 21
STEPS = {}


@dataclass
class Draw:
    rng: np.random.Generator
    arguments: list = field(default_factory=list)
    words: list = field(default_factory=list)
    given: tuple = ()
    """The arguments as the running program sees them."""

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def named(self, **choices):
        """One of the values, whose name describes the step."""
        self.words.append(name := self.pick(*choices))
        return choices[name]

    def note(self, **settings):
        self.words += [f"{name}={value}".replace(" ", "") for name, value in settings.items()]

    def axis(self, x):
        self.note(axis=(axis := int(self.rng.integers(x.ndim))))
        return axis

    def size(self, most):
        """Log-uniform, and often a power of two."""
        size = round(math.exp(self.rng.uniform(math.log(2), math.log(max(most, 2)))))
        return 1 << size.bit_length() - 1 if self.rng.random() < 0.4 else size

    def argument(self, array):
        """A function that gives it within the program."""
        self.arguments.append(array)
        return partial(lambda n: self.given[n], len(self.arguments) - 1)

    def array(self, shape, dtype):
        values = self.rng.standard_normal(shape, np.float32)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            values = values + 1j * self.rng.standard_normal(shape, np.float32)
        elif not jnp.issubdtype(dtype, jnp.floating):
            values = values > 1 if dtype == np.bool_ else (values * 20).astype(np.int64)
        return self.argument(np.asarray(values).astype(dtype))

    def indices(self, bound, *shape):
        return self.argument(self.rng.integers(0, bound, shape, dtype=np.int32))


def step(kinds="bifc", least_rank=1):
    def register(build):
        STEPS[build.__name__] = build, kinds, least_rank
        return build

    return register


def _kind(dtype):
    return {"V": "f", "u": "i"}.get(np.dtype(dtype).kind, np.dtype(dtype).kind)


def _with(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


@step("fc")
def function(d, x):
    common = {"exp": jnp.exp, "tanh": jnp.tanh, "sin": jnp.sin, "abs": jnp.abs, "square": jnp.square}
    common |= {"log": lambda x: jnp.log(abs(x) + 1), "root": lambda x: jnp.sqrt(x * x + 1)}
    real = {"erf": lax.erf, "gelu": jax.nn.gelu, "softplus": jax.nn.softplus, "round": jnp.round}
    real |= {"power": lambda x: (abs(x) + 1) ** x, "atan": jnp.arctan, "mod": lambda x: x % 0.7}
    return d.named(**common, **(real if _kind(x.dtype) == "f" else {}))


@step("i")
def integers(d, x):
    return d.named(
        hash=lambda x: (x * 37 ^ x >> 3) + 11,
        divide=lambda x: x // (x % 7 + 1),
        bits=lambda x: lax.population_count(x) + lax.clz(x),
    )


@step()
def binary(d, x):
    shape = tuple(d.pick(size, size, 1) for size in x.shape)
    other = d.array(shape, x.dtype)
    d.note(other=shape)
    combine = d.named(add=jnp.add, multiply=jnp.multiply, where=lambda a, b: jnp.where(a == b, a * b, a))
    return lambda x: combine(x, other())


@step("bif")
def convert(d, x):
    d.note(to=(dtype := d.pick(*TYPES)))
    return lambda x: (jnp.clip(x, 0, 100) if x.dtype != bool else x).astype(dtype)


@step(least_rank=2)
def transpose(d, x):
    d.note(order=(order := tuple(d.rng.permutation(x.ndim).tolist())))
    return lambda x: x.transpose(order)


@step()
def view(d, x):
    axis = d.axis(x)
    size = x.shape[axis]
    return d.named(
        reverse=lambda x: jnp.flip(x, axis),
        strided=lambda x: lax.slice_in_dim(x, 0, size, 2, axis),
        roll=lambda x: jnp.roll(x, size // 3, axis),
        pad=lambda x: jnp.pad(x, _with([(0, 0)] * x.ndim, axis, (2, 3))),
        reflect=lambda x: jnp.pad(x, _with([(0, 0)] * x.ndim, axis, (1, 1)), "reflect"),
        repeat=lambda x: jnp.repeat(x, 2, axis),
        join=lambda x: jnp.concatenate([x, x * x], axis),
        stack=lambda x: jnp.stack([x, x * x, x + x], axis + 1),
        reshape=lambda x: x.reshape(x.shape[::-1]),
    )


@step(least_rank=2)
def fields(d, x):
    """The rows as short records, whose fields are used one by one."""
    d.note(width=(width := min(d.pick(2, 3, 5, 6, 7, 9, 12, 17), x.size)))
    order = d.rng.permutation(width)
    run = d.named(
        restack=lambda x: jnp.stack([x[:, a] * x[:, b] for a, b in enumerate(order)], 1),
        permute=lambda x: x[:, order],
        update=lambda x: x.at[:, order[0]].set(x[:, order[-1]]),
        join=lambda x: jnp.concatenate([x[:, :1] * x, x[:, -2:]], 1),
    )
    return lambda x: run(x.ravel()[: x.size // width * width].reshape(-1, width))


@step()
def reduce(d, x):
    axis = d.axis(x)
    axes = tuple(sorted({axis, d.pick(axis, axis, 0, x.ndim - 1)}))
    d.note(axes=axes)
    common = {"sum": lambda x: x.sum(axes), "any": lambda x: (x == 3).any(axes)}
    common |= {"prod": lambda x: (1 + x / 4096 if _kind(x.dtype) in "fc" else x | 1).prod(axes)}
    real = {"max": lambda x: x.max(axes), "argmin": lambda x: x.argmin(axis), "var": lambda x: x.var(axes)}
    real |= {"range": lambda x: x.max(axes) == x.min(axes)}
    real |= {
        "larger": lambda x: lax.reduce(x, np.zeros((), x.dtype), lambda a, b: jnp.where(a > b, a, b), axes)
    }
    return d.named(**common, **({} if _kind(x.dtype) == "c" else real))


@step("f")
def normalise(d, x):
    return partial(d.named(softmax=jax.nn.softmax, standardize=jax.nn.standardize), axis=d.axis(x))


@step("ifc")
def scan(d, x):
    axis, reverse = d.axis(x), d.pick(False, False, True)
    d.note(reverse=reverse)
    scans = {
        "cumsum": lax.cumsum,
        "tree": lambda x, axis, reverse: lax.associative_scan(jnp.add, x, reverse, axis),
    }
    scans |= {} if _kind(x.dtype) == "c" else {"cummax": lax.cummax}
    scans |= {"cumlogsumexp": lax.cumlogsumexp} if _kind(x.dtype) == "f" else {}
    return partial(d.named(**scans), axis=axis, reverse=reverse)


@step("if")
def window(d, x):
    moving = {int(d.rng.integers(x.ndim)) for _ in range(2)}
    sizes = tuple(
        min(d.pick(2, 3, 3, 5, 7, 16, 50), n) if dim in moving else 1 for dim, n in enumerate(x.shape)
    )
    strides, padding = d.pick(sizes, (1,) * x.ndim), d.pick("SAME", "VALID")
    d.note(sizes=sizes, strides=strides, padding=padding)
    lowest = -np.inf if _kind(x.dtype) == "f" else np.iinfo(x.dtype).min
    start, combine = d.named(sum=(0, lax.add), max=(lowest, lax.max))

    def pool(x):
        return lax.reduce_window(x, np.array(start, x.dtype), combine, sizes, strides, padding)

    if _kind(x.dtype) == "f" and d.named(value=False, gradient=True):
        return jax.grad(lambda x: (pool(x) ** 2).sum())
    return pool


@step()
def gather(d, x):
    axis = d.axis(x)
    d.note(count=(count := d.size(2 * x.shape[axis])))
    if d.named(take=True, along=False):
        ids = d.indices(x.shape[axis], count)
        return lambda x: jnp.take(x, ids(), axis, mode="clip")
    ids = d.indices(x.shape[axis], *_with(x.shape, axis, count))
    return lambda x: jnp.take_along_axis(x, ids(), axis)


@step("ifc")
def scatter(d, x):
    axis = d.axis(x)
    d.note(into=(size := d.size(2 * x.shape[axis])))
    ids, combine = (
        d.indices(size, x.shape[axis]),
        d.pick("add", "set", "add" if _kind(x.dtype) == "c" else "max"),
    )
    d.words.append(combine)
    place = (slice(None),) * axis
    return lambda x: getattr(jnp.zeros(_with(x.shape, axis, size), x.dtype).at[(*place, ids())], combine)(x)


@step("if")
def sort(d, x):
    axis = d.axis(x)
    return d.named(
        sort=partial(jnp.sort, axis=axis),
        argsort=partial(jnp.argsort, axis=axis),
        smallest=lambda x: lax.slice_in_dim(jnp.argsort(x, axis), 0, min(x.shape[axis], 5), 1, axis),
        top_k=lambda x: lax.top_k(x, min(x.shape[-1], 5))[0],
        search=lambda x: jnp.searchsorted(jnp.arange(-50, 50).astype(x.dtype).sort(), x),
    )


@step("ifc")
def dot(d, x):
    axis = d.axis(x)
    d.note(columns=(columns := d.pick(1, d.size(min(256, 4 * x.shape[axis])))))
    weights = d.array((x.shape[axis], columns), x.dtype)
    return lambda x: jnp.tensordot(x, weights(), (axis, 0))


@step("f", least_rank=3)
def convolution(d, x):
    rank, stride = x.ndim - 2, d.pick(1, 1, 2)
    d.note(kernel=(shape := (d.size(32), x.shape[1], *[d.pick(1, 3, 5)] * rank)), stride=stride)
    kernel = d.array(shape, x.dtype)
    return lambda x: lax.conv(x, kernel(), (stride,) * rank, "SAME")


@step("fc")
def fourier(d, x):
    return partial(jnp.fft.fft, axis=d.axis(x))


@step("f", least_rank=2)
def algebra(d, x):
    d.note(side=(side := min(x.shape[-1], d.size(160))))
    factor = d.named(
        cholesky=jnp.linalg.cholesky,
        inverse=jnp.linalg.inv,
        eigenvalues=jnp.linalg.eigvalsh,
        root=lambda a: (lambda w, v: v * w[:, None] ** 0.5 @ v.mT)(*jnp.linalg.eigh(a)),
        qr=lambda a: jnp.linalg.qr(a)[0],
        pseudoinverse=jnp.linalg.pinv,
        tridiagonal=lambda a: lax.linalg.tridiagonal_solve(a[:, 0] / 4, a[:, -1] ** 2 + 9, a[:, 0] / 5, a),
    )

    def run(x):
        rows = x[..., :side].reshape(-1, side)[: x.size // side**2 + 1].astype("float32")
        return factor(rows[:, :, None] * rows[:, None] / side + jnp.eye(side, dtype="float32"))

    return run


@step("f", least_rank=2)
def network(d, x):
    """A recurrent one, whose inputs are the first elements."""
    d.note(width=(width := d.size(400)), batch=(batch := d.pick(1, 1, d.size(32))))
    weights = d.array((width, width), x.dtype)

    def run(w, x):
        rows = jnp.resize(x, (64, batch, width))
        return lax.scan(lambda state, row: (jnp.tanh(state @ w / width + row),) * 2, rows[0], rows)[1]

    run = jax.grad(lambda *a, run=run: (run(*a) ** 2).sum()) if d.named(value=False, gradient=True) else run
    return lambda x: run(weights(), x)


@step("f")
def random(d, x):
    sample = d.named(normal=jax.random.normal, uniform=jax.random.uniform)
    key = d.argument(np.array([0, 1], np.uint32))
    return lambda x: x + sample(key(), x.shape, x.dtype)


@step("f", least_rank=2)
def loop(d, x):
    def recurrence(x):
        return lax.scan(lambda state, row: (0.5 * state + jnp.tanh(row),) * 2, x[0], x)[1]

    def relaxation(x):
        return lax.fori_loop(0, 8, lambda _, x: 0.5 * (jnp.roll(x, 1, 0) + jnp.roll(x, -1, -1)), x)

    def rows(x):
        return lax.fori_loop(1, len(x), lambda i, x: x.at[i].add(0.5 * x[i - 1]), x)

    def branches(x):
        return lax.map(lambda row: lax.cond(row.ravel()[0] > 0, jnp.tanh, jnp.negative, row), x)

    run = d.named(recurrence=recurrence, relaxation=relaxation, rows=rows, branches=branches)
    return jax.grad(lambda x: (run(x) ** 2).sum()) if d.named(value=False, gradient=True) else run


def _shape(d):
    room, sizes = int(2 ** d.rng.uniform(15, 19.5)), []
    for _ in range(d.pick(0, 1, 1, 1, 2, 2, 3)):
        sizes.append(d.size(room // 2 if len(sizes) else room // 8))
        room //= sizes[-1]
    return tuple(d.rng.permutation([*sizes, max(room, 2)]).tolist())


def program(seed, families=()):
    """A function, its arguments and its description. Needs 64-bit types enabled."""
    d = Draw(np.random.default_rng(seed))
    x, chain, texts = jax.ShapeDtypeStruct(_shape(d), d.pick(*TYPES)), [], []
    d.array(x.shape, x.dtype)
    title = f"{x.dtype}{list(x.shape)}".replace(" ", "")

    def run(steps, *arguments):
        d.given, x = arguments, arguments[0]
        for each in steps:
            x = each(x)
        return x

    length = d.pick(1, 1, 2, 2, 3)
    for _ in range(50):
        build, kinds, least_rank = STEPS[name := d.pick(*(families or STEPS))]
        if len(chain) == length or _kind(x.dtype) not in kinds or x.ndim < least_rank:
            continue
        d.words, count = [name], len(d.arguments)
        steps = [*chain, build(d, x)]
        result = jax.eval_shape(partial(run, steps), *d.arguments)
        if result.size > MOST_ELEMENTS:
            del d.arguments[count:]
            continue
        x, chain = result, steps
        texts.append(" ".join(d.words))
    return partial(run, chain), d.arguments, " | ".join([title, *texts])

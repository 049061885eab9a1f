"""The attribute values of HLO text that have a syntax of their own, each reader beside its writer."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from hloom import limits
from hloom.errors import InvalidError
from hloom.formats.hlo import shardings
from hloom.formats.hlo.syntax import (
    bracketed,
    inside,
    pattern,
    read_integer,
    read_integers,
    read_string,
    write_string,
)
from hloom.ir import Array, Dims
from hloom.ir.sharding import Mesh, MeshAxis, Sharding
from hloom.ops import Window, WindowDim
from hloom.ops.accuracy import Accuracy
from hloom.ops.checks import listed
from hloom.ops.collectives import Groups

Aliasing = tuple[tuple[Dims, int, Dims], ...]

_LIST = r"\{([^{}]*+)\}"
_IOTA = r"\[([\d,]++)\](?:T\(([\d,]++)\))?"
_IOTA_GROUPS = pattern(rf"\[(\d++),(\d++)\]<={_IOTA}")
_MESH_GROUPS = pattern(rf"mesh\[([^\]]*+)\](?:,device_ids=\((?:{_IOTA}|([\d,]++))\))?(\{{.*\}})")
_DICTIONARY = pattern(bracketed(6))
_WINDOW_FIELD = r"(\w++)=([-\d_x]++)"
_WINDOW_FIELDS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("low", "high"),
    "lhs_dilate": ("base_dilation",),
    "rhs_dilate": ("window_dilation",),
    "rhs_reversal": ("reversed",),
}
_TOLERANCE = "{tolerance={atol=0,rtol=0,ulps=2}}"
_LABELS = ("bf", "oi", "bf")


def _items(text: str, item: str, example: str) -> list[Any]:
    """The groups of each match of `item` in a list in braces, which must hold nothing else."""
    found, body, position = [], inside(text), 0
    each = pattern(rf"[\s,]*+(?:{item})")
    while match := each.match(body, position):
        found.append(match.groups())
        position = match.end()
    if body[position:].strip():
        raise InvalidError(f"expected the form {example}")
    return found


def _columns(rows: Iterable[Dims], width: int) -> tuple[Dims, ...]:
    return tuple(zip(*rows)) or ((),) * width


def read_dims(text: str) -> Dims:
    limits.RANK.check(text.count(",") + 1)
    return read_integers(inside(text))


def read_dimension(text: str) -> int:
    dims = read_dims(text)
    if len(dims) != 1:
        raise InvalidError("expected one dimension")
    return dims[0]


def read_bool(text: str) -> bool:
    if text not in ("true", "false"):
        raise InvalidError("expected true or false")
    return text == "true"


def read_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InvalidError("expected a number") from None


def read_word(text: str) -> str:
    if not text.isidentifier() or len(text) > 80:
        raise InvalidError("expected a word")
    return text


def read_total_order(text: str) -> bool:
    if text not in ("FLOAT", "SIGNED", "UNSIGNED", "PARTIALORDER", "TOTALORDER"):
        raise InvalidError("expected FLOAT, SIGNED, UNSIGNED or TOTALORDER")
    return text == "TOTALORDER"


def read_accuracy(text: str) -> Accuracy | None:
    body = "".join(inside(text).lower().split())
    if body in ("mode=default", "mode=highest"):
        return Accuracy(highest=True) if body == "mode=highest" else None
    if not body.startswith("tolerance={"):
        raise InvalidError(f"expected {{mode=highest}} or the form {_TOLERANCE}")
    given = dict(_items(body.removeprefix("tolerance="), r"(atol|rtol|ulps)=([^,]++)", _TOLERANCE))
    atol, rtol = (read_float(given.get(name, "0")) for name in ("atol", "rtol"))
    ulps = read_integer(given.get("ulps", "0"))
    if not all(bound >= 0 for bound in (atol, rtol, ulps)):
        raise InvalidError("expected tolerances of zero or more")
    return Accuracy(atol, rtol, ulps)


def write_accuracy(accuracy: Accuracy) -> str:
    if accuracy.highest:
        return "{mode=highest}"
    atol, rtol = (repr(bound).removesuffix(".0") for bound in (accuracy.atol, accuracy.rtol))
    return f"{{tolerance={{atol={atol},rtol={rtol},ulps={accuracy.ulps}}}}}"


def read_config(text: str) -> str:
    return text if text.startswith("{") else read_string(text)


def write_config(config: str) -> str:
    """A dictionary stands bare, as XLA prints it, unless it could then be read as something else."""
    is_plain = config.isascii() and config.isprintable() and "/" not in config
    return (
        config
        if is_plain and config[:1] + config[-1:] == "{}" and _DICTIONARY.fullmatch(config)
        else write_string(config)
    )


def read_slice(text: str) -> tuple[Dims, ...]:
    ranges = _items(text, r"\[([^:\]]++):([^:\]]++)(?::([^:\]]++))?\]", "{[start:limit:stride], ...}")
    return _columns((tuple(read_integer(part or "1") for part in parts) for parts in ranges), 3)


def write_slice(ranges: tuple[Dims, ...]) -> str:
    parts = (f"[{start}:{limit}{f':{stride}' * (stride != 1)}]" for start, limit, stride in zip(*ranges))
    return f"{{{', '.join(parts)}}}"


def _read_grid(text: str) -> list[Dims]:
    """Reads `0_1x2_3`."""
    return [tuple(map(read_integer, part.split("_"))) for part in text.split("x")]


def _write_grid(rows: Iterable[Dims]) -> str:
    return "x".join("_".join(map(str, row)) for row in rows)


def read_padding(text: str) -> tuple[Dims, ...]:
    rows = _read_grid(text)
    if any(len(row) not in (2, 3) for row in rows):
        raise InvalidError("expected low_high or low_high_interior for each dimension, joined by x")
    return _columns(((*row, 0)[:3] for row in rows), 3)


def write_padding(padding: tuple[Dims, ...]) -> str:
    return _write_grid(zip(*(padding if any(padding[2]) else padding[:2])))


def read_window(text: str) -> Window:
    grids = {name: _read_grid(grid) for name, grid in _items(text, _WINDOW_FIELD, "{size=3x3 pad=1_1x1_1}")}
    dims: list[dict[str, Any]] = [{} for _ in grids.get("size", ())]
    for name, rows in grids.items():
        if name not in _WINDOW_FIELDS:
            raise InvalidError(f"expected only the fields {', '.join(_WINDOW_FIELDS)}")
        if [len(row) for row in rows] != [len(_WINDOW_FIELDS[name])] * len(dims):
            raise InvalidError(f"expected a value of {name} for each value of size")
        for dim, row in zip(dims, rows):
            dim.update(zip(_WINDOW_FIELDS[name], map(bool, row) if name == "rhs_reversal" else row))
    return tuple(WindowDim(**dim) for dim in dims)


def write_window(window: Window) -> str:
    parts = []
    for name, fields in _WINDOW_FIELDS.items():
        usual, *rows = (tuple(int(getattr(dim, f)) for f in fields) for dim in (WindowDim(-1), *window))
        if any(row != usual for row in rows):
            parts.append(f"{name}={_write_grid(rows)}")
    return f"{{{' '.join(parts)}}}"


def read_labels(text: str) -> tuple[Dims, ...]:
    parts = text.replace("->", "_").split("_")
    wanted = [letters + "0123456789"[: max(len(part) - 2, 0)] for letters, part in zip(_LABELS, parts)]
    if len(parts) != 3 or any(sorted(part) != sorted(labels) for part, labels in zip(parts, wanted)):
        raise InvalidError("expected the form b01f_01io->b01f, with each label once in each part")
    return tuple(tuple(map(part.index, labels)) for part, labels in zip(parts, wanted))


def write_labels(parts: tuple[Dims, ...]) -> str:
    labelled = (sorted(zip(dims, letters + "0123456789")) for dims, letters in zip(parts, _LABELS))
    return "{}_{}->{}".format(*("".join(label for _, label in part) for part in labelled))


def read_aliasing(text: str) -> Aliasing:
    pairs = _items(text, rf"{_LIST}\s*+:\s*+\(([^,]++),\s*+{_LIST}\s*+\)", "{{0}: (1, {}), ...}")
    return tuple(
        (read_integers(out), read_integer(number), read_integers(path)) for out, number, path in pairs
    )


def write_aliasing(aliasing: Aliasing) -> str:
    return f"{{{', '.join(f'{listed(out)}: ({number}, {listed(path)})' for out, number, path in aliasing)}}}"


class _CompactGroups(tuple[Dims, ...]):
    """Groups that remember the short form they were read from, which XLA takes as part of the program."""

    text: str


@lru_cache(maxsize=64)
def read_groups(text: str) -> Groups:
    if text.startswith("{"):
        return tuple(read_integers(group) for (group,) in _items(text, _LIST, "{{0,1},{2,3}}"))
    compact = shardings.compact(text)
    if found := _IOTA_GROUPS.fullmatch(compact):
        count, size = read_integer(found[1]), read_integer(found[2])
        grid = _read_iota(found[3], found[4])
        if count * size != grid.size:
            raise InvalidError(f"{grid.size} devices do not make {count} groups of {size}")
        grid = grid.reshape(count, size)
    elif found := _MESH_GROUPS.fullmatch(compact):
        devices = (
            tuple(_read_iota(found[2], found[3]).tolist()) if found[2] else read_integers(found[4] or "")
        )
        grid = _mesh_groups(Mesh(shardings.parse_mesh_axes(found[1]), devices), found[5])
    else:
        raise InvalidError("expected the form {{0,1},{2,3}}, [2,2]<=[4] or mesh['x'=2,'y'=2] {'y'}")
    groups = _CompactGroups(map(tuple, grid.tolist()))
    groups.text = " ".join(text.split())
    return groups


def write_groups(groups: Groups) -> str:
    return groups.text if isinstance(groups, _CompactGroups) else f"{{{','.join(map(listed, groups))}}}"


def _read_iota(dims_text: str, order_text: str | None) -> Array:
    dims = read_integers(dims_text)
    limits.RANK.check(len(dims))
    limits.DEVICES.check(math.prod(dims))
    order = read_integers(order_text) if order_text else range(len(dims))
    if 0 in dims or sorted(order) != list(range(len(dims))):
        raise InvalidError("expected positive sizes, and a permutation of their dimensions")
    return np.arange(math.prod(dims)).reshape(dims).transpose(order).ravel()


def _mesh_groups(mesh: Mesh, axes_text: str) -> Array:
    """A group holds the devices that differ only along the given axes."""
    axes = shardings.parse_axes(mesh, axes_text)
    Sharding(mesh, replicated=axes)  # checks that the axes are distinct parts of the mesh
    others = [axis for axis in mesh.parts(axes) if not any(_holds(used, axis) for used in axes)]
    order = np.argsort(mesh.position([*others, *axes]))
    devices: Array = np.array(sorted(mesh.devices) or range(mesh.size))[order]
    return devices.reshape(-1, math.prod(a.size for a in axes))


def _holds(whole: MeshAxis, part: MeshAxis) -> bool:
    return whole.name == part.name and whole.before <= part.before < whole.before * whole.size

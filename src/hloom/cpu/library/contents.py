"""What a library holds, as its callers see it: functions, fixed arguments and donated ones."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hloom.cpu.library.sizes import static_programs
from hloom.cpu.target import Target
from hloom.errors import InvalidError
from hloom.formats.hlo.sources import op_name
from hloom.ir import Array, Module, Shape
from hloom.options import Options
from hloom.records import record
from hloom.runtime.buffers import as_array, conform
from hloom.runtime.donation import Pairs, pairs_in

_PATH = r"\{([\d\s,]*)\}"
_PARAMETER = rf"\(\s*(\d+)\s*,\s*{_PATH}"


@record
class Function:
    name: str
    module: Module
    options: Options


@record
class Library:
    name: str
    target: Target
    functions: tuple[Function, ...]
    fixed: Mapping[int, Array]
    """Arguments that the library holds, by their position among the program's."""
    argument_paths: Sequence[str]
    result_paths: Sequence[str]

    @property
    def passed(self) -> list[int]:
        """The positions of the arguments that are left to the caller."""
        return [at for at in range(len(self.argument_paths)) if at not in self.fixed]


def library_of(
    name: str,
    module: Module,
    constants: Mapping[int, Any],
    sizes: Mapping[str, Sequence[int]],
    options: Options,
    target: Target,
) -> Library:
    paths, declared = _argument_paths(module), module.argument_shapes
    if not set(constants) <= set(range(len(paths))):
        raise InvalidError(f"constants go by position, and the program has {len(paths)} arguments")
    what = {at: f"the constant {paths[at][:200]}" for at in constants}
    shapes = {at: as_array(constants[at], declared[at], what[at])[1] for at in constants}
    functions = tuple(
        Function(name + ending, static, replace(options, donated=_donations(static, constants.keys())))
        for ending, static in static_programs(module, shapes, sizes).items()
    )
    due = functions[0].module.argument_shapes
    fixed = {at: conform(constants[at], due[at], what[at]) for at in sorted(constants)}
    results = module.result_paths or [""] * len(module.result_shapes)
    return Library(name, target, functions, fixed, paths, results)


def _argument_paths(module: Module) -> Sequence[str]:
    return module.argument_paths or [
        (op_name(parameter) or parameter.name) + "".join(f"[{n}]" for n in path)
        for parameter in module.entry.parameters
        for path in _leaf_paths(parameter.shape)
    ]


def _leaf_paths(shape: Shape) -> list[tuple[int, ...]]:
    if not shape.is_tuple:
        return [()]
    return [(n, *path) for n, element in enumerate(shape.elements) for path in _leaf_paths(element)]


def _donations(module: Module, fixed: Collection[int]) -> Pairs:
    """The pairs that the module's header states, if they fit, and a result for each donor that has none."""
    header, parameters = dict(module.verbatim), enumerate(module.entry.parameters)
    leaves = [(number, *path) for number, parameter in parameters for path in _leaf_paths(parameter.shape)]
    arguments = {path: at for at, path in enumerate(leaves) if at not in fixed}
    results = {path: at for at, path in enumerate(_leaf_paths(module.entry.root.shape))}
    given = [(shape.type, shape.size) for shape in module.argument_shapes]
    free = [(shape.type, shape.size) if shape.is_array else None for shape in module.result_shapes]
    pairs = []
    for result, *donor in re.findall(rf"{_PATH}\s*:\s*{_PARAMETER}", header.get("input_output_alias", "")):
        at, to = arguments.pop(_numbers(donor), None), results.get(_numbers([result]))
        if at is not None and to is not None and given[at] == free[to]:
            pairs.append((at, to))
            free[to] = None
    donors = {_numbers(donor) for donor in re.findall(_PARAMETER, header.get("buffer_donor", ""))}
    return (*pairs, *pairs_in(module, [at for path, at in arguments.items() if path in donors], given, free))


def _numbers(texts: Sequence[str]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,18}", " ".join(texts))))

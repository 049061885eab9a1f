"""Runs a mesh of devices in this process, on whole arrays."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hloom.analysis.combiners import identity
from hloom.backend.artifact import Report
from hloom.errors import InvalidError, UnsupportedError
from hloom.ir import Array, Module
from hloom.runtime.devices.collectives import UFUNCS
from hloom.runtime.devices.rendezvous import Rendezvous
from hloom.runtime.donation import Pairs, own_donated
from hloom.runtime.executable import Executable, Signature
from hloom.spmd import Partitioned, Spread


def whole_signature(partitioned: Partitioned) -> Signature:
    arguments, results = (
        tuple(s.shape for s in spreads) for spreads in (partitioned.arguments, partitioned.results)
    )
    return replace(Signature.of(partitioned.module), arguments=arguments, results=results)


def _view(array: Array, index: Sequence[slice]) -> Array:
    """Indexing would turn an array of rank 0 into a scalar."""
    return array[tuple(index)] if index else array


def padded(spread: Spread, part: Array) -> Array:
    """A device's tile, from the part of the whole array that it holds."""
    dims = spread.local.dims
    if part.shape == dims or not spread.shape.is_array:
        return part
    tile = np.zeros(dims, part.dtype)
    tile[tuple(map(slice, part.shape))] = part
    return tile


def unpadded(spread: Spread, partition: int, tile: Array) -> Array:
    return _view(tile, [slice(part.stop - part.start) for part in spread.index(partition)])


def share(spread: Spread, partition: int, part: Array) -> Array:
    """Of an unreduced array, the first device gets the value, and the others what adds nothing to it."""
    if not spread.part(partition):
        return part
    return np.full_like(part, identity(spread.sharding.reduction, spread.shape.type))


def holders(spread: Spread, partitions: int) -> list[int]:
    """One device for each tile, and for each part of an unreduced one; first parts first."""
    found: dict[tuple[int, ...], int] = {}
    for partition in range(partitions):
        found.setdefault(
            (spread.part(partition), *(part.start for part in spread.index(partition))), partition
        )
    return [found[key] for key in sorted(found)]


def assembled(
    spread: Spread, partitions: Sequence[int], part_of: Callable[[int], Array], into: Array | None = None
) -> Array:
    """The whole array, from what its `holders` have of it. NumPy copies no part that is in place already."""
    if len(partitions) == 1:
        return part_of(partitions[0])
    whole = np.empty(spread.shape.dims, spread.shape.type.dtype) if into is None else into
    for partition in partitions:
        place, part = _view(whole, spread.index(partition)), part_of(partition)
        place[...] = UFUNCS[spread.sharding.reduction](place, part) if spread.part(partition) else part
    return whole


class SpreadExecutable(Executable):
    """A program for several devices. What it reports of kernels and memory is for one of them."""

    def __init__(self, module: Module, partitioned: Partitioned, local: Executable) -> None:
        super().__init__(whole_signature(partitioned), lambda: module)
        self.partitioned, self._local = partitioned, local

    @property
    def report(self) -> Report:
        return self._local.report

    @property
    def temporary_bytes(self) -> int:
        return self._local.temporary_bytes

    def timings(self) -> list[tuple[int, int]]:
        return self._local.timings()


class MeshExecutable(SpreadExecutable):
    """Takes and returns whole arrays. All replicas get the same arguments; the first gives the results."""

    def __init__(self, module: Module, partitioned: Partitioned, local: Executable, donated: Pairs) -> None:
        super().__init__(module, partitioned, local)
        self._donors = {result: argument for argument, result in donated}

    def __call__(self, *arrays: Any) -> tuple[Array, ...]:
        partitioned, wholes = self.partitioned, self.check_arguments(arrays)
        partitions = range(partitioned.module.num_partitions)
        own_donated(wholes, self._donors.values())
        homes = {result: wholes[argument] for result, argument in self._donors.items()}
        tiles = [
            [
                padded(s, share(s, p, _view(whole, s.index(p))))
                for s, whole in zip(partitioned.arguments, wholes)
            ]
            for p in partitions
        ]
        results = self.on_devices(*tiles * partitioned.module.replica_count)

        def whole(number: int, spread: Spread) -> Array:
            parts = {p: unpadded(spread, p, results[p][number]) for p in holders(spread, len(partitions))}
            return assembled(spread, list(parts), parts.__getitem__, homes.get(number))

        return tuple(whole(*each) for each in enumerate(partitioned.results))

    def on_devices(self, *arguments: Sequence[Any]) -> list[tuple[Array, ...]]:
        """Runs the per-device program on each device's own arguments, and gives each device's results."""
        count = self.partitioned.devices
        if len(arguments) != count:
            raise InvalidError(
                f"{self.signature.name[:80]} runs on {count} devices, but got arguments for {len(arguments)}"
            )
        given = self._unshared(arguments) if self._donors else arguments
        rendezvous = Rendezvous()
        results: list[tuple[Array, ...]] = [()] * count

        def run(device: int) -> None:
            results[device] = self._local(*given[device])

        threads = [
            threading.Thread(
                target=partial(rendezvous.run_as, n, count, partial(run, n)),
                name=f"hloom device {n}",
                daemon=True,
            )
            for n in range(count)
        ]
        try:
            _start(threads)
            for thread in threads:  # the caller is no device, since it could not see a signal in a collective
                thread.join()
        except BaseException as error:  # a signal's handler may raise anything
            rendezvous.fail(0, error)
        if rendezvous.failures:
            raise rendezvous.failures[0]
        return results

    def _unshared(self, arguments: Sequence[Sequence[Any]]) -> Sequence[Sequence[Array]]:
        """No device may overwrite what another reads, such as a tile that both hold."""
        arrays = [array for own in arguments for array in self._local.check_arguments(own)]
        count = len(self.partitioned.arguments)
        firsts = range(0, len(arrays), count)
        own_donated(arrays, (first + donor for first in firsts for donor in self._donors.values()))
        return [arrays[first : first + count] for first in firsts]


def _start(threads: Sequence[threading.Thread]) -> None:
    try:
        for thread in threads:
            thread.start()
    except RuntimeError:
        message = f"this process cannot start a thread for each of {len(threads)} devices"
        raise UnsupportedError(message) from None

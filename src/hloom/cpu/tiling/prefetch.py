"""Prefetches the large arrays that a stage streams through."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hloom.cpu.schedule.costs import CACHE_BYTES
from hloom.cpu.schedule.prefetch import prefetch_streams, stream_of, with_hints
from hloom.cpu.tiling.stages import Stage
from hloom.loops.nodes import Buffer
from hloom.loops.statements import Nest, Prefetch

Hinted = dict[tuple[Nest, frozenset[Buffer]], Nest]
"""Nests with hints, by the plain nest and its large buffers, so that like kernels go on sharing one."""


def fetch_ahead(stage: Stage, hinted: Hinted) -> None:
    large = {buffer for buffer in stage.buffers if buffer.bytes > 2 * CACHE_BYTES} - stage.shrunk
    large -= _fetch_next_tile(stage, stage.streamed)
    for kernel in stage.kernels:
        if not large.isdisjoint(kernel.positions):
            nest, own = kernel.nest, frozenset(x for x in kernel.usage.positions if kernel.home(x) in large)
            if (nest, own) not in hinted:
                hinted[nest, own] = replace(nest, body=prefetch_streams(nest.body, own.__contains__))
            kernel.nest = hinted[nest, own]


def _fetch_next_tile(stage: Stage, buffers: Sequence[Buffer]) -> set[Buffer]:
    """Kernels that take turns would leave memory idle while one computes. So the busiest fetches for all."""
    streams = {kernel: store for kernel in stage.kernels if (store := stream_of(kernel.nest.body))}
    if not streams or sum(buffer.bytes for buffer in buffers) < 4 * CACHE_BYTES:
        return set()
    host = max(streams, key=lambda kernel: kernel.size * streams[kernel].buffer.size)
    size = streams[host].buffer.size
    alike, tile = [buffer for buffer in buffers if buffer.size == size], size // stage.grains * stage.tile
    if tile * sum(buffer.type.bytes for buffer in alike) > CACHE_BYTES // 4:
        return set()
    hints = [Prefetch(host.name_for(buffer), streams[host].position + tile, soon=False) for buffer in alike]
    host.nest = replace(host.nest, body=with_hints(host.nest.body, hints))
    return set(alike)

"""Ragged all-to-all, in terms of exchanges whose lengths both ends know."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from hloom.backend.artifact import ExternalCall
from hloom.errors import InvalidError
from hloom.ir import Array
from hloom.runtime.calls.externals import call_error

Swap = Callable[[Sequence[Array], Sequence[Array]], None]
"""Sends a vector to each member of the device's group, and fills one from each."""


def ragged_all_to_all(
    call: ExternalCall, members: int, swap: Swap, operands: list[Array], results: list[Array]
) -> None:
    """Only the sender knows where a slice lands, so that goes first."""
    (data, initial), (out,) = operands[:2], results
    starts, sizes, places, due = (x.astype(np.int64).reshape(members, -1) for x in operands[2:])
    _check_slices(call, "input_offsets and send_sizes", starts, sizes, len(data))
    told = np.empty((members, 2 * sizes.shape[1]), np.int64)
    swap([*np.hstack([places, sizes])], [*told])
    places, coming = np.hsplit(told, 2)
    if (coming != due).any():
        at = np.flatnonzero(coming != due)[0]
        raise call_error(
            call, InvalidError, f"recv_sizes[{at}] is {due.flat[at]}, but {coming.flat[at]} rows are sent"
        )
    _check_slices(call, "output_offsets and recv_sizes", places, due, len(out))
    sent = [np.concatenate([data[a : a + n] for a, n in zip(*own)]).ravel() for own in zip(starts, sizes)]
    received = [np.empty((own.sum(), *out.shape[1:]), out.dtype) for own in due]
    swap(sent, [part.ravel() for part in received])
    out[...] = initial
    for part, own_places, own_sizes in zip(received, places, due):
        for place, rows in zip(own_places, np.split(part, own_sizes.cumsum()[:-1])):
            out[place : place + len(rows)] = rows


def _check_slices(call: ExternalCall, what: str, starts: Array, sizes: Array, rows: int) -> None:
    for start, size in zip(starts.ravel().tolist(), sizes.ravel().tolist()):
        if size and not 0 <= start < start + size <= rows:
            raise call_error(
                call, InvalidError, f"{what} give {size} rows from row {start}, but the array has {rows}"
            )

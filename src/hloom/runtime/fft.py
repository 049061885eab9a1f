"""Fourier transforms, by SciPy."""

from __future__ import annotations

import numpy as np
import scipy.fft

from hloom.cpu.artifact import ExternalCall
from hloom.ir import Array
from hloom.ops import Fft
from hloom.runtime.externals import External, in_place_external

LEAST_SHARED = 1 << 15
"""Fewer elements do not repay waking threads."""
_TRANSFORMS = {
    "FFT": scipy.fft.fftn,
    "IFFT": scipy.fft.ifftn,
    "RFFT": scipy.fft.rfftn,
    "IRFFT": scipy.fft.irfftn,
}


def fft_external(call: ExternalCall, op: Fft, threads: int) -> External:
    transform, axes = _TRANSFORMS[op.fft_type], tuple(range(-len(op.fft_length), 0))

    if threads > 1:
        # SciPy's threads keep the floating-point mode of whoever starts them, which must not be a program's.
        scipy.fft.fft(np.zeros((16 * threads, 1024), np.complex64), workers=threads)

    def run(operands: list[Array], results: list[Array]) -> None:
        (operand,), (result,) = operands, results
        if operand.size and result.size:
            workers = threads if operand.size >= LEAST_SHARED else 1
            result[...] = transform(operand, op.fft_length, axes, workers=workers)
        else:
            result[...] = 0

    return in_place_external(call, run)

"""The native loop that runs a table of Fortran-style calls over a batch, and the calls that LAPACK lacks.

A table is an array of 64-bit words:

    batch size, scratch bytes, operand count, result count, task count, `Workers.share`,
    the functions that get and set BLAS's thread count (null to leave that alone), the steps, 0
    step:      function, whether it is a guard, argument count, then the arguments
    argument:  base, offset, stride

An argument is the address `bases[base] + offset + stride * matrix`, where the bases are null, the scratch,
the operands and the results. A guard that returns false ends the steps for that matrix. Each task takes
an equal run of the batch, and has scratch of its own.
"""

from __future__ import annotations

from hloom.backend.objects import Code, once
from hloom.backend.templates import template
from hloom.runtime.loader import load_ir
from hloom.runtime.status import OUT_OF_MEMORY

ABSOLUTE, SCRATCH, FIRST_BUFFER = 0, 1, 2
_MAX_ARGUMENTS = 16

_DRIVER = template(__file__, "driver.ll")
_BLAS_THREADS = template(__file__, "blas_threads.ll")
_RESIZE = template(__file__, "resize.ll")
_FOR_EACH_FLOAT = template(__file__, "floats.ll")


@once
def driver() -> Code:
    """Exports `run_table`, and the steps `copy`, `widen` and `narrow`, and others for each float type."""
    numbers = range(_MAX_ARGUMENTS)
    text = _DRIVER.substitute(
        max_arguments=_MAX_ARGUMENTS,
        unpack="\n  ".join(f"%a{i} = extractvalue [{_MAX_ARGUMENTS} x ptr] %all, {i}" for i in numbers),
        stack_bytes=32 << 10,
        SCRATCH=SCRATCH,
        FIRST_BUFFER=FIRST_BUFFER,
        OUT_OF_MEMORY=OUT_OF_MEMORY,
        arguments=", ".join(f"ptr %a{i}" for i in numbers),
    )
    text += _BLAS_THREADS.substitute()
    floats = {"f32": "float", "f64": "double"}
    text += "".join(_FOR_EACH_FLOAT.substitute(name=name, T=llvm) for name, llvm in floats.items())
    text += _RESIZE.substitute(name="widen", From="i32", To="i64", cast="sext")
    text += _RESIZE.substitute(name="narrow", From="i64", To="i32", cast="trunc")
    typed = [
        f"{step}_{name}" for step in ("finite", "fail_at_nan", "spread_nan", "unpack") for name in floats
    ]
    return load_ir(text, "run_table", "copy", "widen", "narrow", *typed)

"""Module-to-module passes. `optimize` runs them all, and gives the form that the lowering takes.

That form is still a valid module, in which:

- there are no calls, fusions, maps, copies, bitcasts, asynchronous pairs, annotations, batch norms,
  random bit generators, select-and-scatters or complex products;
- tuples are flat. They enter and leave loops, branches and barriers, and leave the entry and ops with several
  results, and are read only by one `get-tuple-element` for each index;
- layouts have no meaning, except on a custom call;
- the operands of an element-wise op have its dimensions, those of a reduction or scatter its combiner's
  types, and those of a product one type;
- a splat or empty constant is a broadcast scalar, and constants stand in the computation that uses them.
"""

from __future__ import annotations

from collections.abc import Callable

from hloom.ir import Module
from hloom.options import Options
from hloom.passes.control.accumulators import sink_accumulators
from hloom.passes.control.hoisting import hoist_invariants
from hloom.passes.control.inversion import guard_inner_loops
from hloom.passes.control.residuals import shrink_residuals
from hloom.passes.control.slp import bundle_scalars
from hloom.passes.expand.flatten import flatten
from hloom.passes.expand.inline import inline_calls, refuse_unsupported
from hloom.passes.expand.linalg.raising import raise_linear_algebra
from hloom.passes.layout.channels import sink_transposes
from hloom.passes.layout.products import prepare_products
from hloom.passes.simplify.dead_code import remove_dead_code
from hloom.passes.simplify.sweep import simplify
from hloom.passes.updates.densified import dissolve_updates
from hloom.passes.updates.in_place import sparse_updates

__all__ = ["PIPELINE", "optimize"]


def _inline(module: Module, options: Options) -> Module:
    refuse_unsupported(module)
    return inline_calls(module, keeps_formulas=True)


PIPELINE: tuple[tuple[str, Callable[[Module, Options], Module]], ...] = (
    ("inline", _inline),
    ("flatten", flatten),
    ("linear-algebra", raise_linear_algebra),
    ("simplify", simplify),
    ("residuals", shrink_residuals),
    ("dead-code", remove_dead_code),
    ("accumulators", sink_accumulators),
    ("sparse-updates", sparse_updates),
    ("dense-updates", dissolve_updates),
    ("bundles", bundle_scalars),
    ("products", prepare_products),
    ("channels", sink_transposes),
    ("hoist", hoist_invariants),
    ("inversion", guard_inner_loops),
    ("clean-up", remove_dead_code),
)


def optimize(module: Module, options: Options) -> Module:
    """For a verified module."""
    for _, run in PIPELINE:
        module = run(module, options)
    return module

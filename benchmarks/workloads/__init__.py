"""The programs that speed is measured on, written as their users write them in JAX."""

from workloads import (  # noqa: F401  (they register their programs)
    applied_dense,
    applied_indexed,
    applied_loops,
    clients,
    dense,
    indexed,
    loops,
    more_dense,
    more_indexed,
    more_loops,
)
from workloads.registry import WORKLOADS

__all__ = ["WORKLOADS"]

"""The GPU that code is made for, and where on it a kernel will run."""

from __future__ import annotations

from hloom.records import record

ARCHITECTURES = 75, 80, 90
"""PTX is made for the newest of these that a GPU has. Its driver compiles that for any later one."""
WARP = 32
SHARED_BYTES = 48 << 10
"""What every GPU gives a block without being asked."""
VECTOR_BYTES = 16
"""The widest access. Every buffer in device memory must be aligned to it."""
FULL = 1 << 17
"""About so many threads keep a large GPU's memory busy. No GPU is asked, so that all give the same bits."""


@record
class Device:
    architecture: int = 90
    flushes_subnormals: bool = False
    threads: int = 256
    """In a block."""
    resident: bool = False
    """Whether a kernel must be one block of exactly `threads`, to become a phase of a longer kernel."""

"""Up to what size a target wants linear algebra unrolled."""

from __future__ import annotations

from hloom.records import record


@record(kw_only=True)
class Limits:
    """In instructions for one matrix, unless they say otherwise."""

    has_lapack: bool
    """Whether the runtime can call LAPACK for what is larger. Otherwise that becomes loops."""
    least_batch: int
    """So many matrices, or right-hand sides, make a batch."""
    in_lanes: int
    """For a batch."""
    alone: int
    """For fewer matrices."""
    once: int
    """For fewer matrices outside any loop, if there is LAPACK."""
    round_in_lanes: int
    """For one round of Jacobi's method, on a batch..."""
    round_alone: int
    """...and on fewer matrices. Outside loops those go to LAPACK, if there is one."""
    tridiagonal_bytes: tuple[int, int]
    """The longest rows for the QR algorithm, without eigenvectors and with. LAPACK keeps small batches."""
    cached_bytes: int | None
    """These two take a batch in chunks, so that each thread's matrices stay within this size."""
    most_columns: int
    """A solve with more right-hand sides takes them as a batch."""

    def most_unrolled(self, count: int, in_loop: bool, is_jacobi: bool) -> int:
        if count >= self.least_batch:
            return self.round_in_lanes if is_jacobi else self.in_lanes
        if in_loop or not self.has_lapack:
            return self.round_alone if is_jacobi else self.alone
        return 0 if is_jacobi else self.once

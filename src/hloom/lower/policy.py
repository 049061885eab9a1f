"""The costs and sizes that a back end supplies to lowering."""

from __future__ import annotations

from hloom.passes.expand.linalg.limits import Limits
from hloom.records import record


@record(kw_only=True)
class Policy:
    """Costs are in arithmetic instructions for each element. Sizes are in elements unless named otherwise."""

    has_fma: bool
    """Whether the target fuses a multiplication and an addition."""
    precomputes: bool
    """Whether scalars that depend only on a loop's trip are computed before the loop, for all trips."""
    schedules_transforms: bool = False
    """Whether the back end takes `Fourier` steps. Otherwise each is expanded into maps."""
    linear_algebra: Limits
    """Which factorisations are unrolled, and whether the others may call LAPACK."""

    # Which arrays become scalar code.

    register_elements: int
    """Arrays up to this size do."""
    register_work: int
    """But no fold with more terms in all."""
    unrolled_in_registers: int
    """And none with more terms for each element."""
    least_vector_row: int | None
    """A small array with rows of this length is left to a kernel. None if no row is."""
    vectorizes_tiny_products: bool
    """Whether only scalars become scalar code where products of tiny matrices are the main work."""
    least_product: int
    """A `dot` is such a product if its result has this size..."""
    least_square: int
    """...and a `reduce`, if it makes so many results of so many terms each."""
    most_scalar_code: int
    """In a computation whose small arrays have more elements, only scalars become scalar code."""

    # Within scalar code.

    block_elements: int
    """A block ends after so many."""
    most_choices: int
    """A small array is indexed by a chain of selects if there are no more candidates than this."""
    long_function: int
    """An element-wise function of this cost is called, and not written out for each element."""

    # Whether a value is stored, or computed where it is read.

    storing: int
    """The cost of storing an element and loading it again..."""
    storing_uncached: int
    """...and the same for arrays of more than `cached_bytes`."""
    cached_bytes: int
    gathering: int
    """The cost of gathering single elements."""
    row_indices: int
    """How many times dearer the indices of gathered rows are to compute than other elements."""
    unhoisted_repeats: int
    """How often, at most, a kernel computes an element that it broadcasts."""
    least_framed_bytes: int | None = None
    """From this size, a value that is padded is written within its border, which takes steps of its own."""
    sharing_rows: int = 1
    """So many rows of a `dot` share each element of a large matrix, which is then computed only once."""
    most_shared: int = 0
    """That holds for elements that cost no more than this."""
    most_depth: int
    """The longest chain of ops in a kernel."""
    spare_depth: int
    """A kernel may be so much deeper, if it then needs nothing more stored."""
    most_weight: int
    """The cost at which a kernel takes no more ops."""
    most_uses: int
    """A value that is read in more places is stored."""
    least_fused_fold: int
    """A long fold with fewer results has its own kernel."""
    most_chained: int
    """How many scatters share a loop."""
    most_stacked: int
    """A concatenation of up to so many layers is computed by selects..."""
    most_shuffled: int
    """...as is one of up to so many operands, if it has no more than this size."""
    most_fields: int = 0
    """Pieces that are no wider than `most_stacked` are written by one loop, if a row has at most so many."""
    least_slab_bytes: int
    """A contiguous dynamic slice of this size is always read where it lies."""

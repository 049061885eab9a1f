"""The threads that a back end lends to external calls."""

from __future__ import annotations

from hloom.records import record


@record
class Workers:
    count: int
    share: int
    """The address of `void share(struct Job *job, int64_t count)`, which returns when all tasks are done.

    A `Job` is `int32_t (*task)(void *state, int64_t number)`, its state, and any failed task's status.
    """


CALLER_ALONE = Workers(1, 0)

"""A loaded module, and the checks around a launch of one of its kernels."""

from __future__ import annotations

import itertools
import os
import random
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hloom.cuda.emulator.faults import FaultError, Status
from hloom.cuda.emulator.threads import MOST_SHARED_BYTES, MOST_THREADS, Region, Report, compiled, fibers
from hloom.cuda.emulator.translation import Signature, translate
from hloom.records import record

_MOST_BLOCKS = 2**31 - 1
_MOST_PARAMETER_BYTES = 32764
_MOST_LOCAL_BYTES = 512 << 10
_BYTES_A_VALUE = 16
"""The most stack that one instruction's result can take."""


class Module:
    def __init__(self, text: str) -> None:
        translated, signatures = translate(text, fibers().hooks)
        for each in signatures:
            for what, size, most in (
                ("shared memory", each.shared_bytes, MOST_SHARED_BYTES),
                ("local memory", each.local_bytes, _MOST_LOCAL_BYTES),
                ("parameters", 8 * len(each.sizes), _MOST_PARAMETER_BYTES),
            ):
                if size > most:
                    message = f"{each.name} has {size} bytes of {what}, but the limit is {most}"
                    raise FaultError(Status.INVALID_PTX, message)
        try:
            self._code = compiled(translated, [each.name for each in signatures], level=0)
        except RuntimeError as error:
            raise FaultError(Status.INVALID_PTX, str(error)) from error
        # Each module has its own sequence, so that a program fails alike whatever ran before it.
        order = random.Random(os.environ.get("HLOOM_EMULATOR_SEED", "0"))
        self.kernels = [Kernel(each, self._code[each.name], order) for each in signatures]


@record
class Kernel:
    signature: Signature
    address: int
    order: random.Random

    def launch(self, blocks: int, threads: int, arguments: Sequence[NDArray[np.uint8]]) -> None:
        """Each argument is the memory from a parameter's address to the end of its allocation."""
        signature = self.signature
        for what, count, most in (
            ("blocks", blocks, _MOST_BLOCKS),
            ("threads a block", threads, min(signature.most_threads or MOST_THREADS, MOST_THREADS)),
        ):
            if not 1 <= count <= most:
                message = f"{signature.name} is launched with {count} {what}, but may have 1 to {most}"
                raise FaultError(Status.INVALID_VALUE, message)
        spans = [each[:size] for each, size in zip(arguments, signature.sizes, strict=True)]
        regions = (Region * len(spans))(*(Region(x.ctypes.data, len(x), len(x), 0) for x in spans))
        frame = signature.local_bytes + _BYTES_A_VALUE * signature.values
        report = fibers().run(
            self.address, regions, blocks, threads, signature.shared_bytes, frame, self.order
        )
        if report:
            raise self._fault(report)
        self._check_invariance([(each.base + each.first, each.base + each.last) for each in regions])

    def _fault(self, report: Report) -> FaultError:
        action, target, width = self.signature.sites[report.site]
        who = f"in {self.signature.name}, thread {report.thread} of block {report.block}"
        if not width:
            message = f"{who} waits at a {action} that not all threads of its {target} reach"
            return FaultError(Status.LAUNCH_FAILED, message)
        access = f"{who} makes a {width}-byte {action} at offset {report.offset} of {target}"
        if 0 <= report.offset <= report.size - width:
            return FaultError(Status.MISALIGNED_ADDRESS, f"{access}, which is not aligned to its width")
        reason = f"has {report.size} bytes" if report.size else "is in no live allocation"
        return FaultError(Status.ILLEGAL_ADDRESS, f"{access}, which {reason}")

    def _check_invariance(self, touched: Sequence[tuple[int, int]]) -> None:
        """A GPU may serve such loads from a cache that sees no store."""
        for read, written in itertools.product(self.signature.invariant, self.signature.written):
            if max(touched[read][0], touched[written][0]) < min(touched[read][1], touched[written][1]):
                raise FaultError(
                    Status.ILLEGAL_ADDRESS,
                    f"{self.signature.name} writes through parameter {written} "
                    f"to memory that it loads as invariant through parameter {read}",
                )

"""All that differs between operating systems. Beyond this, native code uses only POSIX threads and clocks.

macOS's numbers are those of its `time.h` and `sys/signal.h`.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Collection, Iterator

from hloom.errors import UnsupportedError
from hloom.records import record


@record
class System:
    name: str
    triples: dict[str, str]
    """For each architecture."""
    monotonic_clock: int
    coarse_clock: int
    """Monotonic too, and cheaper to read, but it advances only every few milliseconds."""
    set_signal_mask: int
    huge_page_advice: int | None
    math_library: str
    link_flags: tuple[str, ...] | None
    """For a shared library that is never unloaded, since the pool's threads outlive any `dlclose`."""
    is_mach_o: bool


LINUX = System(
    name="linux",
    triples={"x86_64": "x86_64-unknown-linux-gnu", "aarch64": "aarch64-unknown-linux-gnu"},
    monotonic_clock=1,
    coarse_clock=6,
    set_signal_mask=2,
    huge_page_advice=14,
    math_library="libm.so.6",
    link_flags=("-shared", "-z", "defs", "-z", "nodelete", "-z", "noexecstack"),
    is_mach_o=False,
)
MACOS = System(
    name="macos",
    triples={"x86_64": "x86_64-apple-macosx11.0.0", "aarch64": "arm64-apple-macosx11.0.0"},
    monotonic_clock=6,
    coarse_clock=5,
    set_signal_mask=3,
    huge_page_advice=None,
    math_library="libSystem.B.dylib",
    link_flags=None,
    is_mach_o=True,
)
SYSTEMS = {each.name: each for each in (LINUX, MACOS)}


def system_of(triple: str) -> System:
    if re.match(r"(x86_64|aarch64)-\w+-linux-(gnu|musl)$", triple):
        return LINUX
    if re.match(r"(x86_64|aarch64|arm64)-apple-(darwin|macos)", triple):
        return MACOS
    raise UnsupportedError(
        f"hloom makes native code for Linux and macOS on x86-64 and AArch64, but this is {triple}"
    )


def services(system: System, is_linked: bool) -> dict[str, str]:
    """The names in `native/services.ll`, for code that a linker or else the JIT will load."""
    advice = system.huge_page_advice
    advise = "" if advice is None else f"call i32 @madvise(ptr %start, i64 %bytes, i32 {advice})"
    if system is LINUX and not is_linked:  # glibc gives `pthread_atfork` only to a linker, as a stub
        return {
            "advise": advise,
            "at_fork": "__register_atfork",
            "owner_type": ", ptr",
            "owner": ", ptr null",
        }
    return {"advise": advise, "at_fork": "pthread_atfork", "owner_type": "", "owner": ""}


# An Arm processor tells its features only to the system. Linux has a bit for each, and macOS a name.
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_LINUX_BITS = {
    _AT_HWCAP: {
        "neon": 1, "aes": 3, "crc": 7, "lse": 8, "fullfp16": 9, "rdm": 12, "jsconv": 13, "complxnum": 14,
        "rcpc": 15, "sha3": 17, "dotprod": 20, "sve": 22, "fp16fml": 23,
    },
    _AT_HWCAP2: {"sve2": 1, "i8mm": 13, "bf16": 14},
}  # fmt: skip
_NOT_ON_EVERY_MAC = ("bf16", "i8mm", "sve", "sve2")
ARM_FEATURES = tuple(name for bits in _LINUX_BITS.values() for name in bits)
"""Those that LLVM can use for ordinary code."""
ARM_QUERIES = "declare i64 @getauxval(i64)\ndeclare i32 @sysctlbyname(ptr, ptr, ptr, ptr, i64)\n"


def arm_features(system: System) -> set[str]:
    """Those that this processor is sure to have. LLVM's own list lacks most, the dot product among them."""
    if system is MACOS:
        return set(ARM_FEATURES).difference(_NOT_ON_EVERY_MAC)
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return {
        name for entry, bits in _LINUX_BITS.items() for name in bits if getauxval(entry) >> bits[name] & 1
    }


def arm_queries(system: System, features: Collection[str]) -> Iterator[tuple[str, int]]:
    """LLVM IR that sets `i32 %bits#`, and the bits that must be set there if the processor has `features`."""
    if system is LINUX:
        for entry, bits in _LINUX_BITS.items():
            query = f"%all# = call i64 @getauxval(i64 {entry})\n%bits# = trunc i64 %all# to i32"
            yield query, sum(1 << bits[name] for name in bits if name in features)
        return
    for name in _NOT_ON_EVERY_MAC:
        key = f"hw.optional.arm.FEAT_{name.upper()}"
        text = f"[{len(key) + 1} x i8]"
        query = f"""\
%key# = alloca {text}
%answer# = alloca i32
%size# = alloca i64
store {text} c"{key}\\00", ptr %key#
store i32 0, ptr %answer#
store i64 4, ptr %size#
call i32 @sysctlbyname(ptr %key#, ptr %answer#, ptr %size#, ptr null, i64 0)
%bits# = load i32, ptr %answer#"""
        yield query, int(name in features)

"""SciPy's BLAS and LAPACK, as addresses."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from importlib import machinery, util
from types import ModuleType

import scipy

from hloom.ir import ElementType
from hloom.runtime.calls.externals import capsule_address

_OPENBLAS_NAMES = (
    "scipy_openblas_{}_num_threads",
    "scipy_openblas_{}_num_threads64_",
    "openblas_{}_num_threads",
)


@cache
def integer_type() -> ElementType:
    """That of SciPy's Cython interface, which a build may widen. XLA's pivots and infos are always `s32`."""
    blas = scipy.show_config("dicts")["Build Dependencies"]["blas"]
    return ElementType.S64 if blas.get("cython blas ilp64") else ElementType.S32


def routine_address(name: str) -> int:
    return capsule_address(
        _extension("cython_lapack").__pyx_capi__.get(name) or _extension("cython_blas").__pyx_capi__[name]
    )


@cache
def _extension(extension: str) -> ModuleType:
    """One of `scipy.linalg`, without that package, which is slow to import."""
    name = f"scipy.linalg.{extension}"
    module = sys.modules.get(name)
    if module is None:
        spec = machinery.PathFinder.find_spec(name, [os.path.join(scipy.__path__[0], "linalg")])
        assert spec and spec.loader
        spec.loader.exec_module(module := util.module_from_spec(spec))
        if "scipy.linalg" not in sys.modules:  # so that a real import will bind it to its package
            sys.modules.pop(name, None)
    return module


@cache
def thread_controls() -> tuple[int, int] | None:
    """The functions that get and set how many threads OpenBLAS uses. None for any other BLAS."""
    library = ctypes.CDLL(_extension("cython_lapack").__file__)  # a lookup goes on into what it links to
    for name in _OPENBLAS_NAMES:
        if hasattr(library, name.format("set")):
            get, set_ = (
                ctypes.cast(library[name.format(verb)], ctypes.c_void_p).value for verb in ("get", "set")
            )
            assert get and set_
            return get, set_
    return None

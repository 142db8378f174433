"""Loops over rows and tags are plain Python, which numba compiles at their first call and keeps on disk.

One loop then serves a single live row and a block of history alike. A compiled function may use constants and
other compiled functions from its own directory or this file. It does not check indices, so its callers check
what users give.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, cast
from zlib import crc32

from numba import njit

from softsense.utils.arrays import Floats

# Sums may be reordered, which lets them use vector instructions. NaN keeps its meaning.
_njit = partial(njit, error_model="numpy", fastmath={"reassoc", "contract"})


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    # numba caches the code under this name, and would itself only notice a change in the function's own file.
    function.__qualname__ += f"_{_compute_checksum(Path(function.__code__.co_filename).parent):x}"
    try:
        return cast(Function, _njit(function, cache=True))
    except RuntimeError:  # no directory can be written, so each process compiles for itself
        return cast(Function, _njit(function))


@cache
def _compute_checksum(directory: Path) -> int:
    return crc32(b"".join(path.read_bytes() for path in [Path(__file__), *sorted(directory.glob("*.py"))]))


@compiled
def compute_dot(left: Floats, right: Floats) -> float:
    """Return the dot product over the length of `left`. On short vectors this is faster than BLAS."""
    total = 0.0
    for k in range(len(left)):
        total += left[k] * right[k]
    return total


@compiled
def subtract_scaled(vector: Floats, factor: float, other: Floats) -> None:
    """Subtract `factor * other` from `vector`, in place."""
    for k in range(len(vector)):
        vector[k] -= factor * other[k]

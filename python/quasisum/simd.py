"""The SIMD level in use. The default is the widest that the CPU supports.

The environment variable `QUASISUM_SIMD` selects another level for the whole process.
"""

import contextlib
import os
from collections.abc import Iterator

from quasisum import _native

__all__ = ["available", "current", "forced"]


def available() -> list[str]:
    """Return the supported levels among "avx512", "avx2", "sse2" and "neon", widest first."""
    return _native.list_simd_levels()


def current() -> str:
    """Return the level in use."""
    return available()[_native.get_simd_level()]


def _set_level(level: str) -> int:
    """Select `level`, and return the index of the previous level."""
    if level not in available():
        raise ValueError(f"the SIMD level must be one of {available()} on this CPU, got {level!r}")
    return _native.set_simd_level(available().index(level))


@contextlib.contextmanager
def forced(level: str) -> Iterator[None]:
    """Select a level inside a `with` block. An aggregator keeps the level of its first forecasts.

    Args:
        level: One of `available()`.
    """
    previous_index = _set_level(level)
    try:
        yield
    finally:
        _native.set_simd_level(previous_index)


_set_level(os.environ.get("QUASISUM_SIMD") or available()[0])

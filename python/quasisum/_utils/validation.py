"""Argument validation. The kernels validate the values of forecasts as they read them."""

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]

_MAX_THREAD_COUNT = 2**16


def validate_real(
    name: str,
    value: object,
    *,
    gt: float = -math.inf,
    ge: float = -math.inf,
    lt: float = math.inf,
    le: float = math.inf,
) -> float:
    """Return `value` as a finite float that satisfies the bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    number = float(value)
    if not (gt < number < lt and ge <= number <= le):
        limits = {"above": gt, "at least": ge, "below": lt, "at most": le}
        expected = [
            f"{relation} {limit:g}" for relation, limit in limits.items() if math.isfinite(limit)
        ]
        raise ValueError(f"{name} must be {' and '.join(expected) or 'finite'}, got {value}")
    return number


def validate_thread_count(threads: object) -> int | None:
    if threads is None or (type(threads) is int and 0 < threads <= _MAX_THREAD_COUNT):
        return threads
    if isinstance(threads, bool) or not isinstance(threads, numbers.Integral):
        raise TypeError(f"threads must be an integer or None, got {type(threads).__name__}")
    return int(min(validate_real("threads", threads, ge=1), _MAX_THREAD_COUNT))


def as_real_array(name: str, values: object) -> NDArray[Any]:
    """Convert to a real array, without a copy if it is one. None and masked entries become NaN."""
    if type(values) is np.ndarray and values.dtype.kind in "fiub":
        return values
    # The attribute test avoids importing numpy.ma.
    if hasattr(values, "filled") and isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    try:
        result = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of one length") from error
    if result.dtype.kind == "O" and not any(isinstance(v, str | bytes) for v in result.flat):
        try:
            result = result.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold real numbers: {error}") from error
    if result.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, got {result.dtype}")
    return result


def as_contiguous_float64(values: NDArray[Any]) -> FloatArray:
    """Return a contiguous, aligned array, for the kernels that require one."""
    return np.require(values, np.float64, ["C", "A", "E"])


def validate_delay(delay: object) -> NDArray[Any]:
    delays = as_real_array("delay", delay)
    if type(delay) is int and delay >= 0:
        return delays
    is_valid = np.isfinite(delays) & (delays == np.floor(delays)) & (delays >= 0)
    if not is_valid.all():
        raise ValueError(f"delay must be a non-negative integer, got {delays[~is_valid][0]}")
    return delays


def normalize_weights(name: str, values: object) -> FloatArray:
    """Return the weights scaled to sum to 1."""
    weights = as_real_array(name, values).astype(np.float64)
    if weights.ndim != 1 or weights.size == 0:
        raise ValueError(f"{name} must have one entry for each expert, got shape {weights.shape}")
    invalid = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if invalid.size:
        raise ValueError(
            f"{name} must be finite and non-negative, got {weights[invalid[0]]} "
            f"for expert {invalid[0]}"
        )
    if not weights.any():
        raise ValueError(f"{name} must not be all zero")
    weights /= weights.max()
    weights /= weights.sum()
    return weights


def broadcast_observations(
    *, vectors: NDArray[Any] | None = None, **scalars: object
) -> tuple[tuple[int, ...], list[NDArray[Any]]]:
    """Broadcast and flatten to one axis of observations. `vectors` keeps its last axis."""
    arrays = [as_real_array(name, values) for name, values in scalars.items()]
    shapes = [a.shape for a in arrays] + ([] if vectors is None else [vectors.shape[:-1]])
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError as error:
        raise ValueError(
            f"the observations of forecasts and outcomes do not match: shapes {shapes}"
        ) from error
    observation_count = math.prod(shape)
    flat: list[NDArray[Any]] = [
        np.broadcast_to(a, shape).reshape(observation_count) for a in arrays
    ]
    if vectors is not None:
        forecast_width = vectors.shape[-1]
        flat.insert(
            0,
            np.broadcast_to(vectors, (*shape, forecast_width)).reshape(
                observation_count, forecast_width
            ),
        )
    return shape, flat

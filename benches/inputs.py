"""Seeded forecasts and outcomes. Each `make_*` function returns `(forecasts, outcomes)`."""

from functools import lru_cache

import numpy as np

cache_recent = lru_cache(maxsize=2)


def normalize(x):
    x /= (x @ np.ones(x.shape[-1]))[..., None]
    return x


@cache_recent
def make_probabilities(shape):
    """Return random forecasts away from the vertices, where the baselines lose precision."""
    rng = np.random.default_rng(0)
    x = rng.standard_exponential(shape)
    x += 0.05
    return normalize(x), rng.integers(shape[2], size=shape[0])


@cache_recent
def make_points(shape):
    """Return forecasts whose errors have a common component and increase with the expert index."""
    rng = np.random.default_rng(0)
    y = rng.standard_normal(shape[0]) + 10.0
    x = rng.standard_normal(shape)
    x *= np.linspace(0.5, 1.5, shape[1])
    x += (y + 0.5 * rng.standard_normal(shape[0]))[:, None]
    return x, y


def make_clean(shape):
    return make_probabilities(shape) if len(shape) == 3 else make_points(shape)


def make_float32(shape):
    x, y = make_clean(shape)
    return x.astype(np.float32), y


def make_fortran(shape):
    x, y = make_clean(shape)
    return np.asfortranarray(x), y


def make_missing(shape):
    """Return forecasts of which 10% are NaN."""
    x, y = make_clean(shape)
    x = x.copy()
    x[np.random.default_rng(1).random(shape[:2]) < 0.1] = np.nan
    return x, y


def make_zeros(shape):
    """Return probabilities like a random forest's: small ones are 0, and some rows are one-hot."""
    x, y = make_probabilities(shape)
    return normalize(np.where(x < 0.6 / shape[2], 0.0, x)), y


def make_spread(shape):
    """Rotate forecasts within small groups of experts, so that the weights stay near uniform."""
    x, y = make_clean(shape)
    group_size = next(group_size for group_size in (4, 3, 5) if shape[1] % group_size == 0)
    round_indices, expert_indices = np.arange(shape[0]), np.arange(shape[1])
    source_rounds = round_indices - round_indices % group_size
    source_experts = (
        expert_indices
        - expert_indices % group_size
        + (expert_indices + round_indices[:, None]) % group_size
    )
    return x[source_rounds[:, None], source_experts], y[source_rounds]


def make_concentrated(shape):
    """Make one expert so much better that the other weights underflow."""
    x, y = make_clean(shape)
    x, best_index = x.copy(), shape[1] // 2
    if x.ndim == 3:
        x[:, best_index] = 0.1 * x[:, best_index] + 0.9 * np.eye(shape[2])[y]
    else:
        x += 3.0
        x[:, best_index] = y + 0.01 * (x[:, best_index] - y)
    return x, y


def make_unit_interval(shape):
    x, y = make_points(shape)
    return np.clip(x / 10 - 0.5, 0, 1), np.clip(y / 10 - 0.5, 0, 1)


def make_quantiles(shape):
    x, y = make_points(shape[:2])
    return x[..., None] + np.linspace(-2, 2, shape[2]), y


def make_cdfs(shape):
    """Return CDFs on a uniform grid from 0 to 1."""
    x, y = make_probabilities(shape)
    return np.minimum(x.cumsum(2), 1.0), (y + 0.5) / shape[2]


def make_log_densities(shape):
    x, y = make_points(shape)
    return -0.5 * (x - y[:, None]) ** 2 - 0.919, None

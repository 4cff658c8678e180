"""Scores of forecasts, by the formulas that the learner itself uses. Lower is better.

Forecasts come first and then outcomes, and there is one value for each observation. Leading axes
broadcast, and NaN gives NaN. A single observation gives a NumPy scalar.
"""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from quasisum import _native, generators, losses
from quasisum._utils import validation
from quasisum._utils.alignment import check_row_indexes
from quasisum._utils.validation import FloatArray

__all__ = [
    "brier",
    "crps_ensemble",
    "crps_normal",
    "interval_score",
    "log_loss",
    "pinball",
    "regret",
    "spherical",
]


def log_loss(
    probabilities: ArrayLike, outcomes: ArrayLike, *, threads: int | None = None
) -> FloatArray:
    """−ln of the probability given to the outcome, with no floor.

    Args:
        probabilities: Class probabilities, with the classes on the last axis.
        outcomes: Class indices.
        threads: The maximum number of threads; all cores by default.

    >>> log_loss([[0.5, 0.5], [1, 0]], [0, 1]).round(4).tolist()
    [0.6931, inf]
    """
    return losses.Log(floor=0)(probabilities, outcomes, threads=threads)


def brier(
    probabilities: ArrayLike, outcomes: ArrayLike, *, threads: int | None = None
) -> FloatArray:
    """Σₖ (pₖ − 1[k = y])². For two classes that is twice the binary score of some libraries.

    Args:
        probabilities: Class probabilities, with the classes on the last axis.
        outcomes: Class indices.
        threads: The maximum number of threads; all cores by default.
    """
    return losses.Brier()(probabilities, outcomes, threads=threads)


def spherical(
    probabilities: ArrayLike, outcomes: ArrayLike, *, threads: int | None = None
) -> FloatArray:
    """1 − p/‖p‖, where p is the probability given to the outcome.

    Args:
        probabilities: Class probabilities, with the classes on the last axis.
        outcomes: Class indices.
        threads: The maximum number of threads; all cores by default.
    """
    return losses.Spherical()(probabilities, outcomes, threads=threads)


def pinball(
    quantiles: ArrayLike, outcomes: ArrayLike, levels: ArrayLike, *, threads: int | None = None
) -> FloatArray:
    """(1[y < x] − τ)(x − y). The losses of several levels are averaged.

    Args:
        quantiles: The forecasts x, with a last axis of levels if there are several.
        outcomes: The observed values y.
        levels: One level τ in (0, 1), or several in increasing order.
        threads: The maximum number of threads; all cores by default.

    >>> float(pinball([1, 3], 2, [0.25, 0.75]))
    0.25
    """
    check_row_indexes(quantiles=quantiles, outcomes=outcomes)
    x = validation.as_real_array("quantiles", quantiles)
    # Drop a level axis of length 1, which must not broadcast against the outcomes.
    if np.shape(levels) == x.shape[-1:] == (1,) and x.ndim > np.ndim(outcomes):
        x = x[..., 0]
    return losses.Pinball(levels)(x, outcomes, threads=threads)


def crps_ensemble(
    members: ArrayLike, outcomes: ArrayLike, *, threads: int | None = None
) -> FloatArray:
    """E|X − y| − ½·E|X − X′|, with X and X′ drawn from the ensemble members.

    Args:
        members: The ensembles, with the members on the last axis.
        outcomes: The observed values y.
        threads: The maximum number of threads; all cores by default.

    >>> float(crps_ensemble([0, 2], 1))
    0.5
    """
    check_row_indexes(members=members, outcomes=outcomes)
    ensembles = validation.as_real_array("members", members)
    if ensembles.ndim == 0 or ensembles.shape[-1] == 0:
        raise ValueError(f"members must have a non-empty last axis, got shape {ensembles.shape}")
    shape, (x, y) = validation.broadcast_observations(vectors=ensembles, outcomes=outcomes)
    return _native.crps_ensemble(x, y, validation.validate_thread_count(threads)).reshape(shape)[()]


def crps_normal(
    mu: ArrayLike, sigma: ArrayLike, outcomes: ArrayLike, *, threads: int | None = None
) -> FloatArray:
    """σ·(z·(2Φ(z) − 1) + 2φ(z) − 1/√π), with z = (y − μ)/σ.

    Args:
        mu, sigma: The means μ and the standard deviations σ ≥ 0 of normal forecasts.
        outcomes: The observed values y.
        threads: The maximum number of threads; all cores by default.

    >>> round(float(crps_normal(0, 1, 0)), 6)
    0.233695
    """
    check_row_indexes(mu=mu, sigma=sigma, outcomes=outcomes)
    shape, arrays = validation.broadcast_observations(mu=mu, sigma=sigma, outcomes=outcomes)
    return _native.crps_normal(arrays, validation.validate_thread_count(threads)).reshape(shape)[()]


def interval_score(
    lower: ArrayLike,
    upper: ArrayLike,
    outcomes: ArrayLike,
    alpha: float,
    *,
    threads: int | None = None,
) -> FloatArray:
    """The width of a central 1 − α interval, plus 2/α times its distance from the outcome.

    Args:
        lower, upper: The endpoints of the intervals.
        outcomes: The observed values.
        alpha: The nominal miscoverage rate α, in (0, 1).
        threads: The maximum number of threads; all cores by default.

    >>> float(interval_score(0, 1, 2, alpha=0.5))
    5.0
    """
    check_row_indexes(lower=lower, upper=upper, outcomes=outcomes)
    alpha = validation.validate_real("alpha", alpha, gt=0, lt=1)
    shape, arrays = validation.broadcast_observations(lower=lower, upper=upper, outcomes=outcomes)
    scores = _native.interval_score(arrays, alpha, validation.validate_thread_count(threads))
    return scores.reshape(shape)[()]


def regret(
    learner_losses: ArrayLike,
    expert_losses: ArrayLike,
    *,
    generator: generators.Generator | str = "sum",
) -> FloatArray:
    """The learner's cumulative u(loss) minus that of the best expert so far, after each round.

    Each expert is compared on the rounds where both have a loss, starting with the first of those.

    Args:
        learner_losses: One loss for each round.
        expert_losses: Rounds × experts, with NaN for a sleeping expert.
        generator: The generator u, or its name.

    >>> regret([1, 1], [[0, 2], [3, 0.5]]).tolist()
    [1.0, -0.5]
    """
    check_row_indexes(learner_losses=learner_losses, expert_losses=expert_losses)
    u = generators.resolve(generator)
    learner = validation.as_real_array("learner_losses", learner_losses)
    experts = validation.as_real_array("expert_losses", expert_losses)
    if experts.ndim != 2 or learner.shape != experts.shape[:1] or experts.shape[1] == 0:
        raise ValueError(
            "learner_losses and expert_losses must have the shapes (rounds,) and "
            f"(rounds, experts), got {learner.shape} and {experts.shape}"
        )
    if not u.is_sum:
        learner, experts = u(learner), u(experts)
    # NumPy is fast only along the contiguous axis, so make that the longer one.
    order: Literal["C", "F"] = "F" if len(learner) > experts.shape[1] else "C"
    with np.errstate(invalid="ignore"):
        regrets = np.subtract(learner[:, None], experts, dtype=np.float64, order=order)
    is_missing = np.isnan(regrets)
    if has_missing := is_missing.any():
        regrets[is_missing] = 0
    np.cumsum(regrets, axis=0, out=regrets)
    if has_missing:
        regrets[np.logical_and.accumulate(is_missing, axis=0)] = np.nan
    max_regrets: FloatArray = np.fmax.reduce(regrets, axis=1)
    return max_regrets

"""The expected log loss of a forecast.

The integral is split into shells: intervals on one side of the median, of geometric widths.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from quasisum._utils.validation import FloatArray
from quasisum.density._component import Component, flatten_mixture
from quasisum.density._mix import run_log_mix_kernel
from quasisum.density._quadrature import extrapolate_tail, integrate_intervals

type WeightedComponents = list[tuple[float, Component]]
# Maps outcomes and ln dx to the mass of `truth`, and that mass times the log loss of `forecast`.
type Integrand = Callable[[FloatArray, FloatArray], FloatArray]

# This limit keeps x² finite in the last shell.
MAX_SHELL_COUNT = 460
# Shells of less mass are extrapolated, because the density of `truth` may have underflowed.
MIN_INTERVAL_MASS = 1e-150
BREAKPOINT_QUANTILES = np.array([0.001, 0.5, 0.999])


def expected_risk(forecast: Any, truth: Any) -> float:
    """Return E[−ln q(Y)], where q is the density of `forecast` and Y follows `truth`.

    Args:
        forecast: A `LinearPool`, or anything that can be a component of one.
        truth: The distribution of the outcome, of the same types.

    Raises:
        ValueError: If E|ln q(Y)| is infinite, because q is 0 at a possible outcome or its tails
            are too light for `truth`.

    >>> from scipy import stats
    >>> round(expected_risk(stats.norm(0, 1), stats.norm(1, 1)), 6)  # ½ ln 2π + 1
    1.918939
    >>> expected_risk(stats.norm(), stats.cauchy())
    Traceback (most recent call last):
    ValueError: the risk is not integrable: E|ln q(Y)| diverges in the truth's lower tail
    """
    forecasts = list(flatten_mixture("forecast", forecast))
    truths = list(flatten_mixture("truth", truth))
    if len({component.is_discrete for _, component in forecasts + truths}) > 1:
        raise ValueError("forecast and truth must be both continuous or both discrete")
    if any(component.shape for _, component in forecasts + truths):
        raise ValueError("forecast and truth must be single distributions, not batches")
    with np.errstate(all="ignore"):
        return float(
            sum(weight * _compute_risk(forecasts, component) for weight, component in truths)
        )


def _compute_risk(forecasts: WeightedComponents, truth: Component) -> float:
    integrand = _build_integrand(forecasts, truth)
    if truth.explicit_outcomes is not None:
        mass, risk = integrand(truth.explicit_outcomes, np.zeros(())).sum(1)
    else:
        compute_shells = (
            _sum_discrete_shells
            if truth.is_discrete
            else partial(_integrate_continuous_shells, forecasts)
        )
        lower, upper = (
            _sum_shells(*compute_shells(integrand, truth, side), side) for side in (-1, 1)
        )
        mass, risk = lower + upper
    if not abs(mass - 1) < 1e-5:
        raise ValueError(f"the risk cannot be computed: truth integrates to {mass:.6g}, expected 1")
    return float(risk)


def _sum_shells(shells: FloatArray, has_tail: bool, side: int) -> FloatArray:
    """Sum the shells of one side, and extrapolate those outside the range of floats."""
    shell_count = np.flatnonzero(shells[0] > MIN_INTERVAL_MASS).max(initial=-1) + 1
    if shell_count < shells.shape[1]:
        shells, has_tail = shells[:, :shell_count], shells[0, shell_count] > 0
    total: FloatArray = shells.sum(1)
    if has_tail and np.isfinite(total).all():
        total += [extrapolate_tail(terms) for terms in shells]
    if np.isfinite(total[0]) and not np.isfinite(total[1]):
        _raise_not_integrable(
            f"E|ln q(Y)| diverges in the truth's {'lower' if side < 0 else 'upper'} tail"
        )
    return total


def _integrate_continuous_shells(
    forecasts: WeightedComponents, integrand: Integrand, truth: Component, side: int
) -> tuple[FloatArray, bool]:
    """Integrate from the median outwards, in shells that double, or halve towards a finite end."""
    lower, median, upper = truth["ppf"](np.array([0.25, 0.5, 0.75]))
    end = float(truth["support"]()[side > 0])
    if math.isinf(end):
        edges = median + side * (upper - lower) * np.r_[0, 2.0 ** np.arange(MAX_SHELL_COUNT)]
    else:
        distances = (end - median) * 0.5 ** np.arange(MAX_SHELL_COUNT)
        is_resolved = np.abs(distances) > min(2**22 * np.spacing(abs(end)), abs(distances[12]))
        edges = end - distances[is_resolved]
    # Without breakpoints from the forecast, the nodes could miss a narrow component.
    breakpoints = np.hstack(
        [
            np.r_[component["ppf"](BREAKPOINT_QUANTILES), component["support"]()]
            for _, component in forecasts
        ]
    )
    all_edges = np.union1d(
        edges, breakpoints[(breakpoints > edges.min()) & (breakpoints < edges.max())]
    )
    if len(all_edges) < 2:
        return np.zeros((2, 0)), False
    start_indices = np.searchsorted(all_edges, np.unique(edges)[:-1])
    shells = np.add.reduceat(integrate_intervals(integrand, all_edges), start_indices, axis=1)
    return shells[:, ::side], True


def _sum_discrete_shells(
    integrand: Integrand, truth: Component, side: int
) -> tuple[FloatArray, bool]:
    """Sum from the median outwards in shells that double. The median is in the upper side."""
    lower, median, upper = truth["ppf"](np.array([0.25, 0.5, 0.75]))
    shell_count = int(np.clip(np.log2(1 + upper - lower) + 8, 17, 24))
    outcome_count = abs(truth["support"]()[side > 0] - median) + (side > 0)
    shells = []
    for k in range(shell_count):
        steps = np.arange(2**k, min(2 ** (k + 1), outcome_count + 1))
        shells.append(integrand(median + side * steps - (side > 0), np.zeros(())).sum(1))
    return np.transpose(shells), math.isinf(outcome_count)


def _build_integrand(forecasts: WeightedComponents, truth: Component) -> Integrand:
    weights = np.array([weight for weight, _ in forecasts])
    densities = [_build_log_density(component) for _, component in forecasts]
    supports = np.array([component["support"]() for _, component in forecasts], dtype=np.float64)

    def evaluate_integrand(x: FloatArray, log_dx: FloatArray) -> FloatArray:
        log_p = truth["logpdf"](x)
        mass = np.nan_to_num(np.exp(log_p + log_dx), nan=0.0)
        loss = np.zeros_like(mass)
        has_mass = mass > 0
        loss[has_mass] = -run_log_mix_kernel(
            np.stack([q(x[has_mass]) for q in densities], axis=-1), weights
        )
        is_outside = (x < supports[:, 0].min()) | (x > supports[:, 1].max())
        is_excluded = (is_outside & (log_p > -np.inf)) | (np.isposinf(loss) & (mass > 1e-30))
        if is_excluded.any():
            outcome = x[is_excluded][log_p[is_excluded].argmax()]
            _raise_not_integrable(
                f"the forecast's density is 0 at {outcome:.6g}, where the truth's is not"
            )
        return np.stack([mass, mass * loss])

    return evaluate_integrand


def _build_log_density(component: Component) -> Callable[[FloatArray], FloatArray]:
    """Return the log density, extrapolated where SciPy computes it from an underflowed density.

    That happens for the Laplace distribution, for example. The extrapolation is a + b·distanceˢ,
    fitted to the last three doublings of the distance that do not underflow.
    """
    log_density = component["logpdf"]
    if component.is_discrete:
        return log_density
    lower, median, upper = component["ppf"](np.array([0.25, 0.5, 0.75]))
    distances = (upper - lower) * 2.0 ** np.arange(MAX_SHELL_COUNT)
    tails = []
    for side, end in zip((-1, 1), component["support"](), strict=True):
        values = log_density(median + side * distances)
        valid_count = int(np.argmin(values > -700))
        if math.isinf(end) and valid_count >= 3:
            tails.append((side / distances[valid_count - 1], values[valid_count - 3 : valid_count]))

    def extrapolate_log_density(x: FloatArray) -> FloatArray:
        values = log_density(x)
        for inverse_distance, (a, b, c) in tails:
            doublings, growth = np.log2((x - median) * inverse_distance), (c - b) / (b - a)
            steps = doublings if growth == 1 else growth * (growth**doublings - 1) / (growth - 1)
            values = np.where((doublings > 0) & ~np.isfinite(values), c + (c - b) * steps, values)
        return values

    return extrapolate_log_density


def _raise_not_integrable(reason: str) -> NoReturn:
    raise ValueError(f"the risk is not integrable: {reason}")

"""The linear pool of quantile forecasts and the default for their tables, from the definitions."""

import numpy as np
from scipy import optimize, special


def compute_cdf(quantiles, levels, x):
    """Return P(X ≤ x) for a quantile function that is linear in the normal score."""
    quantiles, scores = np.sort(quantiles), special.ndtri(levels)
    low = np.clip(np.searchsorted(quantiles, x, side="right") - 1, 0, len(levels) - 2)
    width = quantiles[low + 1] - quantiles[low]
    if width == 0:
        return float(x >= quantiles[low])
    return special.ndtr(
        scores[low] + (x - quantiles[low]) / width * (scores[low + 1] - scores[low])
    )


def compute_linear_pool(forecasts, weights, levels):
    """Return the mixture's quantiles, by Brent's method. `forecasts` is experts × levels."""
    is_used = weights > 0
    forecasts, weights = forecasts[is_used], weights[is_used] / weights[is_used].sum()

    def compute_residual(x, level):
        return weights @ [compute_cdf(row, levels, x) for row in forecasts] - level

    margin = np.ptp(forecasts) + 1
    bracket = forecasts.min() - margin, forecasts.max() + margin
    return np.array(
        [
            optimize.brentq(compute_residual, *bracket, args=(level,), xtol=1e-13, maxiter=2000)
            for level in levels
        ]
    )


def compute_pinball(quantiles, outcome, levels):
    return np.maximum(levels * (outcome - quantiles), (levels - 1) * (outcome - quantiles))


def sum_with_decay(values, due_times, decay):
    """Sum over the first axis, with one factor of `decay` for each later due time."""
    later_counts = len(np.unique(due_times)) - 1 - np.unique(due_times, return_inverse=True)[1]
    return np.tensordot(decay**later_counts, values, axes=1)


def compute_relative_weights(costs, median_costs, due_times, exponent, decay):
    """`costs` is rows × experts, with NaN for a sleeping expert."""
    if not len(due_times):
        return np.ones(costs.shape[1])
    step_count = (decay ** np.arange(len(np.unique(due_times)))).sum()
    initial = 0.5 * sum_with_decay(median_costs, due_times, decay) / step_count
    own = sum_with_decay(np.nan_to_num(costs), due_times, decay)
    reference = sum_with_decay(median_costs[:, None] * ~np.isnan(costs), due_times, decay)
    return ((own + initial) / (reference + initial)) ** -exponent


def compute_table_predictions(forecasts, outcomes, series, cutoffs, times, levels):
    """Recompute each row from the rows whose time is not after its cutoff.

    `forecasts` is rows × experts × levels, with at least three awake experts in each row. Every
    integer from the first cutoff to the last must be a cutoff of every series.
    """
    medians = np.nanmedian(forecasts, axis=1)
    widths = medians[:, -1] - medians[:, 0]
    error_limits = np.nanmax(np.abs(forecasts - medians[:, None]), axis=(1, 2)) + 10 * widths
    errors = np.minimum(np.abs(medians[:, len(levels) // 2] - outcomes), error_limits)
    expert_costs = np.empty(forecasts.shape[:2])
    member_costs = np.empty((len(forecasts), 3, len(levels)))
    predictions = np.empty(medians.shape)
    for row in np.argsort(cutoffs):
        known = (times <= cutoffs[row]) & ~np.isnan(outcomes)
        own, median, scale = known & (series == series[row]), medians[row], widths[row]
        if own.any():
            row_count = sum_with_decay(np.ones(own.sum()), times[own], 0.95)
            scale += 4 * sum_with_decay(errors[own], times[own], 0.95) / row_count
        median_costs, is_awake = member_costs[known, 0], ~np.isnan(forecasts[row, :, 0])
        weights = compute_relative_weights(
            expert_costs[known], median_costs.mean(axis=1), times[known], 6, 0.8
        )[is_awake]
        clipped = forecasts[row].clip(median - scale, median + scale)
        near = clipped[is_awake].clip(median - scale / 4, median + scale / 4)
        pool = compute_linear_pool(clipped[is_awake], weights, levels)
        members = np.array([median, np.average(near, axis=0, weights=weights), pool])
        for level in range(len(levels)):
            shares = compute_relative_weights(
                member_costs[known, :, level], median_costs[:, level], times[known], 40, 0.95
            )
            predictions[row, level] = np.average(members[:, level], weights=shares)
        outcome = np.clip(outcomes[row], median[0] - scale, median[-1] + scale)
        expert_costs[row] = compute_pinball(clipped, outcome, levels).mean(axis=1) / scale
        member_costs[row] = compute_pinball(members, outcome, levels) / scale
    return np.sort(predictions, axis=1)

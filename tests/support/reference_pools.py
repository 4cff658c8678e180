"""The default of a point table, recomputed for each row from the rows known at its cutoff."""

from itertools import combinations

import numpy as np


def compute_discounts(steps, decay):
    """Return each row's factor, which shrinks once for each later step that has rows."""
    distinct, codes = np.unique(steps, return_inverse=True)
    return decay ** (len(distinct) - 1.0 - codes)


def weigh_by_relative_loss(z, y, steps, power, exponent, decay):
    """`z` and `y` are the forecasts and outcomes less the median, in scales."""
    discounts, is_awake = compute_discounts(steps, decay), ~np.isnan(z)
    median_costs = discounts * np.abs(y) ** power
    half_step = 0.5 * median_costs.sum() / np.unique(discounts).sum()
    costs = np.nansum(discounts[:, None] * np.abs(z - y[:, None]) ** power, axis=0)
    return ((costs + half_step) / (median_costs @ is_awake + half_step)) ** (-exponent / power)


def weigh_by_least_squares(z, y, steps, power, decay):
    """Solve on every face of the simplex, and return the best feasible solution."""
    seen = np.flatnonzero(~np.isnan(z).all(axis=0))
    means, discounts = np.nanmean(z, axis=1), compute_discounts(steps, decay)
    x, r = np.nan_to_num(z[:, seen] - means[:, None]), y - means
    h = discounts if power == 2 else discounts / np.maximum(np.abs(r), 0.5)
    best_cost = min(h @ r**2, (h @ (x - r[:, None]) ** 2).min())
    ridge = 4 * best_cost / discounts.sum() + 1e-4 * (h @ x**2).mean()
    gram = x.T @ (h[:, None] * x) + ridge * np.eye(len(seen))
    linear, candidates = x.T @ (h * r) + ridge / len(seen), []
    for size in range(1, len(seen) + 1):
        for face in map(list, combinations(range(len(seen)), size)):
            system = np.ones((size + 1, size + 1))
            system[:-1, :-1], system[-1, -1] = gram[np.ix_(face, face)], 0
            candidate = np.zeros(len(seen))
            candidate[face] = np.linalg.solve(system, np.r_[linear[face], 1])[:-1]
            if (candidate >= 0).all():
                candidates.append(candidate)
    weights = np.full(z.shape[1], 1e-9 / len(seen))
    weights[seen] += min(candidates, key=lambda w: w @ gram @ w / 2 - linear @ w)
    return weights


def blend_forecasts(z, weights):
    return np.nansum(z * weights) / weights[~np.isnan(z)].sum()


def compute_pooled_predictions(frame, models, power, local_predictions):
    """Return the predictions for a table with integer times and nothing to clip.

    The loss is |error|^power, and `local_predictions` are those of each series and horizon alone.
    """
    x, y = frame[models].to_numpy(), frame["y"].to_numpy()
    series, cutoffs, times = (frame[name].to_numpy() for name in ("unique_id", "cutoff", "ds"))
    medians, scales = np.nanmedian(x, axis=1), np.full(len(y), np.nan)
    members, predictions = np.zeros((len(y), 5)), np.zeros(len(y))
    for row in np.argsort(cutoffs):
        deviations = x[row] - medians[row]
        is_known = (times <= cutoffs[row]) & ~np.isnan(y)
        in_series = is_known & (series == series[row])
        in_group = in_series & (times - cutoffs == times[row] - cutoffs[row])
        scales[row] = error = np.nanmean(np.abs(deviations))
        if in_group.any():
            discounts = compute_discounts(times[in_group], 0.95)
            error = np.average(np.abs(y - medians)[in_group], weights=discounts)
        scales[row] += error

        def select_rows(values, mask, calendar):
            outcomes = (y - medians) / scales
            is_outlier = np.abs(outcomes) > 10
            outliers = outcomes[is_outlier]
            outcomes[is_outlier] = 100 / outliers if power == 2 else 10 * np.sign(outliers)
            steps = np.searchsorted(np.unique(calendar), times[mask])
            return (values / scales[:, None])[mask], outcomes[mask], steps, power

        top = np.ones(5)
        if is_known.any():
            history = select_rows(x - medians[:, None], is_known, cutoffs)
            members[row, 1:] = blend_forecasts(
                deviations, weigh_by_relative_loss(*history, 16, 0.98)
            )
            members[row, 2] = blend_forecasts(deviations, weigh_by_least_squares(*history, 0.98))
            top = weigh_by_least_squares(*select_rows(members, is_known, cutoffs), 0.98)
        if in_series.any():
            history = select_rows(x - medians[:, None], in_series, cutoffs[series == series[row]])
            members[row, 3] = blend_forecasts(deviations, weigh_by_relative_loss(*history, 12, 0.8))
            members[row, 4] = local_predictions[row] - medians[row]
        predictions[row] = medians[row] + blend_forecasts(members[row], top)
    return predictions

"""Selection of the solver for each loss. Each fit returns the weights and the round losses."""

from functools import partial

import numpy as np

from quasisum._utils.validation import FloatArray
from quasisum.oracles import _solvers as solvers
from quasisum.oracles._history import History, has_weights_by_level, to_expert_columns


def fit_convex(history: History) -> tuple[FloatArray, FloatArray]:
    loss = history.loss
    if loss.form == "logarithmic":
        return _fit_stacking(history.compute_expert_losses())
    if loss.form == "kinked":
        fits = [_fit_convex_pinball(*problem) for problem in _build_pinball_problems(history)]
        return _score_weights(history, fits)

    initial_scores = history.totals
    if loss.form == "quadratic":
        weights = solvers.solve_by_column_generation(
            solvers.reduce_rows(_build_error_columns(history)),
            initial_scores,
            solvers.solve_convex_least_squares,
        )
    else:
        fit = partial(
            solvers.solve_convex_smooth, objective=partial(_compute_loss_and_gradient, history)
        )
        weights = solvers.solve_by_column_generation(
            to_expert_columns(history.forecasts), initial_scores, fit
        )
    return _score_weights(history, [weights])


def fit_linear(history: History) -> tuple[FloatArray, FloatArray]:
    loss = history.loss
    if loss.distance_power == 2:
        rows = solvers.reduce_rows(np.column_stack([history.forecasts, history.outcomes]))
        return _score_weights(history, [solvers.solve_linear(rows[:, :-1], rows[:, -1])])
    if loss.form != "kinked":
        raise ValueError(f"linear does not support loss={loss.name!r}; use convex")
    return _score_weights(
        history, [solvers.solve_linear(*problem) for problem in _build_pinball_problems(history)]
    )


def _fit_stacking(loss_matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Fit the linear pool. Dividing densities by the maximum of their round avoids underflow."""
    round_losses = loss_matrix.min(axis=1)
    has_density = np.isfinite(round_losses)
    densities = np.exp(round_losses[has_density, None] - loss_matrix[has_density])
    expert_count = loss_matrix.shape[1]
    weights = np.full(expert_count, 1 / expert_count)
    if has_density.any():
        # Column 0 is the unweighted mean, so the active set has positive density in every round.
        columns = np.column_stack([densities @ weights, densities])
        initial_scores = np.append(-np.inf, -densities.sum(axis=0))
        column_weights = solvers.solve_by_column_generation(
            columns, initial_scores, solvers.solve_stacking
        )
        weights = column_weights[0] * weights + column_weights[1:]
    round_losses[has_density] -= np.log(densities @ weights)
    return weights, round_losses


def _build_error_columns(history: History) -> FloatArray:
    """Return a matrix E for which the quadratic loss of weights w is proportional to ‖E · w‖²."""
    if history.loss.distance_power:
        return history.forecasts - history.outcomes[:, None]
    gradient = history.loss.gradient(history.forecasts, history.outcomes[:, None])
    if history.loss.kind == "cdf":
        # Each CDF value but the last applies to one interval of the grid.
        gradient = gradient[..., :-1] / np.sqrt(np.diff(history.loss.points))
    return to_expert_columns(gradient)


def _build_pinball_problems(history: History) -> list[tuple[FloatArray, FloatArray, FloatArray]]:
    """Express a piecewise linear loss as pinball losses on scaled rows.

    Return the forecasts, outcomes and levels for each weight set.
    """
    loss, x, y = history.loss, history.forecasts, history.outcomes
    x = x.reshape(*x.shape[:2], -1)
    targets = np.repeat(y[:, None], x.shape[2], axis=1)
    shape = history.forecasts[:, 0].shape
    left_slope, right_slope = (
        loss.gradient(np.nextafter(targets, side).reshape(shape), y).reshape(targets.shape)
        for side in (-np.inf, np.inf)
    )
    slope_change = right_slope - left_slope
    x, targets = x * slope_change[:, None], targets * slope_change
    levels = -left_slope / slope_change
    if not has_weights_by_level(loss):
        return [(to_expert_columns(x), targets.ravel(), levels.ravel())]
    return [(x[..., k], targets[:, k], levels[:, k]) for k in range(x.shape[2])]


def _fit_convex_pinball(
    forecasts: FloatArray, outcomes: FloatArray, levels: FloatArray
) -> FloatArray:
    errors = forecasts - outcomes[:, None]
    fit = partial(solvers.solve_convex_pinball, levels=levels)
    return solvers.solve_by_column_generation(errors, np.abs(errors).sum(axis=0), fit)


def _compute_loss_and_gradient(
    history: History, combination: FloatArray
) -> tuple[float, FloatArray]:
    combination = combination.reshape(history.forecasts[:, 0].shape)
    gradient = history.loss.gradient(combination, history.outcomes).ravel() / len(combination)
    return float(history.loss(combination, history.outcomes).mean()), gradient


def _score_weights(history: History, fits: list[FloatArray]) -> tuple[FloatArray, FloatArray]:
    if len(fits) == 1:
        weights, combination = fits[0], np.moveaxis(history.forecasts, 1, -1) @ fits[0]
    else:
        weights = np.column_stack(fits)
        combination = np.einsum("tnk,nk->tk", history.forecasts, weights)
    return weights, history.loss(combination, history.outcomes)

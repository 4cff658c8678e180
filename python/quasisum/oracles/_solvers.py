"""Exact fits of fixed weights. Each takes a matrix with a column per expert.

Every problem is rescaled before it reaches SciPy, whose tolerances are absolute, so that the
result does not depend on the data's unit.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from quasisum._utils.imports import import_optional
from quasisum._utils.validation import FloatArray

# The optimal weights w on the simplex, and the objective's gradient with respect to columns · w.
type Fit = tuple[FloatArray, FloatArray]

_INITIAL_ACTIVE_COUNT = 32
_MAX_COLUMNS_FOR_REDUCTION = 200
_TOLERANCE = 1e-12
_MAX_NEWTON_STEPS = 200


def solve_by_column_generation(
    columns: FloatArray, initial_scores: FloatArray, fit: Callable[[FloatArray], Fit]
) -> FloatArray:
    """Minimize over the simplex, starting from the columns with the lowest `initial_scores`.

    The optimum is sparse. So fit a small active set, and add the columns in whose direction the
    objective decreases. When there are none, the optimum of the active set is the global one.
    """
    active = np.argsort(initial_scores, kind="stable")[:_INITIAL_ACTIVE_COUNT]
    while True:
        active_columns = columns[:, active]
        active_weights, row_gradient = fit(active_columns)
        gradient = row_gradient @ columns
        gain = gradient[active] @ active_weights - gradient
        gain[active] = 0
        improving_count = np.count_nonzero(
            gain > _TOLERANCE * np.abs(row_gradient) @ np.abs(active_columns @ active_weights)
        )
        if not improving_count:
            weights = np.zeros(columns.shape[1])
            weights[active] = active_weights
            return weights
        max_added_count = max(_INITIAL_ACTIVE_COUNT, np.count_nonzero(active_weights))
        active = np.append(active, np.argsort(-gain)[: min(improving_count, max_added_count)])


def reduce_rows(columns: FloatArray) -> FloatArray:
    """Return a square R with ‖R · w‖ = ‖columns · w‖, or `columns` if that is ill-conditioned."""
    if len(columns) < 2 * columns.shape[1] or columns.shape[1] > _MAX_COLUMNS_FOR_REDUCTION:
        return columns
    with np.errstate(all="ignore"):
        gram_matrix = columns.T @ columns
    norms = np.sqrt(gram_matrix.diagonal())
    if not ((norms > 1e-100) & (norms < 1e100)).all():
        return columns
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix / norms / norms[:, None])
    rows: FloatArray = np.sqrt(np.abs(eigenvalues))[:, None] * eigenvectors.T * norms
    return rows if eigenvalues[0] > 1e-5 * eigenvalues[-1] else columns


def solve_convex_least_squares(errors: FloatArray) -> Fit:
    """Minimize ‖errors · w‖² over the simplex.

    The objective is homogeneous, so the minimizer of ‖errors · v‖² + (1 − Σv)² over v ≥ 0 is a
    multiple of the solution, and one non-negative least-squares fit finds it.
    """
    scaled, scales = _scale_columns(errors)
    relative_scales = scales.min() / scales
    system = np.vstack([np.linalg.qr(scaled, mode="r") / np.sqrt(len(scaled)), relative_scales])
    target = np.append(np.zeros(len(system) - 1), 1)
    solution = _import_optimize().nnls(system, target, maxiter=30 * len(scales))[0]
    weights = _normalize_weights(solution * relative_scales)
    return weights, errors @ weights / scales.min()


def solve_convex_pinball(errors: FloatArray, levels: FloatArray) -> Fit:
    """Minimize the pinball loss of errors · w, with a level for each row, over the simplex.

    The dual has a constraint per expert rather than per round: find the d in
    [−level, 1 − level] that maximizes the minimum of d · errors over the experts.
    """
    scaled, scales = _scale_columns(errors)
    relative_scales = scales.min() / scales
    dual = _solve_linear_program(
        np.append(np.zeros(len(scaled)), -1),
        A_ub=np.column_stack([-scaled.T, relative_scales]),
        b_ub=np.zeros(len(scales)),
        bounds=np.vstack([np.column_stack([-levels, 1 - levels]), [-np.inf, np.inf]]),
    )
    return _normalize_weights(-dual.ineqlin.marginals * relative_scales), dual.x[:-1]


def solve_stacking(densities: FloatArray) -> Fit:
    """Maximize Σ ln(densities · w) over the simplex, by Newton's method.

    With S the densities divided by the pooled density, the quadratic model of the objective is
    −‖(S − 2) w‖²/2, so each step is a least-squares fit on the simplex. The maximum column mean of
    S, minus 1, bounds the optimality gap, and is the stopping criterion.
    """
    weights = np.full(densities.shape[1], 1 / densities.shape[1])
    for _ in range(_MAX_NEWTON_STEPS):
        pooled = densities @ weights
        ratios = densities / pooled[:, None]
        if ratios.mean(axis=0).max() - 1 < _TOLERANCE:
            break
        target = solve_convex_least_squares(reduce_rows(ratios - 2))[0]
        step = _find_step_size(ratios @ target)
        if step == 0:  # The remaining improvement is below the rounding error.
            break
        weights = (1 - step) * weights + step * target
    else:
        raise RuntimeError(f"stacking did not converge in {_MAX_NEWTON_STEPS} Newton steps")
    return weights, -1 / pooled


def _find_step_size(ratios: FloatArray) -> float:
    """Maximize Σ ln(1 − step + step · ratios) over steps in [0, 1]."""

    def compute_derivative(step: float) -> float:
        return float(np.mean((ratios - 1) / (1 - step + step * ratios)))

    # At the optimum every ratio is at least 1 / len(ratios), so this limit never excludes it.
    max_step = 1 if ratios.min() > 0.5 / len(ratios) else 1 - 0.5 / len(ratios)
    if compute_derivative(0) <= 0:
        return 0
    return (
        max_step
        if compute_derivative(max_step) >= 0
        else float(_import_optimize().brentq(compute_derivative, 0, max_step))
    )


def solve_convex_smooth(
    columns: FloatArray, objective: Callable[[FloatArray], tuple[float, FloatArray]]
) -> Fit:
    """Find a local minimum of objective(columns · w), from the first column and from the mean."""
    column_count = columns.shape[1]

    def compute_value_and_gradient(weights: FloatArray) -> tuple[float, FloatArray]:
        value, row_gradient = objective(columns @ _normalize_weights(weights))
        gradient = row_gradient @ columns
        return value, gradient - gradient @ _normalize_weights(weights)

    starts = [np.eye(1, column_count)[0], np.full(column_count, 1 / column_count)]
    solutions = [
        _import_optimize()
        .minimize(
            compute_value_and_gradient,
            start,
            jac=True,
            method="SLSQP",
            bounds=[(0, 1)] * column_count,
            constraints=_import_optimize().LinearConstraint(np.ones(column_count), 1, 1),
            options={"ftol": 1e-15, "maxiter": 1000},
        )
        .x
        for start in starts
    ]
    weights = _normalize_weights(
        min(starts + solutions, key=lambda w: compute_value_and_gradient(w)[0])
    )
    return weights, objective(columns @ weights)[1]


def solve_linear(
    forecasts: FloatArray, outcomes: FloatArray, levels: FloatArray | None = None
) -> FloatArray:
    """Regress without an intercept: least squares, or the pinball loss at each row's level.

    Forecasts of one target are nearly collinear, so the fit uses an orthonormal basis, and the
    linear program only corrects the least-squares fit.
    """
    scaled, scales = _scale_columns(forecasts)
    basis, singular_values, rotation = np.linalg.svd(scaled, full_matrices=False)
    rank = np.count_nonzero(
        singular_values > singular_values[0] * np.finfo(float).eps * np.sqrt(max(scaled.shape))
    )
    basis, singular_values, rotation = basis[:, :rank], singular_values[:rank], rotation[:rank]
    coordinates = outcomes @ basis
    residuals = outcomes - basis @ coordinates
    if levels is not None and 0 < rank < len(outcomes) and residuals.any():
        residual_scale, basis_scale = np.abs(residuals).mean(), np.sqrt(len(outcomes))
        dual = _solve_linear_program(
            residuals / residual_scale,
            A_eq=basis.T * basis_scale,
            b_eq=np.zeros(rank),
            bounds=np.column_stack([-levels, 1 - levels]),
        )
        coordinates += dual.eqlin.marginals * basis_scale * residual_scale
    weights: FloatArray = (coordinates / singular_values) @ rotation / scales
    return weights


def _solve_linear_program(cost: FloatArray, **constraints: FloatArray) -> Any:
    result = _import_optimize().linprog(
        cost, method="highs-ipm", options={"presolve": False}, **constraints
    )
    if not result.success:
        raise RuntimeError(f"the linear program was not solved: {result.message}")
    return result


def _scale_columns(columns: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Divide each column by its mean absolute value. A zero column gets the minimum scale."""
    scales = np.abs(columns).mean(axis=0)
    scales[scales == 0] = scales[scales > 0].min() if scales.any() else 1
    return columns / scales, scales


def _normalize_weights(weights: FloatArray) -> FloatArray:
    weights = np.maximum(weights, 0)
    normalized: FloatArray = weights / weights.sum()
    return normalized


def _import_optimize() -> Any:
    return import_optional("scipy.optimize", extra="scipy")

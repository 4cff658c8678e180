"""The local rate: the maximum learning rate that the game allows near one forecast.

A game is η-mixable when the surface exp(−η u(λ(·, γ))) bounds a convex set. Let n be the normal
of the surface λ(·, γ) and II its second fundamental form. Then the condition at γ is that

    II(v) + Σₖ nₖ (u″/u′)(λₖ) vₖ²  ≥  η Σₖ nₖ u′(λₖ) vₖ²    for every v with n·v = 0,

so the local rate is the minimum generalized eigenvalue of two quadratic forms. With two outcomes
there is one direction v; more outcomes add the directions among the improbable ones.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

import numpy as np

from quasisum import generators
from quasisum._utils.validation import FloatArray
from quasisum.theory._games import compute_group_losses

# A smaller slope may have lost precision to underflow.
MIN_SLOPE = 1e-250
# Finite-difference steps in ln x. A table is less smooth than a formula. Its step also equals the
# spacing of the dense search grid, so every kink lies within the stencil of some grid point.
FORMULA_STEP, TABLE_STEP = 1e-4, 4e-3


@dataclass(frozen=True)
class GeneratorDerivatives:
    """Numerical derivatives of u, with `error_multiple` times its error bound added to u″."""

    generator: generators.Generator
    error_multiple: int

    def __call__(self, x: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return u′(x) and the convexity u″(x)/u′(x), which is NaN where u′ underflows."""
        if isinstance(self.generator, generators.Custom):
            slope, elasticity = _compute_elasticity(self.generator, x, TABLE_STEP)
            error = np.interp(x, *_estimate_table_error(self.generator)) * (1 + np.abs(elasticity))
        else:
            slope, elasticity = _compute_elasticity(self.generator, x, FORMULA_STEP)
            error = 1e-10 + 1e-8 * (np.abs(elasticity) + np.minimum(x, 1))
        return slope, (elasticity + self.error_multiple * error) / x


def _compute_elasticity(
    generator: generators.Generator, x: FloatArray, step: float
) -> tuple[FloatArray, FloatArray]:
    """Return u′(x), and the elasticity x·u″(x)/u′(x) by a central difference in ln x."""
    lower, slope, upper = generator.slope(np.multiply.outer(np.exp([-step, 0, step]), x))
    return slope, np.where(lower > MIN_SLOPE, np.log(upper / lower) / (2 * step), np.nan)


@lru_cache(maxsize=4)
def _estimate_table_error(generator: generators.Generator) -> tuple[FloatArray, FloatArray]:
    """Return a grid of x and a bound on the error of a table's elasticity at each point."""
    x = np.exp(np.arange(np.log(1e-20), np.log(1e5), 2 * TABLE_STEP))
    elasticity = _compute_elasticity(generator, x, TABLE_STEP)[1]
    # The fourth difference removes the smooth part of the elasticity and amplifies its noise.
    x, roughness = x[2:-2], np.nan_to_num(np.abs(np.diff(elasticity, 4))) / 2
    # A formula such as exp(x) − 1 has rounding noise near 0, which grows as 1/x. Roughness above
    # that level is a true kink, and must not be discounted.
    roughness[x > 0.01] = roughness[(x > 0.005) & (x <= 0.01)].max()
    rounding_error = np.maximum.accumulate(roughness[::-1])[::-1]
    # The truncation error of the central difference vanishes with the elasticity, near x = 0.
    truncation_error = 1e-5 * np.fmax.accumulate(np.nan_to_num(np.abs(elasticity[4:]))).clip(0, 1)
    return x, rounding_error.clip(1e-8 + truncation_error, 0.01 + 1e-9 / x)


def compute_interval_rate(
    derivatives: GeneratorDerivatives, power: int, distances: FloatArray
) -> FloatArray:
    """Return the local rate for two outcomes at `distances` on opposite sides of the forecast."""
    slope, convexity = derivatives(distances**power)
    loss_slope = power * distances ** (power - 1)
    numerator = ((power - 1) / distances + convexity * loss_slope).sum(0)
    return _zero_on_overflow(numerator / (slope * loss_slope).sum(0), slope)


def compute_class_rate(
    derivatives: GeneratorDerivatives, loss_name: str, probabilities: FloatArray, sizes: FloatArray
) -> FloatArray:
    """Return the local rate at a forecast with two or three groups of classes."""
    slope, convexity = derivatives(compute_group_losses(loss_name, probabilities, sizes))
    normal, curvature = _compute_surface_geometry(loss_name, probabilities, sizes)
    left_diagonal = curvature + normal * convexity
    right_diagonal = normal * slope

    def evaluate_left_form(v: FloatArray, w: FloatArray) -> FloatArray:
        if loss_name != "brier":
            return np.asarray((sizes * left_diagonal * v * w).sum(0))
        # For Brier loss, II is half the scatter of v about its mean, summed over pairs of groups.
        pairs = combinations(range(len(sizes)), 2)
        scatter = sum(sizes[g] * sizes[h] * (v[g] - v[h]) * (w[g] - w[h]) for g, h in pairs)
        generator_term = (sizes * normal * convexity * v * w).sum(0)
        return np.asarray(scatter / (2 * sizes.sum(0)) + generator_term)

    basis = [_build_direction(group, sizes * normal, slope) for group in range(len(sizes) - 1)]
    between_groups = evaluate_left_form(basis[0], basis[0])
    if len(basis) == 2:
        between_groups = _compute_min_eigenvalue(
            between_groups, evaluate_left_form(*basis), evaluate_left_form(basis[1], basis[1])
        )
    within_groups = np.where(sizes > 1, left_diagonal / right_diagonal, np.inf)
    return _zero_on_overflow(np.fmin(between_groups, np.fmin.reduce(within_groups)), slope)


def compute_log_tail_rate(
    derivatives: GeneratorDerivatives, class_count: int, loss: FloatArray
) -> FloatArray:
    """Return the limit of the local rate under log loss, for classes of probability exp(−loss)."""
    slope, convexity = derivatives(loss)
    near_zero = np.array([1e-6])
    top_class_term = derivatives(near_zero)[1] * near_zero
    if class_count > 2:
        # A direction between two improbable classes leaves the top class unchanged.
        top_class_term = np.fmin(top_class_term, 0)
    return _zero_on_overflow((1 + convexity + top_class_term) / slope, slope[None])


def is_superlinear(generator: generators.Generator) -> bool:
    """Estimate whether u(x)/x is unbounded: whether u′ grows faster than x^0.001 at x = 1e4."""
    with np.errstate(all="ignore"):
        slope, next_slope = np.asarray(generator.slope(np.array([1e4, 2e4])))
    return not (np.isfinite(next_slope) and next_slope <= slope * 2**1e-3)


def _compute_surface_geometry(
    loss_name: str, probabilities: FloatArray, sizes: FloatArray
) -> tuple[FloatArray, FloatArray | float]:
    """Return the normal n, and II along a direction within one group."""
    if loss_name == "log":
        return probabilities, probabilities
    if loss_name == "brier":
        return probabilities, 0.5
    if loss_name == "spherical":
        return probabilities / np.sqrt((sizes * probabilities**2).sum(0)), 1.0
    return np.ones_like(probabilities), 0.0


def _build_direction(group: int, normal: FloatArray, slope: FloatArray) -> FloatArray:
    """Return the tangent direction that transfers loss from `group` to all later groups.

    These directions are orthonormal under the right-hand form, so the eigenproblem is standard.
    """
    later = slice(group + 1, None)
    direction = np.zeros_like(slope)
    direction[group] = -1 / normal[group]
    direction[later] = 1 / (slope[later] * (normal[later] / slope[later]).sum(0))
    unit_direction: FloatArray = direction / np.sqrt((normal * slope * direction**2).sum(0))
    return unit_direction


def _compute_min_eigenvalue(a: FloatArray, b: FloatArray, d: FloatArray) -> FloatArray:
    """Return the minimum eigenvalue of the matrix [[a, b], [b, d]]."""
    # Divide the determinant by the maximum, because the two can differ by orders of magnitude.
    maximum = (a + d) / 2 + np.hypot((a - d) / 2, b)
    minimum: FloatArray = np.fmin(a * (d / maximum) - b * (b / maximum), np.fmin(a, d))
    return minimum


def _zero_on_overflow(rate: FloatArray, slope: FloatArray) -> FloatArray:
    return np.where(np.isposinf(slope).any(0), 0.0, rate)

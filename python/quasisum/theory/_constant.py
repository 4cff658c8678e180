"""The mixability constant c(η)."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial

import numpy as np

from quasisum import generators, losses
from quasisum._utils import validation
from quasisum._utils.validation import FloatArray
from quasisum.theory._curvature import GeneratorDerivatives, compute_log_tail_rate, is_superlinear
from quasisum.theory._games import (
    SUPPORTED_CLASS_LOSSES,
    compute_group_losses,
    compute_sigmoid_pair,
    get_exponent,
    get_interval_game,
    get_outcome_count,
)
from quasisum.theory._rate import max_eta
from quasisum.theory._search import maximize_in_unit_cube, maximize_on_grid
from quasisum.theory._value import Value

INFINITE_CONSTANT = Value(math.inf, exact=True)

# Maps the probabilities and the sizes of the groups of classes to the loss in each group.
type GroupLoss = Callable[[FloatArray, FloatArray], FloatArray]


def mixability_constant(
    loss: losses.Loss | str,
    generator: generators.Generator | str = "sum",
    *,
    eta: float,
    classes: int = 2,
) -> Value:
    """Return c(η), the minimum c ≥ 1 such that every mixture has a prediction with u(λ) ≤ c·Ψ.

    It is 1 up to `max_eta`, and infinite if no such c exists. The result's `.exact` is True for a
    closed form and False for a numerical estimate. An estimate is the c of the worst mixture that
    a search found, so it is a lower bound. A run's certificate does not depend on it.

    Args:
        loss: A loss or its name.
        generator: The generator u or its name.
        eta: The learning rate η, above 0.
        classes: The number of classes, at least 2. Only the class losses use it.

    >>> round(mixability_constant("linear", eta=1), 6)
    1.316186
    >>> mixability_constant("log", generators.Power(2), eta=0.5)
    inf
    """
    loss = losses.resolve(loss)
    class_count = get_outcome_count(loss, classes)
    eta = validation.validate_real("eta", eta, gt=0)
    return _compute_constant(loss, generators.resolve(generator), eta, class_count)


@lru_cache(maxsize=256)
def _compute_constant(
    loss: losses.Loss, generator: generators.Generator, eta: float, class_count: int
) -> Value:
    if loss.kind in ("cdf", "density") and not generator.is_sum:
        raise ValueError(
            f"loss={loss.name!r} has a known constant only under the plain sum, "
            f"got generator={generator.name!r}"
        )
    max_rate = max_eta(loss, generator, classes=class_count)
    if eta <= max_rate:
        return Value(1.0, max_rate.exact)
    if loss._kernel_name in SUPPORTED_CLASS_LOSSES:
        return _compute_class_constant(loss._kernel_name, generator, eta, class_count)
    if isinstance(loss, losses.CRPS):
        # The CRPS integrates square losses over the grid, and for constant CDFs they are all equal.
        width = math.sqrt(loss.grid[-1] - loss.grid[0])
        return _compute_interval_constant(2, width, generator, eta)
    if game := get_interval_game(loss):
        return _compute_interval_constant(*game, generator, eta)
    if loss.kind == "class" or not max_rate.exact:
        raise ValueError(f"loss={loss.name!r} has no known constant at eta={eta:g}")
    # With unbounded outcomes, any prediction can be arbitrarily far from one of two experts.
    return INFINITE_CONSTANT


def _compute_class_constant(
    loss_name: str, generator: generators.Generator, eta: float, class_count: int
) -> Value:
    p = get_exponent(generator)
    if loss_name == "linear" and p == 1:
        # More than two classes only lower the ratio.
        return _compute_interval_constant(1, 1.0, generator, eta)
    tail_limit = 1.0
    if loss_name == "log":
        if p == 1:
            return Value(eta, exact=True)
        # Two one-hot experts with weights 1 − ε and ε require c ≈ η·u(ln 1/ε) / ln(1/ε).
        if isinstance(generator, generators.Exponential) or (p is not None and p > 1):
            return INFINITE_CONSTANT
        if is_superlinear(generator):
            return Value(math.inf)
        derivatives = GeneratorDerivatives(generator, error_multiple=0)
        with np.errstate(all="ignore"):
            tail_limit = eta / compute_log_tail_rate(derivatives, 2, np.array([1e4]))[0]

    group_loss = partial(compute_group_losses, loss_name)
    maximize_ratio = cache(partial(_maximize_cost_ratio, group_loss, generator, eta))
    tail_sizes = np.union1d(
        np.arange(1, min(class_count, 5)), np.geomspace(1, class_count - 1, 8).round()
    )
    max_ratio = maximize_on_grid(lambda tail_size: maximize_ratio(round(tail_size)), tail_sizes)
    return Value(max(1.0, tail_limit, max_ratio))


def _compute_interval_constant(
    power: int, width: float, generator: generators.Generator, eta: float
) -> Value:
    p = get_exponent(generator)
    if p is not None and power * p == 1:
        rate = eta * width ** (power * p)
        return Value(max(1.0, -rate / (2 * math.log1p(math.expm1(-rate) / 2))), exact=True)

    @cache
    def maximize_ratio(log_distance: float) -> float:
        def compute_losses(probabilities: FloatArray, sizes: FloatArray) -> FloatArray:
            positions = compute_group_losses("linear", probabilities, sizes)
            return (math.exp(log_distance) * positions) ** power

        return _maximize_cost_ratio(compute_losses, generator, eta, 1)

    # Pairs of outcomes suffice. Under a power, a closer pair is equivalent to a smaller η.
    log_width_ratios = np.array([0.0] if p is not None else [0, 0.3, 0.7, 1.2, 2, 3, 5, 8, 12])
    return Value(max(1.0, maximize_on_grid(maximize_ratio, math.log(width) - log_width_ratios)))


def _maximize_cost_ratio(
    loss: GroupLoss, generator: generators.Generator, eta: float, tail_size: int
) -> float:
    """Maximize the required c over mixtures with one top class and a symmetric tail of classes.

    Ψ then has two values, so the optimal prediction lies on a curve, and a mixture of two expert
    types attains every extreme Ψ.
    """
    sizes = np.array([[1.0], [tail_size]])

    def compute_learner_costs(top_logit: FloatArray) -> FloatArray:
        return np.asarray(generator(loss(compute_sigmoid_pair(top_logit) / sizes, sizes)))

    def compute_ratio(point: FloatArray) -> FloatArray:
        types = [_decode_expert_type(loss, tail_size, part) for part in np.split(point[1:], 2)]
        type_weights = compute_sigmoid_pair(_to_logit(point[0]).clip(-690, 690))
        pairs = zip(type_weights, types, strict=True)
        weights = np.hstack([weight * fractions for weight, (fractions, _) in pairs])
        costs = generator(np.hstack([type_losses for _, type_losses in types]))
        psi = _compute_soft_minimum(weights, eta * costs) / eta
        top_logit = np.interp(np.log(psi[1]) - np.log(psi[0]), log_cost_ratios, top_logits)
        # One ratio increases with top_logit and the other decreases, so their minimum is at most c.
        ratio = (compute_learner_costs(top_logit) / psi).min(0)
        return np.where(psi.min(0) > 1e-280, ratio, np.nan)

    with np.errstate(all="ignore"):
        top_logits = np.sinh(np.linspace(-1, 1, 40001) * np.arcsinh(700)) - math.log(tail_size)
        log_cost_ratios = np.diff(np.log(compute_learner_costs(top_logits)), axis=0)[0]
        is_finite = np.isfinite(log_cost_ratios)
        if not is_finite.any():
            # Every cost has overflowed or underflowed.
            return math.inf if compute_learner_costs(np.zeros(1)).max() > 1 else 1.0
        top_logits, log_cost_ratios = top_logits[is_finite], log_cost_ratios[is_finite]
        return maximize_in_unit_cube(compute_ratio, 3 if tail_size == 1 else 7)


def _decode_expert_type(
    loss: GroupLoss, tail_size: int, point: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Decode a forecast that is uniform on a subset of the tail, in all permutations of the tail.

    Return the fraction of those experts that incur each of two losses, and the losses. Both have
    shape (2 outcomes: top class and tail class, 2 losses, point count).
    """
    top, complement = compute_sigmoid_pair(_to_logit(point[0]))
    ones = np.ones_like(top)
    subset_size = (tail_size ** point[1]).round() if tail_size > 1 else ones
    subset_logit = np.where(subset_size < tail_size, _to_logit(point[-1]), np.inf)
    sizes = np.stack([ones, subset_size, tail_size - subset_size])
    group_probabilities = np.vstack([top, complement * compute_sigmoid_pair(subset_logit)])
    group_losses = loss(group_probabilities / sizes.clip(1), sizes)
    return np.array([[ones, 0 * ones], sizes[1:] / tail_size]), group_losses[[[0, 0], [1, 2]]]


def _to_logit(coordinate: FloatArray) -> FloatArray:
    """Map [0, 1] onto the real line, most densely near 0."""
    return np.asarray(2 * np.tan(np.pi * (coordinate - 0.5)))


def _compute_soft_minimum(weights: FloatArray, costs: FloatArray) -> FloatArray:
    """Return −ln Σ w·exp(−cost) over axis 1, to full relative precision."""
    sum_minus_one = (weights * np.expm1(-costs)).sum(1)
    log_sum = np.logaddexp.reduce(np.log(weights) - costs, axis=1)
    return np.asarray(-np.where(sum_minus_one > -0.5, np.log1p(sum_minus_one), log_sum))

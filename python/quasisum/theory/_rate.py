"""The maximum mixable learning rate."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from quasisum import generators, losses
from quasisum._utils.validation import FloatArray
from quasisum.theory._curvature import (
    GeneratorDerivatives,
    compute_class_rate,
    compute_interval_rate,
    compute_log_tail_rate,
    is_superlinear,
)
from quasisum.theory._games import (
    SUPPORTED_CLASS_LOSSES,
    compute_sigmoid_pair,
    get_exponent,
    get_interval_game,
    get_outcome_count,
)
from quasisum.theory._search import find_grid_minimum
from quasisum.theory._value import Value

ZERO_RATE = Value(0.0, exact=True)
# A larger logit rounds its probability to 1.
MAX_LOGIT = 36.0
# Reduces an estimate by more than the error of the search.
RATE_SAFETY_FACTOR = 1 - 1e-7
# The multiple of the derivatives' error bound that is subtracted; see `_estimate_min_rate`.
ERROR_MARGIN = 6
# The maximum rate that the rules accept.
MAX_ETA = 1e300

# The local rate as a function of GeneratorDerivatives and coordinates, and a grid per coordinate.
type SearchSpace = tuple[Callable[..., FloatArray], list[FloatArray]]


def max_eta(
    loss: losses.Loss | str, generator: generators.Generator | str = "sum", *, classes: int = 2
) -> Value:
    """Return η*, the maximum learning rate at which u∘loss is mixable, or 0 if there is none.

    At η ≤ η* the Aggregating Algorithm's regret in u∘loss is at most ln(N)/η after any number of
    rounds. The result's `.exact` is True for a closed form and False for a numerical estimate,
    which is rounded down.

    Args:
        loss: A loss or its name. The floor of the log loss is ignored.
        generator: The generator u or its name.
        classes: The number of classes, at least 2. Only the class losses use it.

    >>> max_eta("log"), max_eta("log").exact
    (1.0, True)
    >>> max_eta(losses.Square(bounds=(0, 10)))
    0.02
    >>> [round(max_eta("log", "focal", classes=k), 3) for k in (2, 3)]
    [2.475, 0.783]
    >>> max_eta("log", generators.Power(2))
    0.0
    """
    loss = losses.resolve(loss)
    return _compute_max_eta(loss, generators.resolve(generator), get_outcome_count(loss, classes))


@lru_cache(maxsize=256)
def _compute_max_eta(loss: losses.Loss, generator: generators.Generator, class_count: int) -> Value:
    if game := get_interval_game(loss):
        return _compute_interval_eta(*game, generator)
    if generator.is_sum and loss.plain_rate is not None:
        return Value(loss.plain_rate, exact=True)
    if loss._kernel_name in SUPPORTED_CLASS_LOSSES:
        return _compute_class_eta(loss._kernel_name, generator, class_count)
    if loss.plain_rate == 0 and loss.kind in ("point", "quantile"):
        return ZERO_RATE  # With unbounded outcomes, the game is mixable under no generator.
    return Value(0.0)  # Not exact: no rate is known, but one may exist.


def _compute_class_eta(loss_name: str, generator: generators.Generator, class_count: int) -> Value:
    p = get_exponent(generator)
    if loss_name == "log":
        if isinstance(generator, generators.Exponential) or (p is not None and p > 1):
            return ZERO_RATE
        if is_superlinear(generator):
            return Value(0.0)
    elif p is not None:
        if p <= (1 if loss_name == "linear" else 0.5):
            return ZERO_RATE
        if class_count == 2 and loss_name == "linear":
            return _compute_interval_eta(1, 1.0, generator)
        if class_count == 2 and loss_name == "brier":
            # With two classes, Brier loss is twice the square loss.
            square_rate = _compute_interval_eta(2, 1.0, generator)
            return Value(square_rate / 2**p, square_rate.exact)
        if loss_name == "linear":
            return Value((p - 1) / p, exact=True)
    return _estimate_min_rate(generator, _build_class_spaces(loss_name, class_count))


def _compute_interval_eta(power: int, width: float, generator: generators.Generator) -> Value:
    p = get_exponent(generator)
    if p is None:
        return _estimate_min_rate(generator, _build_interval_spaces(power, width))
    # For |γ − y|^q on [0, 1], η* = (q − 1)/q divided by max γ(1 − γ)(γ^(q−1) + (1 − γ)^(q−1)).
    q = power * p
    if q <= 1:
        return ZERO_RATE
    if q <= 3:
        unit_rate = Value((q - 1) / q * 2**q, exact=True)
    elif q == 4:
        unit_rate = Value(9.0, exact=True)
    else:
        unit_rate = _estimate_min_rate(generator, _build_interval_spaces(power, 1.0)[:1])
    with np.errstate(all="ignore"):
        rate = float(np.nan_to_num(np.divide(unit_rate, np.power(width, q))))
    return Value(min(rate, MAX_ETA), unit_rate.exact and 0 < rate <= MAX_ETA)


def _build_class_spaces(loss_name: str, class_count: int) -> list[SearchSpace]:
    """List the forecasts that can minimize the local rate.

    Each has a top class, possibly a second class, and a tail of equally probable classes. All
    other classes have probability 0.
    """

    def compute_two_group_rate(
        tail_size: int, derivatives: GeneratorDerivatives, top_logit: FloatArray
    ) -> FloatArray:
        sizes = np.array([[1.0], [tail_size]])
        probabilities = compute_sigmoid_pair(top_logit) / sizes
        return compute_class_rate(derivatives, loss_name, probabilities, sizes)

    def compute_three_group_rate(
        derivatives: GeneratorDerivatives,
        top_logit: FloatArray,
        second_logit: FloatArray,
        log_tail_size: FloatArray,
    ) -> FloatArray:
        top, complement = compute_sigmoid_pair(top_logit)
        sizes = np.stack([np.ones_like(top), np.ones_like(top), np.exp(log_tail_size).round()])
        probabilities = np.vstack([top, complement * compute_sigmoid_pair(second_logit)]) / sizes
        rate = compute_class_rate(derivatives, loss_name, probabilities, sizes)
        # A probability near 1 is well conditioned only in group 0, which covers it by symmetry.
        return np.where(probabilities[1:].max(0) > 0.75, np.nan, rate)

    def compute_tail_rate(derivatives: GeneratorDerivatives, loss: FloatArray) -> FloatArray:
        return compute_log_tail_rate(derivatives, class_count, loss)

    spaces: list[SearchSpace] = [(partial(compute_two_group_rate, 1), [_build_dense_logits()])]
    if class_count > 2:
        coarse_logits = np.sinh(np.linspace(-1, 1, 33) * math.asinh(MAX_LOGIT))
        log_tail_sizes = np.log(np.unique(np.geomspace(1, class_count - 2, 8).round()))
        spaces += [
            (partial(compute_two_group_rate, 2), [_build_dense_logits() - math.log(2)]),
            (compute_three_group_rate, [coarse_logits, coarse_logits, log_tail_sizes]),
        ]
    if loss_name == "log":
        spaces.append((compute_tail_rate, [np.geomspace(MAX_LOGIT, 1e4, 1500)]))
    return spaces


def _build_interval_spaces(power: int, width: float) -> list[SearchSpace]:
    """List the pairs of outcomes: first the two bounds, then all pairs at a smaller distance.

    Each outcome restricts the prediction to an interval, so by Helly's theorem pairs suffice.
    """

    def compute_pair_rate(
        derivatives: GeneratorDerivatives,
        position_logit: FloatArray,
        log_width_ratio: FloatArray | float = 0.0,
    ) -> FloatArray:
        distances = width * np.exp(-log_width_ratio) * compute_sigmoid_pair(position_logit)
        return compute_interval_rate(derivatives, power, distances)

    coarse_grid = np.sinh(np.linspace(0, np.arcsinh(MAX_LOGIT), 80))
    return [
        (compute_pair_rate, [_build_dense_logits()]),
        (compute_pair_rate, [coarse_grid, coarse_grid]),
    ]


def _build_dense_logits() -> FloatArray:
    return np.linspace(0, MAX_LOGIT, 9001)


def _estimate_min_rate(generator: generators.Generator, spaces: list[SearchSpace]) -> Value:
    """Return a lower estimate of the infimum of the local rate.

    The search adds the error bound to u″, so that noise cannot create a false minimum. That raises
    the local rate by a bias b. If the infimum is a limit as the loss x → 0, the bias also stops
    the search early: with a rate of η* + a·xᵏ and b ∝ x⁻ᵐ, the minimum found is η* + (1 + m/k)·b.
    Rounding noise has m ≤ 2 and the losses have k ≥ 1/2, so that is at most η* + 5b, and the true
    error of u″ adds at most b. A game with zero curvature gets exactly 0.
    """
    biased = GeneratorDerivatives(generator, error_multiple=1)
    doubly_biased = GeneratorDerivatives(generator, error_multiple=2)
    rates = []
    with np.errstate(all="ignore"):
        for compute_rate, axes in spaces:
            point = find_grid_minimum(partial(compute_rate, biased), axes)
            rate = compute_rate(biased, *point)[0]
            bias = compute_rate(doubly_biased, *point)[0] - rate
            rates.append(rate - ERROR_MARGIN * bias)
    min_rate = float(np.fmin.reduce(rates))
    return Value(min_rate * RATE_SAFETY_FACTOR if 0 < min_rate < np.inf else 0.0)

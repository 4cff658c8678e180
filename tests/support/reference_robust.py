"""Reference learners that are based on the median, in pure Python."""

import math
import statistics
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

from support.reference_formulas import normalize


def compute_weighted_median(values, weights):
    """Return the midpoint of the minimizers of Σ w·|m − value|, with weights to 10 digits."""
    pairs = sorted(
        (value, Fraction(f"{weight:.10g}")) for value, weight in zip(values, weights, strict=True)
    )
    ranks = list(accumulate(weight for _, weight in pairs))
    half, tolerance = ranks[-1] / 2, ranks[-1] / 10**9
    lower, upper = (
        next(value for (value, _), rank in zip(pairs, ranks, strict=True) if rank > threshold)
        for threshold in (half - tolerance, half + tolerance)
    )
    return (lower + upper) / 2


class Median:
    def __init__(self, prior):
        self.prior = prior

    def predict_round(self, x, awake):
        weights = [p * a for p, a in zip(self.prior, awake, strict=True)]
        return [compute_weighted_median(column, weights) for column in zip(*x, strict=True)], None

    def update_state(self, x, awake, y, prediction, record):
        pass


class RelativeLoss:
    """Recomputes the discounted sums from the whole history in every round."""

    def __init__(self, cost, prior, rule, baseline):
        self.cost, self.prior, self.rule, self.baseline = cost, prior, rule, baseline
        # The costs are this power of a distance.
        self.degree = (2 if cost.loss.name == "square" else 1) * getattr(cost.generator, "p", 1)
        self.history = []

    def compute_ratio(self, n):
        if not self.history:
            return 1
        total_cost = total_discount = expert_cost = baseline_cost = 0
        for age, (awake, expert_costs, round_cost) in enumerate(reversed(self.history)):
            discount = (1 - self.rule.forget) ** age
            total_discount += discount
            total_cost += discount * round_cost
            expert_cost += discount * awake[n] * expert_costs[n]
            baseline_cost += discount * awake[n] * round_cost
        half_round = total_cost / total_discount / 2
        return ((expert_cost + half_round) / (baseline_cost + half_round)) ** (1 / self.degree)

    def predict_round(self, x, awake):
        weights = [
            awake[n] * prior * self.compute_ratio(n) ** -self.rule.exponent
            for n, prior in enumerate(self.prior)
        ]
        return self.cost.compute_mixture(normalize(weights), x), None

    def update_state(self, x, awake, y, prediction, record):
        if self.baseline is not None:
            prediction, _ = self.baseline.predict_round(x, awake)
        baseline_cost = self.cost(prediction, y)
        self.history.append((awake, [self.cost(f, y) for f in x], baseline_cost))


@dataclass
class ClippedTree:
    """The node of a tree of rules that protects `inner` from outliers."""

    inner: object


class Clipped:
    """The outlier protection of `Auto`, as docs/aggregator.md states it."""

    def __init__(self, inner):
        self.inner, self.errors = inner, []

    def compute_mean_error(self, default):
        discounts = [0.95**age for age in reversed(range(len(self.errors)))]
        return statistics.fmean(self.errors, discounts) if self.errors else default

    def clip_points(self, x, awake_forecasts, median):
        """Return the clipped forecasts and the scale."""
        deviation = statistics.median(abs(value - median) for (value,) in awake_forecasts)
        radius = 10 * (self.compute_mean_error(deviation) + deviation)

        def clip(value):
            is_outlier = len(awake_forecasts) >= 3 and abs(value - median) > radius
            return median + radius**2 / (value - median) if is_outlier else value

        spread = statistics.fmean(abs(clip(value) - median) for (value,) in awake_forecasts)
        return [[clip(value)] for (value,) in x], self.compute_mean_error(spread) + spread

    def clip_quantiles(self, x, awake_forecasts, medians):
        """Return the clipped forecasts and the scale."""
        scale = max(medians[-1] - medians[0], 4 * self.compute_mean_error(0))
        radius = scale / 2 if len(awake_forecasts) >= 3 else math.inf
        return [
            [min(max(q, m - radius), m + radius) for q, m in zip(f, medians, strict=True)]
            for f in x
        ], scale

    def predict_round(self, x, awake):
        awake_forecasts = [f for f, a in zip(x, awake, strict=True) if a > 0]
        medians = [statistics.median(column) for column in zip(*awake_forecasts, strict=True)]
        if len(medians) == 1:
            clipped, scale = self.clip_points(x, awake_forecasts, medians[0])
        else:
            clipped, scale = self.clip_quantiles(x, awake_forecasts, medians)
        prediction, inner_record = self.inner.predict_round(clipped, awake)
        return prediction, (clipped, statistics.median(medians), scale, prediction, inner_record)

    def update_state(self, x, awake, y, prediction, record):
        clipped, center, scale, inner_prediction, inner_record = record
        entries = [entry for f, a in zip(x, awake, strict=True) if a > 0 for entry in f]
        if margin := 10 * max(scale, self.compute_mean_error(0)):
            y = min(max(y, min(entries) - margin), max(entries) + margin)
        self.errors.append(abs(y - center))
        self.inner.update_state(clipped, awake, y, inner_prediction, inner_record)

"""Reference pools of class probabilities."""

import math
from dataclasses import dataclass

import numpy as np

from quasisum import rules
from support.reference_formulas import compute_dot, compute_softmax, normalize

EPSILON = 2**-52


@dataclass
class Tempering:
    """The top rule of a tempered pool, whose only member is a weighted mean."""


class LogarithmicPool:
    """The exponents and then the slopes are one vector. The curvature is kept uninverted."""

    def __init__(self, loss, prior, smoothing, variances):
        self.prior, self.smoothing, self.term_count = prior, smoothing, len(variances)
        self.floor = max(getattr(loss, "floor", 0), EPSILON)
        self.coefficients = (prior + [0.0] * len(prior))[: self.term_count * len(prior)]
        self.variances = [variance for variance in variances for _ in prior]
        self.priors = prior * self.term_count
        self.learned_indices = [i for i, weight in enumerate(self.priors) if weight > 0]
        self.curvature = np.diag(
            [1 / (self.variances[i] * self.priors[i]) for i in self.learned_indices]
        )
        self.square_sums = [0.0] * len(self.priors)

    def compute_terms(self, x, awake):
        """Return, for each class, the values that the coefficients multiply."""
        offset = max(self.smoothing / len(x[0]), EPSILON)
        weights = [weight * a for weight, a in zip(self.prior, awake, strict=True)]
        weights = normalize(weights if any(weights) else awake)

        def impute_values(values):
            mean = compute_dot(weights, values)
            return [a * value + (1 - a) * mean for a, value in zip(awake, values, strict=True)]

        terms = []
        for column in zip(*x, strict=True):
            logs = [math.log((1 - self.smoothing) * p + offset) for p in column]
            terms.append((impute_values(logs) + impute_values(column))[: len(self.priors)])
        return terms

    def compute_probabilities(self, terms):
        return compute_softmax([compute_dot(self.coefficients, values) for values in terms])

    def predict_round(self, x, awake):
        probabilities = self.compute_probabilities(self.compute_terms(x, awake))
        return normalize([q + self.floor for q in probabilities]), None

    def update_state(self, x, awake, y, prediction, record):
        y, terms = int(y), self.compute_terms(x, awake)
        probabilities = self.compute_probabilities(terms)
        gradients = [
            compute_dot(probabilities, [values[y] - value for value in values])
            for values in zip(*terms, strict=True)
        ]
        if sum(weight > 0 for weight in self.prior) > 32:
            for i, (gradient, variance) in enumerate(zip(gradients, self.variances, strict=True)):
                self.square_sums[i] += gradient**2
                rate = self.priors[i] * variance / math.sqrt(0.5 + variance * self.square_sums[i])
                self.coefficients[i] += rate * gradient
            return
        complement = math.fsum(probabilities[:y] + probabilities[y + 1 :])
        gradients = [gradients[i] for i in self.learned_indices]
        self.curvature += np.outer(gradients, gradients) / (2 * complement)
        steps = np.linalg.solve(self.curvature, gradients).tolist()
        for i, step in zip(self.learned_indices, steps, strict=True):
            self.coefficients[i] += step


def expand_class_auto(linear_tree, boa, cost, class_count, is_mixable):
    """Return the documented tree of `Auto` for a class loss. `boa` is the default's BOA."""
    is_log_loss, is_sum = cost.loss.name == "log", cost.generator.is_sum
    if not is_log_loss and not is_sum:
        return linear_tree
    tracking = rules.FixedShare(gradient=False)
    if is_sum and class_count <= 32:
        tracking = Tempering(), [(1, tracking)]
    members = [(1, boa), (1, tracking), (2 if is_sum else 1, rules.LogLinear(linear_terms=True))]
    pools = boa, members + ([] if is_sum else [(1, rules.Mean())])
    if is_mixable:
        return rules.AA(), [(1, rules.AA()), (15, pools)]
    if is_log_loss:
        return pools
    return rules.MLpol(), [(15, pools), (1, rules.MLpol(gradient=False))]


def build_class_pool(rule, cost, prior):
    """Return the learner for a node of a tree if it is a class pool, and otherwise None."""
    if isinstance(rule, Tempering):
        return LogarithmicPool(cost.loss, prior, 0.01, [0.1])
    if isinstance(rule, rules.LogLinear):
        variances = [0.5, 4.5] if rule.linear_terms else [0.5]
        return LogarithmicPool(cost.loss, prior, rule.smoothing, variances)
    return None

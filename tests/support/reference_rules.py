"""The weight update of each rule, in pure Python."""

import math

from support.reference_formulas import (
    compute_dot,
    compute_softmax,
    find_root,
    find_simplex_threshold,
    normalize,
)

INFINITE_RATE = 1e300


class Mean:
    """Prior weights. Also accumulates each expert's Σr, Σr² and max|r| for subclasses."""

    def __init__(self, prior, forget=0):
        self.prior, self.forget, self.expert_indices = prior, forget, range(len(prior))
        self.regret_sums, self.squared_regret_sums, self.max_abs_regrets = (
            [0.0] * len(prior) for _ in range(3)
        )
        self.ln_n, self.round_count = math.log(max(len(prior), 2)), 0

    def compute_unnormalized_weights(self):
        return self.prior

    def compute_weights(self, awake):
        weights = (
            self.compute_unnormalized_weights()
            if compute_dot(self.compute_unnormalized_weights(), awake) > 0
            else self.prior
        )
        return normalize([a * v for a, v in zip(awake, weights, strict=True)])

    def update_state(self, regrets, awake, learner_cost):
        self.round_count += 1
        for n, r in enumerate(regrets):
            decay = 1 - self.forget * awake[n]
            self.regret_sums[n] = decay * self.regret_sums[n] + r
            self.squared_regret_sums[n] = decay * self.squared_regret_sums[n] + r * r
            self.max_abs_regrets[n] = max(decay * self.max_abs_regrets[n], abs(r))
            self.update_expert(n, r, decay)

    def update_expert(self, n, r, decay):
        pass


class Hedge(Mean):
    def __init__(self, prior, forget=0, eta=None, alpha=0, is_centered=False):
        super().__init__(prior, forget)
        self.is_self_tuned, self.eta, self.mixability_gap = eta is None, eta or INFINITE_RATE, 0.0
        self.alpha, self.is_centered = alpha, is_centered

    def compute_weights(self, awake):
        max_regret = max(
            regret_sum for regret_sum, a in zip(self.regret_sums, awake, strict=True) if a > 0
        )
        return compute_softmax(
            [
                math.log(a * p) + self.eta * (regret_sum - max_regret) if a > 0 else -math.inf
                for a, p, regret_sum in zip(awake, self.prior, self.regret_sums, strict=True)
            ]
        )

    def compute_potential(self):
        max_regret = max(self.regret_sums)
        growth = [math.exp(self.eta * (regret_sum - max_regret)) for regret_sum in self.regret_sums]
        return max_regret + math.log(compute_dot(self.prior, growth)) / self.eta

    def update_state(self, regrets, awake, learner_cost):
        all_awake, previous_potential = [1] * len(regrets), self.compute_potential()
        mean_regret = (
            compute_dot(self.compute_weights(all_awake), regrets) if self.is_centered else 0
        )
        self.regret_sums = [
            regret_sum + r for regret_sum, r in zip(self.regret_sums, regrets, strict=True)
        ]
        self.round_count += 1
        if self.is_self_tuned:
            self.mixability_gap = (1 - self.forget) * self.mixability_gap + max(
                self.compute_potential() - previous_potential - mean_regret, 0
            )
            self.eta = (
                min(self.ln_n / self.mixability_gap, INFINITE_RATE)
                if self.mixability_gap
                else INFINITE_RATE
            )
        if self.alpha != 0:
            alpha = 1 / (self.round_count + 1) if self.alpha is None else self.alpha
            pairs = zip(self.compute_weights(all_awake), self.prior, strict=True)
            self.regret_sums = [math.log(alpha + (1 - alpha) * w / p) / self.eta for w, p in pairs]
        self.regret_sums = [(1 - self.forget) * regret_sum for regret_sum in self.regret_sums]


class BOA(Mean):
    def __init__(self, prior, forget=0, min_variance_ratio=0):
        super().__init__(prior, forget)
        self.min_variance_ratio = min_variance_ratio

    def compute_variance(self, n):
        mean = compute_dot(self.prior, self.squared_regret_sums)
        return max(self.squared_regret_sums[n], self.min_variance_ratio * mean)

    def compute_rate(self, n):
        return 1 / math.sqrt(2.2 * self.compute_variance(n))

    def update_state(self, regrets, awake, learner_cost):
        super().update_state(regrets, awake, learner_cost)
        for n, r in enumerate(regrets):
            if r:
                self.regret_sums[n] -= self.compute_rate(n) * r * r

    def compute_unnormalized_weights(self):
        weights = list(self.prior)
        updated_indices = [n for n in self.expert_indices if self.compute_variance(n) > 0]
        log_weights = [
            math.log(weights[n] * self.compute_rate(n)) + self.compute_rate(n) * self.regret_sums[n]
            for n in updated_indices
        ]
        for n, share in zip(
            updated_indices, compute_softmax(log_weights) if updated_indices else [], strict=True
        ):
            weights[n] = share * sum(self.prior[m] for m in updated_indices)
        return weights


class MLpol(Mean):
    max_squared_regret = 0.0

    def update_state(self, regrets, awake, learner_cost):
        super().update_state(regrets, awake, learner_cost)
        self.max_squared_regret = max(
            (1 - self.forget) * self.max_squared_regret, *(r * r for r in regrets)
        )

    def compute_unnormalized_weights(self):
        triples = zip(self.prior, self.regret_sums, self.squared_regret_sums, strict=True)
        return [
            p * regret_sum / (v + self.max_squared_regret) if regret_sum > 0 else 0
            for p, regret_sum, v in triples
        ]


class MLprod(Mean):
    def __init__(self, prior, forget=0):
        super().__init__(prior, forget)
        self.log_weights, self.rates = [0.0] * len(prior), [1.0] * len(prior)

    def update_expert(self, n, r, decay):
        rate = math.sqrt(self.ln_n)
        if self.squared_regret_sums[n] > 0:
            rate = min(
                1 / (2 * self.max_abs_regrets[n]),
                math.sqrt(self.ln_n / self.squared_regret_sums[n]),
            )
        self.log_weights[n] = rate / self.rates[n] * decay * self.log_weights[n] + math.log1p(
            rate * r
        )
        self.rates[n] = rate

    def compute_unnormalized_weights(self):
        return [
            self.prior[n] * self.rates[n] * math.exp(self.log_weights[n])
            for n in self.expert_indices
        ]


class MLewa(Mean):
    def compute_unnormalized_weights(self):
        triples = zip(self.prior, self.regret_sums, self.squared_regret_sums, strict=True)
        return [
            p * math.exp(regret_sum * math.sqrt(self.ln_n / v)) if v else p
            for p, regret_sum, v in triples
        ]


class NormalHedge(Mean):
    def compute_unnormalized_weights(self):
        if max(self.regret_sums) <= 0:
            return self.prior
        ratios = [max(regret_sum, 0) / max(self.regret_sums) for regret_sum in self.regret_sums]
        k = find_root(
            lambda k: compute_dot(self.prior, [math.exp(k * z * z) for z in ratios]) - math.e, 0, 1
        )
        return [p * z * math.exp(k * z * z) for p, z in zip(self.prior, ratios, strict=True)]


class OGD(Mean):
    def __init__(self, prior, forget=0):
        super().__init__(prior)
        self.iterate, self.max_gradient_norm = prior, 0.0

    def compute_unnormalized_weights(self):
        return self.iterate

    def update_state(self, regrets, awake, learner_cost):
        gradient = [learner_cost - r for r in regrets]
        self.round_count = self.round_count + 1
        self.max_gradient_norm = max(self.max_gradient_norm, math.hypot(*gradient))
        step_size = (
            1 / (self.max_gradient_norm * math.sqrt(self.round_count))
            if self.max_gradient_norm
            else 0
        )
        offsets = [step_size * g - w for w, g in zip(self.iterate, gradient, strict=True)]
        self.iterate = [max(find_simplex_threshold(offsets, 1) - offset, 0) for offset in offsets]


RULES_BY_NAME = {
    **{rule.__name__.lower(): rule for rule in (Mean, Hedge, BOA, MLpol, MLprod, MLewa)},
    "normalhedge": NormalHedge,
    "ogd": OGD,
    "ewa": Hedge,
    "fixed_share": Hedge,
    "adahedge": lambda prior, forget: Hedge(prior, forget, is_centered=True),
}

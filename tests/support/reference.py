"""Reference learners in pure Python, transcribed from their formulas.

A forecast is a list of numbers, of length one for a point or a log density.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from quasisum import rules, theory
from support import reference_robust, reference_rules
from support.reference_class_pools import build_class_pool, expand_class_auto
from support.reference_formulas import build_cost, compute_dot, normalize, solve_minimax


class WeightedAverage:
    """The mean of the forecasts under a rule's weights."""

    def __init__(self, cost, rule, gradient):
        self.cost, self.rule, self.gradient = cost, rule, gradient

    def predict_round(self, x, awake):
        return self.cost.compute_mixture(self.rule.compute_weights(awake), x), None

    def update_state(self, x, awake, y, prediction, record):
        if self.gradient:
            learner_cost, expert_costs = self.cost.linearize_costs(prediction, x, y)
        else:
            learner_cost, expert_costs = self.cost(prediction, y), [self.cost(f, y) for f in x]
        regrets = [
            0 if math.isclose(learner_cost, cost, rel_tol=1e-14) else a * (learner_cost - cost)
            for a, cost in zip(awake, expert_costs, strict=True)
        ]
        self.rule.update_state(regrets, awake, learner_cost)


class AA(WeightedAverage):
    def __init__(self, cost, prior, eta, share, method):
        super().__init__(cost, reference_rules.Hedge(prior, 0, eta, share), gradient=False)
        self.method = method

    def compute_pseudo_prediction(self, awake, costs):
        """Return Ψ for an outcome at which the experts have `costs`."""
        eta = self.rule.eta
        pairs = [
            (w, c) for w, c in zip(self.rule.compute_weights(awake), costs, strict=True) if w > 0
        ]
        min_cost = min(c for _, c in pairs)
        expm1_sum = sum(w * math.expm1(-eta * (c - min_cost)) for w, c in pairs)
        if expm1_sum > -0.5:
            return min_cost - math.log1p(expm1_sum) / eta
        return min_cost - math.log(sum(w * math.exp(-eta * (c - min_cost)) for w, c in pairs)) / eta

    def predict_round(self, x, awake):
        loss = self.cost.loss
        has_no_rate = self.rule.is_self_tuned and self.rule.mixability_gap == 0
        if self.method == "mean" or loss.kind == "density" or has_no_rate:
            return super().predict_round(x, awake)
        if loss.kind == "cdf":
            return self.predict_cdf(x, awake, loss.grid[-1] - loss.grid[0]), None
        if loss.kind == "class":
            outcomes = range(len(x[0]))
        else:
            points = [f[0] for f, a in zip(x, awake, strict=True) if a > 0]
            outcomes = loss.bounds or (min(points), max(points))
        psi = [
            self.compute_pseudo_prediction(awake, [self.cost(f, y) for f in x]) for y in outcomes
        ]
        return solve_minimax(self.cost, psi, outcomes, self.method), None

    def predict_cdf(self, x, awake, grid_span):
        """Solve each grid point as a square-loss game on a binary outcome."""
        values = []
        for column in zip(*x, strict=True):
            psi_at_zero, psi_at_one = (
                self.compute_pseudo_prediction(awake, [grid_span * (f - y) ** 2 for f in column])
                for y in (0, 1)
            )
            values.append(
                min(1, max(0, 0.5 + (psi_at_zero - psi_at_one) / (2 * grid_span), *values))
            )
        return values


class Ridge:
    def __init__(self, prior, penalty):
        self.prior, self.penalty, self.is_self_tuned = np.array(prior), penalty, penalty is None
        self.rows, self.outcomes, self.squared_errors = [], [], []

    def impute_forecasts(self, x, awake):
        x, awake = np.ravel(x), np.array(awake)
        return awake * x + (1 - awake) * np.average(x, weights=self.prior * awake)

    def predict_round(self, x, awake):
        weights = self.prior
        if self.rows:
            rows, penalty = np.array(self.rows), self.penalty * np.eye(len(x))
            target = penalty @ self.prior + rows.T @ self.outcomes
            weights = np.linalg.solve(penalty + rows.T @ rows, target)
        return [float(weights @ self.impute_forecasts(x, awake))], None

    def update_state(self, x, awake, y, prediction, record):
        self.rows.append(self.impute_forecasts(x, awake))
        self.outcomes.append(y)
        self.squared_errors.append((prediction[0] - y) ** 2)
        if self.is_self_tuned and len(self.rows).bit_count() == 1:
            self.penalty = len(x) * np.mean(self.squared_errors)


class Ensemble:
    def __init__(self, combiner, members):
        self.combiner, self.members, self.all_awake = combiner, members, [1.0] * len(members)

    def predict_round(self, x, awake):
        member_predictions, member_records = zip(
            *(member.predict_round(x, awake) for member in self.members), strict=True
        )
        # Members that differ from the first only by rounding count as equal to it.
        member_predictions = [
            member_predictions[0]
            if np.allclose(p, member_predictions[0], rtol=1e-14, atol=0)
            else p
            for p in member_predictions
        ]
        return self.combiner.predict_round(member_predictions, self.all_awake)[0], (
            member_predictions,
            member_records,
        )

    def update_state(self, x, awake, y, prediction, record):
        for member, member_prediction, member_record in zip(self.members, *record, strict=True):
            member.update_state(x, awake, y, member_prediction, member_record)
        self.combiner.update_state(record[0], self.all_awake, y, prediction, None)


@functools.cache
def compute_mixable_rate(loss, generator, forecast_width):
    """Return the maximum mixable rate, or None if the game is not mixable."""
    class_count = forecast_width if loss.kind == "class" else 2
    return float(theory.max_eta(loss, generator, classes=class_count)) or None


class FlooredBOA(NamedTuple):
    """The default's BOA, as a leaf of a tree."""

    min_variance_ratio: float = 0.1


class SelfRelativeLoss(NamedTuple):
    """`RelativeLoss` with its own prediction in place of the median, as a leaf of a tree."""

    exponent: float
    forget: float


def expand_auto(loss, is_mixable):
    """Return the documented tree of `Auto`, as (combiner, [(prior weight, member), ...])."""
    members = [rules.Mean(), FlooredBOA(), rules.MLpol(forget=0.02)]
    fallback = 1, rules.MLpol(gradient=False)
    if loss.kind in ("point", "quantile"):
        members.append(SelfRelativeLoss(6, 0.1))
        inner_ensemble = FlooredBOA(), list(zip([2, 3, 1, 10], members, strict=True))
        guarded = SelfRelativeLoss(16, 0.02), [(15, inner_ensemble), fallback]
        clipped = reference_robust.ClippedTree(guarded)
        return (rules.AA(), [(1, rules.AA()), (15, clipped)]) if is_mixable else clipped
    members.append(rules.FixedShare(gradient=False))
    inner_ensemble = FlooredBOA(), [(1, member) for member in members]
    guarded = rules.MLpol(), [(15, inner_ensemble), fallback]
    if is_mixable:
        return rules.AA(), [(1, rules.AA()), (2, FlooredBOA()), (13, inner_ensemble)]
    return inner_ensemble if loss.kind == "density" else guarded


def expand_rule(rule, cost, forecast_width, mixable_rate):
    """Return the tree of `Auto`, and any other rule as it is."""
    if not isinstance(rule, rules.Auto):
        return rule
    tree = expand_auto(cost.loss, mixable_rate is not None)
    if cost.loss.kind == "class":
        return expand_class_auto(tree, FlooredBOA(), cost, forecast_width, mixable_rate is not None)
    return tree


def build_learner(rule, cost, prior, mixable_rate):
    """Build the learner for a rule, or a tree of `expand_auto`, from public attributes only."""
    if class_pool := build_class_pool(rule, cost, prior):
        return class_pool
    if isinstance(rule, FlooredBOA):
        return WeightedAverage(cost, reference_rules.BOA(prior, 0, *rule), gradient=True)
    if isinstance(rule, SelfRelativeLoss):
        return reference_robust.RelativeLoss(cost, prior, rule, baseline=None)
    if isinstance(rule, reference_robust.ClippedTree):
        return reference_robust.Clipped(build_learner(rule.inner, cost, prior, mixable_rate))
    if isinstance(rule, rules.Median):
        return reference_robust.Median(prior)
    if isinstance(rule, rules.RelativeLoss):
        baseline_rule = rules.Mean() if cost.loss.kind in ("class", "density") else rules.Median()
        baseline = build_learner(baseline_rule, cost, prior, mixable_rate)
        return reference_robust.RelativeLoss(cost, prior, rule, baseline)
    if isinstance(rule, tuple):
        combiner, members = rule
        member_prior = normalize([weight for weight, _ in members])
        return Ensemble(
            build_learner(combiner, cost, member_prior, mixable_rate),
            [build_learner(member, cost, prior, mixable_rate) for _, member in members],
        )
    if isinstance(rule, rules.AA):
        return AA(cost, prior, rule.eta or mixable_rate, rule.share, rule.substitution)
    if isinstance(rule, rules.Ridge):
        return Ridge(prior, rule.penalty)
    settings = {key: value for key, value in vars(rule).items() if key != "gradient"}
    weight_rule = reference_rules.RULES_BY_NAME[rule.name](prior, **settings)
    return WeightedAverage(cost, weight_rule, getattr(rule, "gradient", False))


def count_visible_outcomes(round_index, delay):
    """Return the number of outcomes visible to `round_index` and to all later rounds."""
    return max(0, min(t - delay[t] for t in range(round_index, len(delay))))


def run_reference(loss, generator, rule, forecasts, outcomes, *, prior=None, awake=None, delay=0):
    """Return predictions and losses. `Auto` requires all experts to be awake in round 0."""
    round_count, expert_count = forecasts.shape[:2]
    x = forecasts.reshape(round_count, expert_count, -1)
    forecast_width, delay = x.shape[2], np.broadcast_to(delay, round_count)
    awake = np.where(np.isnan(x).any(axis=2), 0, 1.0 if awake is None else awake).tolist()
    x = np.where(np.isnan(x), 1 / forecast_width, x)
    prior = [1 / expert_count] * expert_count if prior is None else (prior / np.sum(prior)).tolist()
    joint_cost = build_cost(loss, generator)
    if loss.kind == "quantile" and not loss.shared:
        levels = enumerate(loss.levels)
        weight_sets = [
            (build_cost(type(loss)(tau), generator), slice(k, k + 1)) for k, tau in levels
        ]
    else:
        weight_sets = [(joint_cost, slice(None))]
    needs_rate = isinstance(rule, rules.Auto) or (isinstance(rule, rules.AA) and rule.eta is None)
    mixable_rate = compute_mixable_rate(loss, generator, forecast_width) if needs_rate else None
    rule = expand_rule(rule, joint_cost, forecast_width, mixable_rate)
    learners = [
        (build_learner(rule, cost, prior, mixable_rate), columns) for cost, columns in weight_sets
    ]

    def load_round(t, columns):
        return [joint_cost.normalize_forecast(f) for f in x[t, :, columns].tolist()], awake[t]

    predictions = np.full((round_count, forecast_width), np.nan)
    losses = np.full(round_count, np.nan)
    records, update_count = {}, 0
    for t in range(round_count):
        for s in range(update_count, update_count := count_visible_outcomes(t, delay)):
            for i, (learner, columns) in enumerate(learners):
                if not math.isnan(losses[s]):
                    prediction = predictions[s, columns].tolist()
                    learner.update_state(
                        *load_round(s, columns), outcomes[s], prediction, records[s][i]
                    )
        if compute_dot(awake[t], awake[t]) > 0:
            results = [
                learner.predict_round(*load_round(t, columns)) for learner, columns in learners
            ]
            prediction = [value for values, _ in results for value in values]
            predictions[t] = sorted(prediction) if loss.kind == "quantile" else prediction
            records[t] = [record for _, record in results]
            if not math.isnan(outcomes[t]):
                losses[t] = joint_cost.compute_loss(predictions[t].tolist(), outcomes[t])
    return predictions.reshape(round_count, *forecasts.shape[2:]), losses

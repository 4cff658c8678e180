"""The engine's cumulative costs, and the mean losses that follow from them."""

from typing import Any, NamedTuple

import numpy as np

from quasisum._utils.validation import FloatArray
from quasisum.generators import Generator


class CostTotals(NamedTuple):
    """Sums of u(loss) over the rounds learned, for one learner or with a first axis of learners.

    The last three have an axis of experts. The last two may be empty if no expert has slept.
    """

    round_count: Any
    infinite_count: Any
    learner_cost: Any
    # The cost of the unweighted mean of the awake experts.
    baseline_cost: Any
    expert_cost: FloatArray
    asleep_count: FloatArray
    learner_cost_while_asleep: FloatArray

    def impute_expert_costs(self) -> FloatArray:
        """Return each expert's cost, with the learner's for the rounds in which it slept."""
        if not self.asleep_count.size:
            return self.expert_cost
        return self.expert_cost + self.learner_cost_while_asleep

    def build_comparison(self, generator: Generator) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the rounds awake, the cost in those, and the learner's cost in the same rounds.

        The last axis holds the learner, the baseline and then each expert.
        """
        round_counts, costs, learner_costs = table = np.empty(
            (3, *np.shape(self.round_count), self.expert_cost.shape[-1] + 2)
        )
        round_counts.T[:], learner_costs.T[:] = self.round_count, self.learner_cost
        costs[..., 0], costs[..., 1] = self.learner_cost, self.baseline_cost
        costs[..., 2:] = self.expert_cost
        if self.asleep_count.size:
            with np.errstate(invalid="ignore"):
                table[::2, ..., 2:] -= self.asleep_count, self.learner_cost_while_asleep
        # The subtraction may round below zero, where only the plain sum has an inverse.
        learner_costs = learner_costs if generator.is_sum else np.maximum(learner_costs, 0)
        return round_counts, costs, learner_costs


def compute_quasi_means(generator: Generator, round_counts: FloatArray, *costs: FloatArray) -> Any:
    """Return u⁻¹(cost/round count), or NaN where there are no rounds."""
    return generator.inverse(np.divide(costs, np.where(round_counts > 0, round_counts, np.nan)))

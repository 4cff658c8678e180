//! What one round adds to the cumulative costs of exponential weights.

use super::{Expert, Learner};
use crate::rule::Feedback;
use crate::simd::{ExpertSum, Isa, LaneAxis, Mask, Vector};

/// A cost common to all experts is subtracted first if η times it is above this value. Added to
/// the relative costs, it would absorb their differences.
pub(crate) const MAX_SCALED_COMMON_COST: f64 = 1e4;

/// Returns an expert's cost as far as it was awake, plus the learner's cost for the rest.
#[inline(always)]
pub(crate) fn impute_sleeping_cost<S: Isa>(
    cost: Vector<S>,
    activation: Vector<S>,
    learner_cost: Vector<S>,
) -> Vector<S> {
    // A self-tuned rate would amplify the rounding error between two equal costs.
    let imputed = activation.mul_add(cost, (1.0 - activation) * learner_cost);
    cost.eq(learner_cost).select(learner_cost, imputed)
}

/// Returns `-ln(activation) / eta`, the term added to `neg_log_weight`: 0 for an activation of 1,
/// and infinity for an activation of 0.
#[inline(always)]
pub(crate) fn compute_activation_penalty<S: Isa>(activation: Vector<S>, eta: f64) -> Vector<S> {
    if (activation.eq(0.0) | activation.eq(1.0)).all() {
        activation.gt(0.0).select(0.0, f64::INFINITY)
    } else {
        0.0 - activation.ln() / eta
    }
}

/// If some learner's costs may be huge, returns those learners and the minimum cost of the awake
/// experts that have a weight.
#[inline(always)]
pub(super) fn find_common_cost<S: Isa, A: LaneAxis>(
    learner: &Learner<S>,
    experts: &[Expert<S>],
    feedback: &Feedback<S, A>,
) -> Option<(Mask<S>, Vector<S>)> {
    let scaled_cost = feedback.learner_cost.abs() * learner.learning_rate;
    let is_large = feedback.may_have_infinite_cost | scaled_cost.gt(MAX_SCALED_COMMON_COST);
    if feedback.uses_gradient || !is_large.any() {
        return None;
    }
    let mut min_cost = Vector::splat(f64::INFINITY);
    feedback.visit_costs(
        0,
        experts.len(),
        #[inline(always)]
        |index, cost, activation| {
            let has_weight = experts[index].relative_cost.is_finite() & activation.gt(0.0);
            min_cost = has_weight.select(min_cost.min(cost), min_cost);
        },
    );
    Some((is_large, A::reduce_min(min_cost)))
}

pub(super) struct CostIncrements<'a, S: Isa, A> {
    feedback: &'a Feedback<'a, S, A>,
    /// Finite, even if the learner's cost is not.
    learner_cost: Vector<S>,
    /// Subtracted from every increment.
    pub common_cost: Vector<S>,
    /// An increment within the second value of the first is replaced by the first.
    tie: Option<(Vector<S>, Vector<S>)>,
}

impl<'a, S: Isa, A: LaneAxis> CostIncrements<'a, S, A> {
    #[inline(always)]
    pub fn new(
        learner: &Learner<S>,
        experts: &[Expert<S>],
        feedback: &'a Feedback<'a, S, A>,
    ) -> Self {
        let (mut learner_cost, mut common_cost) = (feedback.learner_cost, Vector::zero());
        if let Some((is_large, min_cost)) = find_common_cost(learner, experts, feedback) {
            learner_cost = learner_cost.is_finite().select(learner_cost, min_cost);
            common_cost = is_large.select(min_cost.min(learner_cost), 0.0);
        }
        Self { feedback, learner_cost, common_cost, tie: None }
    }

    /// Makes increments equal if they differ from the smallest only by rounding, for the learners
    /// whose rate is so high that rounding would select the leader.
    #[inline(always)]
    pub fn merge_ties(&mut self, learner: &Learner<S>, experts: &[Expert<S>]) {
        let tolerance = self.feedback.get_regret_tolerance();
        let is_sensitive = (tolerance * learner.learning_rate).gt(1.0);
        if !is_sensitive.any() {
            return;
        }
        std::hint::cold_path();
        let mut min = Vector::splat(f64::MAX);
        self.visit_experts(
            #[inline(always)]
            |index, increment| min = experts[index].prior.gt(0.0).select(min.min(increment), min),
        );
        let min = A::reduce_min(min);
        self.tie =
            Some((min.abs().le(tolerance).select(0.0, min), is_sensitive.select(tolerance, -1.0)));
    }

    /// Does for the sums of the increments what `merge_ties` does for each, and returns the
    /// learner's increment, which is tied with the leaders' in the same way.
    #[inline(always)]
    pub fn merge_leaders(
        &self,
        learner: &Learner<S>,
        experts: &mut [Expert<S>],
        learner_increment: Vector<S>,
    ) -> Vector<S> {
        let Some((_, tolerance)) = self.tie else { return learner_increment };
        let min = learner.min_relative_cost;
        for expert in experts {
            // At the largest rate, a fixed share leaves gaps near 1e-300 that are not rounding.
            let gap = expert.relative_cost - min;
            expert.relative_cost =
                (gap.gt(1e-200) & gap.le(tolerance)).select(min, expert.relative_cost);
        }
        (learner_increment - min).abs().le(tolerance).select(min, learner_increment)
    }

    #[inline(always)]
    fn apply_tie(&self, increment: Vector<S>) -> Vector<S> {
        match self.tie {
            Some((min, tolerance)) => (increment - min).abs().le(tolerance).select(min, increment),
            None => increment,
        }
    }

    /// Calls `visit(vector_index, increment)`. With the gradient trick that is minus the regret.
    #[inline(always)]
    pub fn visit_experts(&self, mut visit: impl FnMut(usize, Vector<S>)) {
        let Self { feedback, learner_cost, common_cost, .. } = *self;
        feedback.visit_costs(
            0,
            feedback.costs.len(),
            #[inline(always)]
            |index, cost, activation| {
                let increment = if feedback.uses_gradient {
                    0.0 - feedback.compute_regret(cost, activation)
                } else {
                    impute_sleeping_cost(cost, activation, learner_cost) - common_cost
                };
                visit(index, self.apply_tie(increment));
            },
        );
    }

    /// Returns the learner's increment, or with `uses_mean_cost` the experts' weighted mean.
    #[inline(always)]
    pub fn compute_learner_increment(
        &self,
        weights: &[Vector<S>],
        uses_mean_cost: bool,
    ) -> Vector<S> {
        let increment = if self.feedback.uses_gradient {
            Vector::zero()
        } else {
            self.apply_tie(self.learner_cost - self.common_cost)
        };
        if !uses_mean_cost {
            return increment;
        }
        let mut sum = ExpertSum::<S, A>::new();
        self.visit_experts(
            #[inline(always)]
            |index, increment| {
                sum.add(index, weights[index].gt(0.0).select(weights[index] * increment, 0.0));
            },
        );
        let mean = sum.reduce() / self.feedback.weight_sum;
        mean.is_finite().select(self.apply_tie(mean), increment)
    }
}

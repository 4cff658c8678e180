//! Exponential weights: the update of AA, EWA, fixed share and AdaHedge.
//!
//! The weight is π·exp(−η·(`relative_cost` − `min_relative_cost`)), so it stays in range for any
//! number of rounds. A sleeping expert accumulates the learner's cost.
//!
//! The potential −(1/η) ln Σ π·exp(−η·cumulative cost) grows each round by the mix loss. A
//! self-tuned rate is ln N/Δ, where Δ sums the excesses of the learner's cost over the mix loss.

mod increments;

use serde::Deserialize;

use super::weights::{compute_exponential_weight, shift_exponents, write_weights};
use super::{CostLimits, Feedback, WeightRule};
use crate::loss::MAX_COST;
use crate::simd::{ExpertSum, Isa, LaneAxis, Mask, Vector};
use crate::state::define_fields;
use increments::{CostIncrements, find_common_cost};

pub(crate) use increments::{
    MAX_SCALED_COMMON_COST, compute_activation_penalty, impute_sleeping_cost,
};

/// The self-tuned rate while the mixability gap is zero: follow the leader.
const MAX_LEARNING_RATE: f64 = 1e300;
/// The weights need no centring while η·`min_relative_cost` is within this distance of zero.
const MAX_LOG_WEIGHT_SHIFT: f64 = 20.0;
/// Below this sum, weights above 1e-100 of it may have underflowed. That happens if the caller has
/// masked the leader's prior.
const MIN_WEIGHT_SUM: f64 = 1e-200;

#[derive(Clone, Debug, Deserialize)]
pub struct Hedge {
    /// `None` tunes itself.
    pub learning_rate: Option<f64>,
    /// The fraction of the weight that returns to the prior each round; `None` for 1/(t + 1).
    pub share: Option<f64>,
    /// Whether the gap is measured from the weighted mean of the costs, as in AdaHedge.
    pub uses_mean_cost: bool,
    /// Whether `min_cumulative_cost` is kept up to date, which only a certificate needs.
    #[serde(skip)]
    pub tracks_potential: bool,
}

define_fields! {
    struct Learner {
        learning_rate = MAX_LEARNING_RATE,
        mixability_gap = 0.0,
        round_count = 0.0,
        min_cumulative_cost = 0.0,
        /// The next update subtracts it, which saves a pass over the experts.
        min_relative_cost = 0.0,
    }
}

define_fields! {
    struct Expert {
        prior = 0.0,
        /// The cumulative cost, up to a constant. Infinite if the prior is zero.
        relative_cost = f64::INFINITY,
        neg_log_prior = f64::INFINITY,
    }
}

impl<S: Isa> Learner<S> {
    /// The weight is exp(−η·result).
    #[inline(always)]
    pub fn compute_neg_log_weight(&self, expert: &Expert<S>) -> Vector<S> {
        let relative_cost = expert.relative_cost - self.min_relative_cost;
        expert.neg_log_prior.mul_add(1.0 / self.learning_rate, relative_cost)
    }

    /// Returns the logarithm of the expert's weight over its prior, which is zero for the leader.
    #[inline(always)]
    fn compute_log_likelihood_ratio(&self, expert: &Expert<S>) -> Vector<S> {
        (self.min_relative_cost - expert.relative_cost) * self.learning_rate
    }

    /// Adds `increments` to the experts' costs. The weights must be recomputed afterwards.
    #[inline(always)]
    pub fn add_costs<A: LaneAxis>(&mut self, experts: &mut [Expert<S>], increments: &[Vector<S>]) {
        let mut min_cost = Vector::splat(f64::MAX);
        for (expert, &increment) in experts.iter_mut().zip(increments) {
            min_cost = min_cost.min(self.add_cost(expert, increment));
        }
        self.min_relative_cost = A::reduce_min(min_cost);
        self.min_cumulative_cost += self.min_relative_cost;
    }

    /// Returns the new relative cost.
    #[inline(always)]
    fn add_cost(&self, expert: &mut Expert<S>, increment: Vector<S>) -> Vector<S> {
        expert.relative_cost = (expert.relative_cost - self.min_relative_cost) + increment;
        expert.relative_cost
    }

    /// Writes each expert's weight over its prior, and returns the sum of the weights.
    #[inline(always)]
    fn compute_likelihood_ratios<A: LaneAxis>(
        &self,
        experts: &[Expert<S>],
        ratios: &mut [Vector<S>],
    ) -> Vector<S> {
        let mut sum = ExpertSum::<S, A>::new();
        for (index, (expert, ratio)) in experts.iter().zip(ratios).enumerate() {
            *ratio = self.compute_log_likelihood_ratio(expert).exp_bounded();
            sum.add_product(index, *ratio, expert.prior);
        }
        sum.reduce()
    }

    /// Adds the round's excess over the mix loss to the gap, and derives the rate from the gap.
    #[inline(always)]
    fn tune_rate<A>(
        &mut self,
        learner_increment: Vector<S>,
        new_weight_sum: Vector<S>,
        feedback: &Feedback<S, A>,
    ) {
        let ln_ratio = (new_weight_sum / feedback.weight_sum).ln_positive();
        let mix_loss = self.min_relative_cost - ln_ratio * (1.0 / self.learning_rate);
        let excess = (learner_increment - mix_loss).max(0.0);
        self.mixability_gap = self.mixability_gap * (1.0 - feedback.forgetting_rate) + excess;
        // Without forgetting, the rate must never increase, even when experts join.
        let max_rate = if feedback.forgetting_rate > 0.0 {
            MAX_LEARNING_RATE.into()
        } else {
            self.learning_rate
        };
        self.learning_rate = max_rate.min(feedback.ln_expert_count / self.mixability_gap);
    }

    /// Multiplies the past costs by `retention`.
    #[inline(always)]
    fn apply_forgetting(&mut self, experts: &mut [Expert<S>], retention: f64) {
        self.min_relative_cost *= retention;
        for expert in experts {
            expert.relative_cost *= retention;
        }
    }
}

impl Hedge {
    #[inline(always)]
    pub fn has_share(&self) -> bool {
        self.share != Some(0.0)
    }

    /// Returns a share of the weight to the prior, turns the likelihood ratios in `weights` into
    /// weights, and returns their sum. The potential is unchanged.
    #[inline(always)]
    fn apply_fixed_share<S: Isa, A: LaneAxis>(
        &self,
        learner: &mut Learner<S>,
        experts: &mut [Expert<S>],
        weights: &mut [Vector<S>],
        weight_sum: Vector<S>,
    ) -> Vector<S> {
        let share = match self.share {
            Some(share) => share.into(),
            None => 1.0 / (learner.round_count + 1.0),
        };
        let (scale, neg_inverse_rate) = ((1.0 - share) / weight_sum, -1.0 / learner.learning_rate);
        // The leader's ratio was 1, and it still leads.
        let (inverse_max_ratio, mut min_cost) = (1.0 / (scale + share), Vector::splat(f64::MAX));
        for (expert, weight) in experts.iter_mut().zip(weights) {
            let ratio = weight.mul_add(scale, share);
            expert.relative_cost =
                expert.prior.gt(0.0).select(ratio.ln_positive() * neg_inverse_rate, f64::INFINITY);
            min_cost = min_cost.min(expert.relative_cost);
            *weight = ratio * (expert.prior * inverse_max_ratio);
        }
        learner.min_relative_cost = A::reduce_min(min_cost);
        if self.tracks_potential {
            let potential = weight_sum.ln_positive() * neg_inverse_rate;
            learner.min_cumulative_cost += potential + learner.min_relative_cost;
        }
        inverse_max_ratio
    }
}

impl WeightRule for Hedge {
    type Learner<S: Isa> = Learner<S>;
    type Expert<S: Isa> = Expert<S>;

    #[inline(always)]
    fn compute_weights<S: Isa, A: LaneAxis>(
        &self,
        learner: &Self::Learner<S>,
        experts: &[Self::Expert<S>],
        weights: &mut [Vector<S>],
    ) -> Vector<S> {
        let weight_sum = write_weights::<S, A>(
            weights,
            #[inline(always)]
            |index, _| {
                let expert = &experts[index];
                compute_exponential_weight(
                    expert.prior,
                    learner.compute_log_likelihood_ratio(expert),
                )
            },
        );
        let underflows = weight_sum.lt(MIN_WEIGHT_SUM);
        if !underflows.any() {
            return weight_sum;
        }
        shift_exponents::<S, A>(
            weights,
            &underflows,
            #[inline(always)]
            |index| (experts[index].prior, learner.compute_log_likelihood_ratio(&experts[index])),
        )
    }

    #[inline(always)]
    fn update_weights<S: Isa, A: LaneAxis>(
        &self,
        learner: &mut Self::Learner<S>,
        experts: &mut [Self::Expert<S>],
        weights: &mut [Vector<S>],
        feedback: &Feedback<S, A>,
    ) -> Vector<S> {
        let mut increments = CostIncrements::new(learner, experts, feedback);
        // A certificate needs the exact costs.
        if self.learning_rate.is_none() && !self.tracks_potential {
            increments.merge_ties(learner, experts);
        }
        let learner_increment = increments.compute_learner_increment(weights, self.uses_mean_cost);
        let retention = 1.0 - feedback.forgetting_rate;
        // At a fixed rate with no share, the weights are written in the same pass. They are then
        // relative to the leader before this round.
        let is_single_pass = self.learning_rate.is_some() && !self.has_share();
        let (mut min_cost, mut sum) = (Vector::splat(f64::MAX), ExpertSum::<S, A>::new());
        let (old_rate, neg_rate) = (learner.learning_rate, learner.learning_rate * -retention);
        increments.visit_experts(
            #[inline(always)]
            |index, increment| {
                let relative_cost = learner.add_cost(&mut experts[index], increment);
                min_cost = min_cost.min(relative_cost);
                if is_single_pass {
                    weights[index] =
                        compute_exponential_weight(experts[index].prior, relative_cost * neg_rate);
                    sum.add(index, weights[index]);
                }
            },
        );
        learner.min_relative_cost = A::reduce_min(min_cost);
        let learner_increment = increments.merge_leaders(learner, experts, learner_increment);
        learner.round_count += 1.0;
        if self.tracks_potential {
            learner.min_cumulative_cost += learner.min_relative_cost + increments.common_cost;
        }

        let (mut weight_sum, mut is_stale) = if is_single_pass {
            (sum.reduce(), !(learner.min_relative_cost * old_rate).abs().lt(MAX_LOG_WEIGHT_SHIFT))
        } else {
            (learner.compute_likelihood_ratios::<A>(experts, weights), Mask::splat(true))
        };
        if self.learning_rate.is_none() {
            learner.tune_rate(learner_increment, weight_sum, feedback);
        }
        if self.has_share() {
            if !learner.learning_rate.eq(old_rate).all() {
                weight_sum = learner.compute_likelihood_ratios::<A>(experts, weights);
            }
            weight_sum = self.apply_fixed_share::<S, A>(learner, experts, weights, weight_sum);
            is_stale = Mask::splat(retention < 1.0);
        }
        if retention < 1.0 {
            learner.apply_forgetting(experts, retention);
        }
        if !is_stale.any() {
            return weight_sum;
        }
        write_weights::<S, A>(
            weights,
            #[inline(always)]
            |index, weight| {
                let ratio = learner.compute_log_likelihood_ratio(&experts[index]).exp_bounded();
                is_stale.select(experts[index].prior * ratio, weight)
            },
        )
    }

    #[inline(always)]
    fn scale_weight<S: Isa>(
        &self,
        learner: &Self::Learner<S>,
        expert: &mut Self::Expert<S>,
        ratio: Vector<S>,
    ) {
        expert.relative_cost = expert.relative_cost - ratio.ln() / learner.learning_rate;
    }

    #[inline(always)]
    fn apply_prior<S: Isa, A: LaneAxis>(
        &self,
        learner: &mut Self::Learner<S>,
        experts: &mut [Self::Expert<S>],
    ) {
        if let Some(rate) = self.learning_rate {
            learner.learning_rate = rate.clamp(1.0 / MAX_LEARNING_RATE, MAX_LEARNING_RATE).into();
        }
        let mut min_cost = Vector::splat(f64::INFINITY);
        // Priors are mostly equal, so the last logarithm is kept.
        let (mut last_prior, mut neg_log_prior) = (Vector::splat(f64::NAN), Vector::zero());
        for expert in experts {
            if !expert.prior.eq(last_prior).all() {
                (last_prior, neg_log_prior) = (expert.prior, 0.0 - expert.prior.ln());
            }
            expert.neg_log_prior = neg_log_prior;
            expert.relative_cost = expert.prior.gt(0.0).select(expert.relative_cost, f64::INFINITY);
            min_cost = min_cost.min(expert.relative_cost);
        }
        let min_cost = A::reduce_min(min_cost);
        let min_cost = min_cost.is_finite().select(min_cost, learner.min_relative_cost);
        if self.tracks_potential {
            learner.min_cumulative_cost += min_cost - learner.min_relative_cost;
        }
        learner.min_relative_cost = min_cost;
    }

    /// No expert with a prior has joined, or all awake experts with a weight have an infinite cost.
    #[inline(always)]
    fn find_skipped_learners<S: Isa, A: LaneAxis>(
        &self,
        learner: &Self::Learner<S>,
        experts: &[Self::Expert<S>],
        feedback: &Feedback<S, A>,
    ) -> Mask<S> {
        let has_no_prior = feedback.weight_sum.eq(0.0);
        match find_common_cost(learner, experts, feedback) {
            Some((is_large, min_cost)) => has_no_prior | (is_large & min_cost.eq(f64::INFINITY)),
            None => has_no_prior,
        }
    }

    fn get_cost_limits(&self) -> CostLimits {
        let max_cost = if self.learning_rate.is_some() { 1e290 } else { MAX_COST };
        CostLimits { max_cost, accepts_infinity: true }
    }
}

//! Weights π·r^−exponent, with r = (L + h)/(M + h).
//!
//! L is the expert's discounted cost, and M that of a reference in the same rounds. h is half the
//! reference's mean cost, so an expert with no history has r = 1. The reference is the prediction
//! that the feedback scores: the learner's own, unless the forecaster substitutes another.

use serde::Deserialize;

use super::weights::{ExponentialExpert, write_exponential_weights};
use super::{Feedback, WeightRule};
use crate::simd::{Isa, LaneAxis, Vector};
use crate::state::define_fields;

/// The smallest h. It keeps r finite while the reference has no cost.
const MIN_PRIOR_COST: f64 = 1e-160;

#[derive(Clone, Debug, Deserialize)]
pub struct CostRatio {
    exponent: f64,
}

define_fields! {
    /// Over all rounds.
    struct Learner { total_reference_cost = 0.0, discounted_round_count = 0.0 }
}

define_fields! {
    /// Over the rounds in which the expert was awake.
    struct Expert { prior = 0.0, cost = 0.0, reference_cost = 0.0, log_weight = 0.0 }
}

impl<S: Isa> ExponentialExpert<S> for Expert<S> {
    #[inline(always)]
    fn get_factor(&self) -> Vector<S> {
        self.prior
    }

    #[inline(always)]
    fn get_exponent(&self) -> Vector<S> {
        self.log_weight
    }
}

impl WeightRule for CostRatio {
    type Learner<S: Isa> = Learner<S>;
    type Expert<S: Isa> = Expert<S>;

    #[inline(always)]
    fn compute_weights<S: Isa, A: LaneAxis>(
        &self,
        _learner: &Self::Learner<S>,
        experts: &[Self::Expert<S>],
        weights: &mut [Vector<S>],
    ) -> Vector<S> {
        write_exponential_weights::<S, A>(experts, weights)
    }

    #[inline(always)]
    fn update_weights<S: Isa, A: LaneAxis>(
        &self,
        learner: &mut Self::Learner<S>,
        experts: &mut [Self::Expert<S>],
        weights: &mut [Vector<S>],
        feedback: &Feedback<S, A>,
    ) -> Vector<S> {
        let retention = 1.0 - feedback.forgetting_rate;
        // Rounding may take a cost below zero.
        let reference_cost = feedback.learner_cost.max(0.0);
        learner.total_reference_cost =
            learner.total_reference_cost.mul_add(retention, reference_cost);
        learner.discounted_round_count = learner.discounted_round_count.mul_add(retention, 1.0);
        let prior_cost = (learner.total_reference_cost * 0.5 / learner.discounted_round_count)
            .max(MIN_PRIOR_COST);
        feedback.visit_costs(
            0,
            experts.len(),
            #[inline(always)]
            |index, cost, activation| {
                let expert = &mut experts[index];
                expert.cost = expert.cost.mul_add(retention, cost.max(0.0) * activation);
                expert.reference_cost =
                    expert.reference_cost.mul_add(retention, reference_cost * activation);
                let ratio = (expert.cost + prior_cost) / (expert.reference_cost + prior_cost);
                expert.log_weight = ratio.clamp(1e-300, 1e300).ln_positive() * -self.exponent;
            },
        );
        self.compute_weights::<S, A>(learner, experts, weights)
    }

    /// A new expert starts at r = 1, whatever the others' weights are.
    #[inline(always)]
    fn scale_weight<S: Isa>(
        &self,
        _learner: &Self::Learner<S>,
        expert: &mut Self::Expert<S>,
        _ratio: Vector<S>,
    ) {
        [expert.cost, expert.reference_cost, expert.log_weight] = [Vector::zero(); 3];
    }
}

//! Online gradient descent: w ← the simplex projection of w − g/(G·√t).

use serde::Deserialize;

use super::weights::{replace_zero_weights, write_weights};
use super::{Feedback, WeightRule};
use crate::simd::{ExpertSum, Isa, LaneAxis, Reduction, Vector, find_simplex_threshold};
use crate::state::define_fields;

#[derive(Clone, Debug, Deserialize)]
pub struct Ogd;

define_fields! {
    struct Learner { max_gradient_norm = 0.0, round_count = 0.0 }
}

define_fields! {
    struct Expert {
        prior = 0.0,
        /// w/π − 1.
        weight_ratio_minus_one = 0.0,
    }
}

impl WeightRule for Ogd {
    type Learner<S: Isa> = Learner<S>;
    type Expert<S: Isa> = Expert<S>;

    #[inline(always)]
    fn compute_weights<S: Isa, A: LaneAxis>(
        &self,
        _learner: &Self::Learner<S>,
        experts: &[Self::Expert<S>],
        weights: &mut [Vector<S>],
    ) -> Vector<S> {
        let weight_sum = write_weights::<S, A>(
            weights,
            #[inline(always)]
            |index, _| experts[index].prior * (experts[index].weight_ratio_minus_one + 1.0),
        );
        replace_zero_weights::<S, A>(experts, weights, weight_sum)
    }

    #[inline(always)]
    fn update_weights<S: Isa, A: LaneAxis>(
        &self,
        learner: &mut Self::Learner<S>,
        experts: &mut [Self::Expert<S>],
        weights: &mut [Vector<S>],
        feedback: &Feedback<S, A>,
    ) -> Vector<S> {
        // An expert's gradient is the learner's minus its regret, so a sleeping expert has the learner's.
        let learner_gradient = feedback.learner_cost * feedback.cost_scale;
        let mut squared_norm = ExpertSum::<S, A>::new();
        feedback.visit_regrets(
            #[inline(always)]
            |index, regret, _| {
                let gradient = experts[index].prior.gt(0.0).select(learner_gradient - regret, 0.0);
                squared_norm.add_product(index, gradient, gradient);
            },
        );
        learner.max_gradient_norm = learner.max_gradient_norm.max(squared_norm.reduce().sqrt());
        learner.round_count += 1.0;
        let step_size = 1.0 / (learner.max_gradient_norm * learner.round_count.sqrt());
        let inverse_sum = 1.0 / feedback.weight_sum;
        // Until the projection, `weights` holds minus the weights after the step.
        feedback.visit_regrets(
            #[inline(always)]
            |index, regret, _| {
                let stepped = regret.mul_add(step_size, weights[index] * inverse_sum);
                weights[index] = experts[index].prior.gt(0.0).select(-stepped, f64::INFINITY);
            },
        );
        let threshold = find_simplex_threshold(
            Vector::splat(1.0),
            0.0,
            f64::NAN.into(),
            Reduction::Vertical,
            #[inline(always)]
            |sums| sums.add_experts::<A>(weights),
        );
        let has_gradient = learner.max_gradient_norm.gt(0.0);
        for (expert, &neg_weight) in experts.iter_mut().zip(&*weights) {
            let projected = (threshold - neg_weight).max(0.0) / expert.prior - 1.0;
            let is_updated = has_gradient & expert.prior.gt(0.0);
            expert.weight_ratio_minus_one =
                is_updated.select(projected, expert.weight_ratio_minus_one);
        }
        self.compute_weights::<S, A>(learner, experts, weights)
    }

    #[inline(always)]
    fn scale_weight<S: Isa>(
        &self,
        _learner: &Self::Learner<S>,
        expert: &mut Self::Expert<S>,
        ratio: Vector<S>,
    ) {
        expert.weight_ratio_minus_one = (expert.weight_ratio_minus_one + 1.0) * ratio - 1.0;
    }
}

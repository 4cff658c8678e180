//! Exponential weights with a rate for each expert: the weight is π·exp(R·√(ln N/V)).

use serde::Deserialize;

use super::weights::{ExponentialExpert, update_exponential_weights, write_exponential_weights};
use super::{Feedback, MIN_SQUARED_REGRET_SUM, WeightRule};
use crate::simd::{Isa, LaneAxis, Vector};
use crate::state::{NoFields, define_fields};

#[derive(Clone, Debug, Deserialize)]
pub struct MlEwa;

define_fields! {
    struct Expert {
        prior = 0.0,
        cumulative_regret = 0.0,
        squared_regret_sum = 0.0,
        /// Zero until the expert has had a regret.
        learning_rate = 0.0,
    }
}

impl<S: Isa> ExponentialExpert<S> for Expert<S> {
    #[inline(always)]
    fn get_factor(&self) -> Vector<S> {
        self.prior
    }

    #[inline(always)]
    fn get_exponent(&self) -> Vector<S> {
        self.cumulative_regret * self.learning_rate
    }
}

impl WeightRule for MlEwa {
    type Learner<S: Isa> = NoFields<S>;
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
        _learner: &mut Self::Learner<S>,
        experts: &mut [Self::Expert<S>],
        weights: &mut [Vector<S>],
        feedback: &Feedback<S, A>,
    ) -> Vector<S> {
        update_exponential_weights(
            experts,
            weights,
            feedback,
            #[inline(always)]
            |expert, regret, retention| {
                let square_sum = expert.squared_regret_sum.mul_add(retention, regret * regret);
                let rate = (feedback.ln_expert_count / square_sum).sqrt();
                expert.cumulative_regret = expert.cumulative_regret.mul_add(retention, regret);
                expert.squared_regret_sum = square_sum;
                expert.learning_rate = square_sum.gt(MIN_SQUARED_REGRET_SUM).select(rate, 0.0);
            },
        )
    }

    #[inline(always)]
    fn scale_weight<S: Isa>(
        &self,
        _learner: &Self::Learner<S>,
        expert: &mut Self::Expert<S>,
        ratio: Vector<S>,
    ) {
        let rate = expert.learning_rate;
        expert.cumulative_regret += rate.gt(0.0).select(ratio.ln() / rate, 0.0);
    }
}

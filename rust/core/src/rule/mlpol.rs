//! Polynomial weights with a rate for each expert: the weight is π·R₊/(V + max E²).

use serde::Deserialize;

use super::weights::{replace_zero_weights, write_weights};
use super::{Feedback, MIN_SQUARED_REGRET_SUM, WeightRule};
use crate::simd::{ExpertSum, Isa, LaneAxis, Vector};
use crate::state::define_fields;

#[derive(Clone, Debug, Deserialize)]
pub struct MlPol;

define_fields! {
    struct Learner {
        /// Over all experts and rounds.
        max_squared_regret = MIN_SQUARED_REGRET_SUM,
    }
}

define_fields! {
    struct Expert { prior = 0.0, cumulative_regret = 0.0, squared_regret_sum = 0.0 }
}

impl<S: Isa> Expert<S> {
    #[inline(always)]
    fn compute_weight(&self, learner: &Learner<S>) -> Vector<S> {
        self.cumulative_regret.max(0.0) * self.prior
            / (self.squared_regret_sum + learner.max_squared_regret)
    }
}

impl WeightRule for MlPol {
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
            |index, _| experts[index].compute_weight(learner),
        );
        replace_zero_weights::<S, A>(experts, weights, weight_sum)
    }

    /// A new maximum is rare, so the weights are computed in the same pass with the old one.
    #[inline(always)]
    fn update_weights<S: Isa, A: LaneAxis>(
        &self,
        learner: &mut Self::Learner<S>,
        experts: &mut [Self::Expert<S>],
        weights: &mut [Vector<S>],
        feedback: &Feedback<S, A>,
    ) -> Vector<S> {
        let past_max = learner.max_squared_regret * (1.0 - feedback.forgetting_rate);
        learner.max_squared_regret = past_max.max(MIN_SQUARED_REGRET_SUM);
        let (mut max_square, mut sum) = (Vector::zero(), ExpertSum::<S, A>::new());
        feedback.visit_regrets(
            #[inline(always)]
            |index, regret, retention| {
                let (expert, square) = (&mut experts[index], regret * regret);
                expert.cumulative_regret =
                    feedback.add_regret(expert.cumulative_regret * retention, regret);
                expert.squared_regret_sum = expert.squared_regret_sum.mul_add(retention, square);
                max_square = max_square.max(expert.prior.gt(0.0).select(square, 0.0));
                weights[index] = expert.compute_weight(learner);
                sum.add(index, weights[index]);
            },
        );
        if max_square.gt(learner.max_squared_regret).any() {
            learner.max_squared_regret = learner.max_squared_regret.max(A::reduce_max(max_square));
            return self.compute_weights::<S, A>(learner, experts, weights);
        }
        replace_zero_weights::<S, A>(experts, weights, sum.reduce())
    }

    #[inline(always)]
    fn scale_weight<S: Isa>(
        &self,
        _learner: &Self::Learner<S>,
        expert: &mut Self::Expert<S>,
        ratio: Vector<S>,
    ) {
        expert.cumulative_regret *= ratio;
    }
}

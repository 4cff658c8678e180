//! Prod with a rate for each expert: η′ = min(1/(2E), √(ln N/V)), W ← (η′/η)·W + ln(1 + η′·r), and
//! the weight is π·η′·exp(W).

use serde::Deserialize;

use super::weights::{ExponentialExpert, update_exponential_weights, write_exponential_weights};
use super::{Feedback, MIN_SQUARED_REGRET_SUM, WeightRule};
use crate::simd::{Isa, LaneAxis, Vector};
use crate::state::{NoFields, define_fields};

#[derive(Clone, Debug, Deserialize)]
pub struct MlProd;

define_fields! {
    struct Expert {
        prior = 0.0,
        log_weight = 0.0,
        squared_regret_sum = 0.0,
        max_abs_regret = 0.0,
        /// Zero before the first round.
        learning_rate = 0.0,
    }
}

impl<S: Isa> ExponentialExpert<S> for Expert<S> {
    #[inline(always)]
    fn get_factor(&self) -> Vector<S> {
        self.prior * self.learning_rate.eq(0.0).select(1.0, self.learning_rate)
    }

    #[inline(always)]
    fn get_exponent(&self) -> Vector<S> {
        self.log_weight
    }
}

impl WeightRule for MlProd {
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
        let ln_expert_count = feedback.ln_expert_count;
        update_exponential_weights(
            experts,
            weights,
            feedback,
            #[inline(always)]
            |expert, regret, retention| {
                let square_sum = expert.squared_regret_sum.mul_add(retention, regret * regret);
                let max_regret = (expert.max_abs_regret * retention).max(regret.abs());
                let rate = (0.5 / max_regret).min((ln_expert_count / square_sum).sqrt());
                // The rate without a regret is that of opera. It is the one term that depends on the unit.
                let rate =
                    square_sum.gt(MIN_SQUARED_REGRET_SUM).select(rate, ln_expert_count.sqrt());
                let past = rate / expert.learning_rate * retention * expert.log_weight;
                let past = expert.learning_rate.gt(0.0).select(past, 0.0);
                let gain = rate * regret;
                expert.log_weight = past + (gain + 1.0).ln_normal(gain);
                expert.squared_regret_sum = square_sum;
                (expert.max_abs_regret, expert.learning_rate) = (max_regret, rate);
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
        expert.log_weight += ratio.ln();
    }
}

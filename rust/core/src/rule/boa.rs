//! Bernstein online aggregation: η = 1/√(2.2·V), S ← S + r − η·r², and the weight is π·η·exp(η·S).

use serde::Deserialize;

use super::weights::{
    ExponentialExpert, update_exponential_weights, write_exponential_weights, write_weights,
};
use super::{Feedback, MIN_SQUARED_REGRET_SUM, WeightRule};
use crate::simd::{ExpertSum, Isa, LaneAxis, Mask, Vector, kernel};
use crate::state::{NoFields, define_fields};

#[derive(Clone, Debug, Deserialize)]
pub struct Boa {
    /// In η, V is at least this fraction of its mean over the experts. Without that floor, an expert
    /// that nearly equals the prediction, such as a rounded mean of the others, takes all the weight.
    #[serde(default)]
    min_variance_ratio: f64,
}

define_fields! {
    struct Expert {
        prior = 0.0,
        /// S, which includes the second-order term.
        cumulative_regret = 0.0,
        squared_regret_sum = 0.0,
        /// Zero until the expert has had a regret.
        learning_rate = 0.0,
    }
}

impl<S: Isa> ExponentialExpert<S> for Expert<S> {
    #[inline(always)]
    fn get_factor(&self) -> Vector<S> {
        self.prior * self.learning_rate
    }

    #[inline(always)]
    fn get_exponent(&self) -> Vector<S> {
        self.cumulative_regret * self.learning_rate
    }
}

impl WeightRule for Boa {
    type Learner<S: Isa> = NoFields<S>;
    type Expert<S: Isa> = Expert<S>;

    #[inline(always)]
    fn compute_weights<S: Isa, A: LaneAxis>(
        &self,
        _learner: &Self::Learner<S>,
        experts: &[Self::Expert<S>],
        weights: &mut [Vector<S>],
    ) -> Vector<S> {
        let weight_sum = write_exponential_weights::<S, A>(experts, weights);
        restore_untried_priors::<S, A>(experts, weights, weight_sum)
    }

    #[inline(always)]
    fn update_weights<S: Isa, A: LaneAxis>(
        &self,
        _learner: &mut Self::Learner<S>,
        experts: &mut [Self::Expert<S>],
        weights: &mut [Vector<S>],
        feedback: &Feedback<S, A>,
    ) -> Vector<S> {
        let (mut has_untried, mut min_square_sum) = (Mask::splat(false), Vector::zero());
        if self.min_variance_ratio > 0.0 {
            min_square_sum = compute_mean_square_sum(experts, feedback) * self.min_variance_ratio;
        }
        let weight_sum = update_exponential_weights(
            experts,
            weights,
            feedback,
            #[inline(always)]
            |expert, regret, retention| {
                let square = regret * regret;
                let square_sum = expert.squared_regret_sum.mul_add(retention, square);
                let variance = square_sum.max(min_square_sum);
                let is_tried = variance.gt(MIN_SQUARED_REGRET_SUM);
                let rate = is_tried.select(1.0 / (variance * 2.2).sqrt(), 0.0);
                let regret_sum = expert.cumulative_regret.mul_add(retention, regret);
                expert.cumulative_regret = (-rate).mul_add(square, regret_sum);
                (expert.squared_regret_sum, expert.learning_rate) = (square_sum, rate);
                has_untried = has_untried | (!is_tried & expert.prior.gt(0.0));
            },
        );
        if has_untried.any() {
            restore_untried_priors::<S, A>(experts, weights, weight_sum)
        } else {
            weight_sum
        }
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

/// Returns the mean of V after this round, weighted by the priors.
#[inline(always)]
fn compute_mean_square_sum<S: Isa, A: LaneAxis>(
    experts: &[Expert<S>],
    feedback: &Feedback<S, A>,
) -> Vector<S> {
    let (mut sum, mut prior_sum) = (ExpertSum::<S, A>::new(), ExpertSum::<S, A>::new());
    feedback.visit_regrets(
        #[inline(always)]
        |index, regret, retention| {
            let Expert { prior, squared_regret_sum, .. } = experts[index];
            let square_sum = squared_regret_sum.mul_add(retention, regret * regret);
            sum.add_product(index, prior.gt(0.0).select(square_sum, 0.0), prior);
            prior_sum.add(index, prior);
        },
    );
    sum.reduce() * (1.0 / prior_sum.reduce().max(f64::MIN_POSITIVE))
}

/// Experts that have had no regret keep their prior, and the others share the rest. Returns the
/// new sum of the weights.
#[cold]
#[inline(never)]
fn restore_untried_priors<S: Isa, A: LaneAxis>(
    experts: &[Expert<S>],
    weights: &mut [Vector<S>],
    weight_sum: Vector<S>,
) -> Vector<S> {
    kernel!({
        let (mut tried_prior, mut has_untried) = (ExpertSum::<S, A>::new(), Mask::splat(false));
        for (index, expert) in experts.iter().enumerate() {
            let is_untried = expert.learning_rate.eq(0.0);
            tried_prior.add(index, is_untried.select(0.0, expert.prior));
            has_untried = has_untried | (is_untried & expert.prior.gt(0.0));
        }
        let scale = tried_prior.reduce() / weight_sum.max(f64::MIN_POSITIVE);
        let scale = A::reduce_any(has_untried).select(scale, 1.0);
        write_weights::<S, A>(
            weights,
            #[inline(always)]
            |index, weight| {
                experts[index].learning_rate.eq(0.0).select(experts[index].prior, weight * scale)
            },
        )
    })
}

//! NormalHedge: the weight is π·R₊·exp(R₊²/2c), with c such that Σ π·exp(R₊²/2c) = e.
//!
//! With z = R₊/max R, the search is for k = (max R)²/2c, which has no unit and changes little from
//! round to round.

use serde::Deserialize;

use super::weights::{replace_zero_weights, write_weights};
use super::{Feedback, WeightRule};
use crate::simd::{ExpertSum, Isa, LaneAxis, Vector};
use crate::state::define_fields;

const MAX_NEWTON_STEPS: usize = 100;
const BISECTION_STEPS: usize = 60;

#[derive(Clone, Debug, Deserialize)]
pub struct NormalHedge;

define_fields! {
    struct Learner {
        /// 1/max R, or 0 if no regret is positive.
        inverse_max_regret = 0.0,
        /// k.
        exponent_scale = 1.0,
    }
}

define_fields! {
    struct Expert { prior = 0.0, cumulative_regret = 0.0 }
}

impl<S: Isa> Learner<S> {
    /// Returns z and exp(k·(z² − 1)).
    #[inline(always)]
    fn compute_terms(&self, cumulative_regret: Vector<S>) -> (Vector<S>, Vector<S>) {
        let z = (cumulative_regret * self.inverse_max_regret).clamp(0.0, 1.0);
        (z, (z.mul_add(z, -1.0) * self.exponent_scale).exp_bounded())
    }
}

impl WeightRule for NormalHedge {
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
                let (z, growth) = learner.compute_terms(experts[index].cumulative_regret);
                experts[index].prior * z * growth
            },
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
        let mut max_regret = Vector::zero();
        feedback.visit_regrets(
            #[inline(always)]
            |index, regret, retention| {
                let expert = &mut experts[index];
                expert.cumulative_regret =
                    feedback.add_regret(expert.cumulative_regret * retention, regret);
                max_regret =
                    max_regret.max(expert.prior.gt(0.0).select(expert.cumulative_regret, 0.0));
            },
        );
        let max_regret = A::reduce_max(max_regret);
        let mut is_searching = max_regret.ge(1e-300);
        learner.inverse_max_regret = is_searching.select(1.0 / max_regret, 0.0);
        // ln Σ π·exp(k·z²) is convex and increasing in k, so Newton's method converges from any start.
        for _ in 0..MAX_NEWTON_STEPS {
            if !is_searching.any() {
                break;
            }
            let (mut sum, mut moment) = (ExpertSum::<S, A>::new(), ExpertSum::<S, A>::new());
            for (index, expert) in experts.iter().enumerate() {
                let (z, growth) = learner.compute_terms(expert.cumulative_regret);
                sum.add_product(index, expert.prior, growth);
                moment.add_product(index, expert.prior * growth, z * z);
            }
            let (sum, k) = (sum.reduce(), learner.exponent_scale);
            let step = (1.0 - k - sum.ln()) * sum / moment.reduce();
            learner.exponent_scale = is_searching.select((k + step).clamp(1.0, 700.0), k);
            is_searching = is_searching & step.abs().ge(1e-7);
        }
        self.compute_weights::<S, A>(learner, experts, weights)
    }

    #[inline(always)]
    fn scale_weight<S: Isa>(
        &self,
        learner: &Self::Learner<S>,
        expert: &mut Self::Expert<S>,
        ratio: Vector<S>,
    ) {
        let regret = expert.cumulative_regret;
        let (z, growth) = learner.compute_terms(regret);
        let (target, mut low, mut high) = (ratio * z * growth, Vector::zero(), regret);
        for _ in 0..BISECTION_STEPS {
            let middle = (low + high) * 0.5;
            let (z, growth) = learner.compute_terms(middle);
            let is_below = (z * growth).lt(target);
            (low, high) = (is_below.select(middle, low), is_below.select(high, middle));
        }
        expert.cumulative_regret = regret.gt(0.0).select(high, regret);
    }
}

//! What a rule learns from in one round.

use std::marker::PhantomData;

use crate::array::Prefetcher;
use crate::simd::{Isa, LaneAxis, Mask, Vector};

/// Expert n's regret is `activations[n] * cost_scale * (learner_cost - costs[n])`. The single
/// vectors are learner values.
pub(crate) struct Feedback<'a, S: Isa, A> {
    pub costs: &'a [Vector<S>],
    pub learner_cost: Vector<S>,
    pub cost_scale: Vector<S>,
    /// A difference of costs up to this value is rounding error, and counts as zero.
    pub cost_tolerance: Vector<S>,
    pub activations: &'a [Vector<S>],
    pub all_awake: bool,
    /// Whether the costs are linearized at the prediction, and are not u(loss) itself.
    pub uses_gradient: bool,
    /// The fraction of the past that each round drops.
    pub forgetting_rate: f64,
    /// The sum of the weights before this round.
    pub weight_sum: Vector<S>,
    /// ln N for the N experts with a positive prior, and at least ln 2.
    pub ln_expert_count: Vector<S>,
    pub may_have_infinite_cost: Mask<S>,
    /// Later forecasts, which are fetched from memory while the experts are visited.
    pub prefetcher: Prefetcher,
    pub axis: PhantomData<A>,
}

impl<S: Isa, A: LaneAxis> Feedback<'_, S, A> {
    /// Rates near 1/√V would give all the weight to an expert whose regret is rounding error.
    #[inline(always)]
    pub(super) fn compute_regret(&self, cost: Vector<S>, activation: Vector<S>) -> Vector<S> {
        let difference = self.learner_cost - cost;
        let regret = difference * activation * self.cost_scale;
        difference.abs().le(self.cost_tolerance).select(0.0, regret)
    }

    /// Returns the rounding error that a regret may have.
    #[inline(always)]
    pub(super) fn get_regret_tolerance(&self) -> Vector<S> {
        self.cost_tolerance * self.cost_scale.abs()
    }

    /// Returns `past + regret`, or zero if the terms cancel up to rounding. It is for rules whose
    /// weights jump where a cumulative regret becomes positive.
    #[inline(always)]
    pub(super) fn add_regret(&self, past: Vector<S>, regret: Vector<S>) -> Vector<S> {
        let sum = past + regret;
        sum.abs().lt(self.get_regret_tolerance().min(regret.abs())).select(0.0, sum)
    }

    /// Calls `visit(vector_index, cost, activation)` for `count` vectors from `first_index` on.
    #[inline(always)]
    pub fn visit_costs(
        &self,
        first_index: usize,
        count: usize,
        mut visit: impl FnMut(usize, Vector<S>, Vector<S>),
    ) {
        let activations = &self.activations[..self.costs.len()];
        // If all experts are awake, only the last vector differs. Rereading one of the others
        // keeps the rest out of the cache.
        let min_index = if self.all_awake { activations.len().saturating_sub(2) } else { 0 };
        for index in first_index..activations.len().min(first_index + count) {
            if A::HAS_ONE_LEARNER {
                self.prefetcher.prefetch_at(index);
            }
            let activation_index = if A::HAS_ONE_LEARNER { index.max(min_index) } else { index };
            visit(index, self.costs[index], activations[activation_index]);
        }
    }

    /// Calls `visit(vector_index, regret, retention_factor)` for `count` vectors from `first_index`
    /// on. The factor is the fraction of the past that stays; it is 1 for a sleeping expert.
    #[inline(always)]
    pub(super) fn visit_regrets_from(
        &self,
        first_index: usize,
        count: usize,
        mut visit: impl FnMut(usize, Vector<S>, Vector<S>),
    ) {
        self.visit_costs(
            first_index,
            count,
            #[inline(always)]
            |index, cost, activation| {
                let regret = self.compute_regret(cost, activation);
                visit(index, regret, activation.mul_add(-self.forgetting_rate, 1.0));
            },
        );
    }

    /// As `visit_regrets_from`, for all experts.
    #[inline(always)]
    pub fn visit_regrets(&self, visit: impl FnMut(usize, Vector<S>, Vector<S>)) {
        self.visit_regrets_from(0, self.costs.len(), visit);
    }
}

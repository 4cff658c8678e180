//! The evidence for the regret bound of the Aggregating Algorithm.

use crate::simd::{Isa, Vector};
use crate::state::define_fields;
use crate::substitution::C_TOLERANCE;

/// A proved bound on the learner's cumulative cost.
#[derive(Clone, Copy, Debug)]
pub struct Bound {
    /// The multiplicative constant in the bound.
    pub c: f64,
    pub total: f64,
}

define_fields! {
    /// Every round so far had cost ≤ `max_c`·Ψ(outcome), up to excesses that sum to `slack`.
    struct RegretEvidence { max_c = 1.0, slack = 0.0 }
}

impl<S: Isa> RegretEvidence<S> {
    #[inline(always)]
    pub fn new() -> Self {
        Self { max_c: Vector::splat(1.0), slack: Vector::zero(), _alignment: [] }
    }

    /// Returns `c`, raised if necessary to cover an outcome that is not one of the game's columns.
    /// An excess that is rounding error relative to `cost_scale` is left to the slack.
    #[inline(always)]
    pub fn compute_covering_c(
        c: Vector<S>,
        cost: Vector<S>,
        mix_cost: Vector<S>,
        cost_scale: Vector<S>,
    ) -> Vector<S> {
        let ratio = (mix_cost.gt(0.0) & mix_cost.is_finite()).select(cost / mix_cost, 1.0);
        let ratio = (cost - mix_cost).gt(cost_scale * C_TOLERANCE).select(ratio, ratio.min(1.0));
        c.ge(ratio).select(c, ratio)
    }

    #[inline(always)]
    pub fn add_round(&mut self, c: Vector<S>, cost: Vector<S>, mix_cost: Vector<S>) {
        let c = c.gt(1.0 + C_TOLERANCE).select(c, 1.0);
        let excess = cost - c * mix_cost;
        self.max_c = self.max_c.max(c);
        self.slack += excess.gt(0.0).select(excess, 0.0);
    }

    /// Adds the rounds of `other`, lane by lane.
    #[inline(always)]
    pub fn merge_lanes(&mut self, other: Self) {
        self.max_c = self.max_c.max(other.max_c);
        self.slack += other.slack;
    }

    /// Adds the rounds in all lanes of `other` to every lane.
    #[inline(always)]
    pub fn merge_all_lanes<W: Isa>(&mut self, other: &RegretEvidence<W>) {
        self.max_c = self.max_c.max(other.max_c.reduce_max());
        self.slack += other.slack.sum();
    }
}

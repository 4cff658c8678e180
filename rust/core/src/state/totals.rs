//! Cumulative costs, for summaries and certificates. No rule reads them.

use std::marker::PhantomData;

use super::{FieldSet, FieldShape, StateSchema, define_fields};
use crate::simd::{Isa, LANES, LaneAxis, Mask, Vector, as_scalars, kernel};

/// One learner's sums of u(loss) over the rounds that it has learned.
#[derive(Clone, Debug, Default)]
pub struct CostTotals {
    pub round_count: f64,
    /// The rounds in which the learner's loss was infinite.
    pub infinite_count: f64,
    pub learner_cost: f64,
    /// The cost of the unweighted mean of the awake experts.
    pub baseline_cost: f64,
    /// Shape (experts,): the cost while awake.
    pub expert_cost: Vec<f64>,
    /// Shape (experts,), or empty if no expert has slept.
    pub asleep_count: Vec<f64>,
    pub learner_cost_while_asleep: Vec<f64>,
}

define_fields! {
    struct LearnerTotals {
        round_count = 0.0,
        infinite_count = 0.0,
        learner_cost = 0.0,
        baseline_cost = 0.0,
    }
}

define_fields! {
    struct AwakeTotals { expert_cost = 0.0 }
}

define_fields! {
    struct AsleepTotals { asleep_count = 0.0, learner_cost_while_asleep = 0.0 }
}

#[derive(Clone)]
pub(crate) struct CostAccumulator<S: Isa, A> {
    expert_count: usize,
    /// `LearnerTotals`, then `AwakeTotals`, then `AsleepTotals`, which are allocated on first use.
    values: Vec<Vector<S>>,
    axis: PhantomData<A>,
}

impl<S: Isa, A: LaneAxis> CostAccumulator<S, A> {
    const EXPERT_OFFSET: usize = LearnerTotals::<S>::COUNT;

    pub fn new(expert_count: usize) -> Self {
        let values = vec![Vector::zero(); Self::EXPERT_OFFSET + A::count_vectors(expert_count)];
        Self { expert_count, values, axis: PhantomData }
    }

    pub fn build_schema(expert_count: usize) -> StateSchema<A> {
        let (mut schema, per_expert) = (StateSchema::new(), FieldShape::PerExpert(expert_count));
        schema.add_fields("totals.", FieldShape::PerLearner, LearnerTotals::<S>::FIELDS);
        schema.add_fields("totals.", per_expert, AwakeTotals::<S>::FIELDS);
        schema.add_fields("totals.", per_expert, AsleepTotals::<S>::FIELDS);
        schema
    }

    /// Returns the buffer that `build_schema` describes.
    #[inline(always)]
    pub fn get_state(&mut self) -> &mut [Vector<S>] {
        let length = Self::EXPERT_OFFSET + 3 * A::count_vectors(self.expert_count);
        if self.values.len() < length {
            self.values.resize(length, Vector::zero());
        }
        &mut self.values
    }

    #[inline(always)]
    pub fn get_learner_totals(&self) -> &LearnerTotals<S> {
        LearnerTotals::view(&self.values)
    }

    #[inline(always)]
    pub fn get_expert_costs(&mut self) -> &mut [Vector<S>] {
        &mut self.values[Self::EXPERT_OFFSET..][..A::count_vectors(self.expert_count)]
    }

    #[inline(always)]
    fn split_expert_totals(&mut self) -> (&mut [Vector<S>], &mut [AsleepTotals<S>]) {
        let vector_count = A::count_vectors(self.expert_count);
        let (awake, asleep) = self.get_state()[Self::EXPERT_OFFSET..].split_at_mut(vector_count);
        (awake, AsleepTotals::view_all_mut(asleep, vector_count))
    }

    /// The arguments are learner values.
    #[inline(always)]
    pub fn add_learner_cost(
        &mut self,
        round_count: Vector<S>,
        cost: Vector<S>,
        baseline_cost: Vector<S>,
    ) {
        let totals = LearnerTotals::view_mut(&mut self.values);
        totals.round_count += round_count;
        totals.infinite_count += cost.eq(f64::INFINITY).select(1.0, 0.0);
        totals.learner_cost += cost;
        totals.baseline_cost += baseline_cost;
    }

    /// Adds costs from rounds in which all experts were awake.
    #[inline(always)]
    pub fn add_expert_costs(&mut self, costs: &[Vector<S>]) {
        for (total, &cost) in self.get_expert_costs().iter_mut().zip(costs) {
            *total += cost;
        }
    }

    /// Adds one round with any activations, for the learners in `is_active`.
    #[inline(always)]
    pub fn add_masked_costs(
        &mut self,
        costs: &[Vector<S>],
        activations: &[Vector<S>],
        learner_cost: Vector<S>,
        is_active: Mask<S>,
    ) {
        let (awake_totals, asleep_totals) = self.split_expert_totals();
        let totals = awake_totals.iter_mut().zip(asleep_totals);
        for ((total, asleep), (&cost, &activation)) in totals.zip(costs.iter().zip(activations)) {
            let (is_asleep, absence) = (is_active & activation.lt(1.0), 1.0 - activation);
            *total = is_active.select(cost.mul_add(activation, *total), *total);
            asleep.asleep_count += is_asleep.select(absence, 0.0);
            asleep.learner_cost_while_asleep += is_asleep.select(absence * learner_cost, 0.0);
        }
    }

    /// Adds `[expert_cost, asleep_count, learner_cost_while_asleep]` to one vector of experts.
    #[inline(always)]
    pub fn add_vector_totals(&mut self, vector_index: usize, increments: [[f64; LANES]; 3]) {
        let (awake_totals, asleep_totals) = self.split_expert_totals();
        awake_totals[vector_index] += Vector::new(increments[0]);
        asleep_totals[vector_index].asleep_count += Vector::new(increments[1]);
        asleep_totals[vector_index].learner_cost_while_asleep += Vector::new(increments[2]);
    }

    pub fn merge_totals(&mut self, mut other: Self) {
        if other.values.len() > self.values.len() {
            std::mem::swap(self, &mut other);
        }
        kernel!({
            for (total, &part) in self.values.iter_mut().zip(&other.values) {
                *total += part;
            }
        });
    }

    /// Returns the totals of the learner in lane 0.
    pub fn get_totals(&self) -> CostTotals {
        let collect_experts = |offset: usize, stride: usize| -> Vec<f64> {
            let values = as_scalars(self.values.get(offset..).unwrap_or_default());
            let expert_count = if values.is_empty() { 0 } else { self.expert_count };
            (0..expert_count).map(|expert| values[A::get_scalar_index(expert, 0, stride)]).collect()
        };
        let totals = self.get_learner_totals();
        let asleep_offset = Self::EXPERT_OFFSET + A::count_vectors(self.expert_count);
        CostTotals {
            round_count: totals.round_count.first(),
            infinite_count: totals.infinite_count.first(),
            learner_cost: totals.learner_cost.first(),
            baseline_cost: totals.baseline_cost.first(),
            expert_cost: collect_experts(Self::EXPERT_OFFSET, 1),
            asleep_count: collect_experts(asleep_offset, 2),
            learner_cost_while_asleep: collect_experts(asleep_offset + 1, 2),
        }
    }
}

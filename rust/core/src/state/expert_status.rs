//! Which experts have joined.
//!
//! A sleeping expert accumulates the learner's cost, so its weight drifts from its prior. An expert
//! first seen after the warm-up rounds is therefore initialized at its prior weight.

use std::marker::PhantomData;

use super::{Field, FieldShape, StateSchema};
use crate::simd::{ExpertSum, Isa, LaneAxis, Mask, Vector, as_scalars, as_scalars_mut, kernel};

/// The expert has no weight and no influence.
const ABSENT: f64 = 0.0;
/// The expert was initialized with the learner, and has been asleep since.
const EXPECTED: f64 = 1.0;
const SEEN: f64 = 2.0;

#[derive(Clone)]
pub(crate) struct ExpertStatus<S: Isa, A> {
    expert_count: usize,
    /// The warm-up rounds left, then each expert's status. Padding lanes hold `SEEN`.
    values: Vec<Vector<S>>,
    /// Whether every learner has seen every expert.
    pub all_seen: bool,
    axis: PhantomData<A>,
}

impl<S: Isa, A: LaneAxis> ExpertStatus<S, A> {
    /// The experts are expected if `warmup_round_count` is positive, and absent otherwise.
    pub fn new(expert_count: usize, warmup_round_count: usize) -> Self {
        let initial_status = if warmup_round_count > 0 { EXPECTED } else { ABSENT };
        let values = vec![Vector::splat(initial_status); 1 + A::count_vectors(expert_count)];
        let mut status = Self { expert_count, values, all_seen: false, axis: PhantomData };
        status.modify_state(|values| values[0] = Vector::splat(warmup_round_count as f64));
        status
    }

    pub fn build_schema(expert_count: usize) -> StateSchema<A> {
        let warmup = Field { name: "warmup_rounds_left", initial_value: 0.0 };
        let status = Field { name: "expert_status", initial_value: ABSENT };
        let mut schema = StateSchema::new();
        schema.add_fields("", FieldShape::PerLearner, &[warmup]);
        schema.add_fields("", FieldShape::PerExpert(expert_count), &[status]);
        schema
    }

    /// Returns the buffer that `build_schema` describes.
    pub fn get_state(&self) -> &[Vector<S>] {
        &self.values
    }

    pub fn modify_state(&mut self, modify: impl FnOnce(&mut [Vector<S>])) {
        modify(&mut self.values);
        as_scalars_mut(&mut self.values[1..])[self.expert_count * A::LEARNER_COUNT..].fill(SEEN);
        self.all_seen = as_scalars(&self.values[1..]).iter().all(|&status| status == SEEN);
    }

    #[inline(always)]
    pub fn is_in_warmup(&self) -> bool {
        self.values[0].gt(0.0).any()
    }

    #[inline(always)]
    fn is_new(&self, vector_index: usize, activations: Option<&[Vector<S>]>) -> Mask<S> {
        let min_status = self.values[0].gt(0.0).select(EXPECTED, SEEN);
        let is_new = self.values[1 + vector_index].lt(min_status);
        if let Some(activations) = activations {
            is_new & activations[vector_index].gt(0.0)
        } else {
            is_new
        }
    }

    /// Returns the learners for which an awake expert must be initialized. `None` means that all
    /// experts are awake.
    #[inline(always)]
    pub fn find_new_experts(&self, activations: Option<&[Vector<S>]>) -> Mask<S> {
        let mut found = Mask::splat(false);
        for vector_index in 0..self.values.len() - 1 {
            found = found | self.is_new(vector_index, activations);
        }
        A::reduce_any(found)
    }

    #[inline(always)]
    pub fn has_new_experts(&self, activations: Option<&[Vector<S>]>) -> bool {
        !self.all_seen && kernel!({ self.find_new_experts(activations).any() })
    }

    /// Writes `prior` renormalized over the experts that have joined or join now, and 1 or 0 for
    /// whether each expert joins now.
    #[inline(always)]
    pub fn write_joined_prior(
        &self,
        prior: &[Vector<S>],
        activations: &[Vector<S>],
        joined_prior: &mut [Vector<S>],
        is_new: &mut [Vector<S>],
    ) {
        let mut sum = ExpertSum::<S, A>::new();
        for (index, &prior) in prior.iter().enumerate() {
            let joins = self.is_new(index, Some(activations));
            is_new[index] = joins.select(1.0, 0.0);
            joined_prior[index] = (joins | self.values[1 + index].gt(ABSENT)).select(prior, 0.0);
            sum.add(index, joined_prior[index]);
        }
        let sum = sum.reduce().max(f64::MIN_POSITIVE);
        for prior in joined_prior {
            *prior = *prior / sum;
        }
    }

    /// Returns how many rounds can be learned without initializing an expert, whichever are awake.
    pub fn count_rounds_before_initialization(&self) -> usize {
        match (self.all_seen, self.has_new_experts(None)) {
            (true, _) => usize::MAX,
            (_, true) => 0,
            _ => self.values[0].first() as usize,
        }
    }

    /// Records who was awake in `round_count` rounds that the learners in `is_active` learned.
    /// `None` means that all experts were awake.
    #[inline(always)]
    pub fn mark_seen(
        &mut self,
        activations: Option<&[Vector<S>]>,
        round_count: f64,
        is_active: Mask<S>,
    ) {
        if self.all_seen {
            return;
        }
        let mut has_unseen = Mask::splat(false);
        for (index, status) in self.values[1..].iter_mut().enumerate() {
            let is_awake = match activations {
                Some(activations) => is_active & activations[index].gt(0.0),
                None => is_active,
            };
            *status = is_awake.select(SEEN, *status);
            has_unseen = has_unseen | status.lt(SEEN);
        }
        self.all_seen = !has_unseen.any();
        // An expert that is added later is absent, so the warm-up ends once all are seen.
        let rounds_left = (self.values[0] - is_active.select(round_count, 0.0)).max(0.0);
        self.values[0] = A::reduce_any(has_unseen).select(rounds_left, 0.0);
    }

    /// Returns an activation of 1 for each expert seen, or for all experts while none has been.
    pub fn get_seen_activations(&self) -> Vec<Vector<S>> {
        kernel!({
            let mut activations = A::spread_experts(std::iter::repeat_n(1.0, self.expert_count));
            let mut has_seen = Mask::splat(false);
            for (activation, status) in activations.iter().zip(&self.values[1..]) {
                has_seen = has_seen | (activation.gt(0.0) & status.eq(SEEN));
            }
            let has_seen = A::reduce_any(has_seen);
            for (activation, status) in activations.iter_mut().zip(&self.values[1..]) {
                *activation = (has_seen & status.lt(SEEN)).select(0.0, *activation);
            }
            activations
        })
    }
}

//! The median of the forecasts, entry by entry, weighted by prior times activation.

use super::{Forecaster, Requirements, RoundKernel, WeightedAverage};
use crate::round::{Round, ScoredPrediction};
use crate::rule::Mean;
use crate::simd::{Isa, LaneAxis, Vector, ensure_length};
use crate::state::StateSchema;

pub(super) struct Median<S: Isa, A> {
    /// Its state holds the prior, and its weights are those of the median.
    mean: WeightedAverage<S, A, Mean>,
    weights: Vec<Vector<S>>,
    scratch: Vec<Vector<S>>,
}

impl<S: Isa, A: LaneAxis> Median<S, A> {
    pub fn new(expert_count: usize) -> Self {
        let mean = WeightedAverage::new(Mean, false, 0.0, expert_count);
        Self { mean, weights: Vec::new(), scratch: Vec::new() }
    }
}

impl<S: Isa, A: LaneAxis> Forecaster<S, A> for Median<S, A> {
    fn get_requirements(&self) -> Requirements {
        self.mean.get_requirements()
    }

    fn get_state_length(&self, vector_count: usize) -> usize {
        self.mean.get_state_length(vector_count)
    }

    fn describe_state(&self, prefix: &str, schema: &mut StateSchema<A>) {
        self.mean.describe_state(prefix, schema);
    }

    fn initialize_experts(
        &mut self,
        state: &mut [Vector<S>],
        prior: &[Vector<S>],
        is_new: &[Vector<S>],
    ) {
        self.mean.initialize_experts(state, prior, is_new);
    }

    fn write_weights(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        weights: &mut [Vector<S>],
    ) {
        self.mean.write_weights(state, activations, weights);
    }
}

impl<S: Isa, A: LaneAxis> RoundKernel<S, A> for Median<S, A> {
    const HAS_BLOCK_LOOP: bool = false;

    #[inline(always)]
    fn predict_round(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        prediction: &mut [f64],
        _member_predictions: &mut [f64],
    ) {
        let weights = ensure_length(&mut self.weights, round.activations.len());
        self.mean.write_weights(state, round.activations, weights);
        round.write_medians(weights, &Vector::splat(1.0), &mut self.scratch, prediction);
    }

    #[inline(always)]
    fn update_state(
        &mut self,
        _state: &mut [Vector<S>],
        _round: &Round<S, A>,
        _scored: &ScoredPrediction<S>,
        _member_predictions: &[f64],
    ) {
    }
}

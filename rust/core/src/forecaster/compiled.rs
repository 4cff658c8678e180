//! A forecaster of any type, with its round methods compiled for one instruction set.

use super::block::{Block, BlockState, run_block};
use super::{AaParameters, Bound, Forecaster, Requirements, RoundKernel};
use crate::round::{Round, ScoredPrediction};
use crate::simd::{Isa, LaneAxis, Vector, kernel};
use crate::state::StateSchema;

trait CompiledForecaster<S: Isa, A: LaneAxis>: Forecaster<S, A> {
    fn call_predict_round(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        prediction: &mut [f64],
        member_predictions: &mut [f64],
    );

    fn call_update_state(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
        member_predictions: &[f64],
    );

    fn call_run_block(&mut self, state: &mut BlockState<S, A>, block: &mut Block);
}

impl<S: Isa, A: LaneAxis, F: RoundKernel<S, A>> CompiledForecaster<S, A> for F {
    fn call_predict_round(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        prediction: &mut [f64],
        member_predictions: &mut [f64],
    ) {
        kernel!({ self.predict_round(state, round, prediction, member_predictions) });
    }

    fn call_update_state(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
        member_predictions: &[f64],
    ) {
        kernel!({ self.update_state(state, round, scored, member_predictions) });
    }

    fn call_run_block(&mut self, state: &mut BlockState<S, A>, block: &mut Block) {
        if const { F::HAS_BLOCK_LOOP && !S::IS_BASELINE } {
            run_block(self, state, block);
        }
    }
}

pub(crate) struct BoxedForecaster<S: Isa, A> {
    inner: Box<dyn CompiledForecaster<S, A>>,
    pub has_block_loop: bool,
    // Cached, because an ensemble reads them in every round.
    state_length: usize,
    member_prediction_count: usize,
}

impl<S: Isa, A: LaneAxis> BoxedForecaster<S, A> {
    pub(super) fn new<F: RoundKernel<S, A>>(forecaster: F, expert_count: usize) -> Self {
        Self {
            has_block_loop: F::HAS_BLOCK_LOOP && !S::IS_BASELINE,
            state_length: forecaster.get_state_length(A::count_vectors(expert_count)),
            member_prediction_count: forecaster.count_member_predictions(),
            inner: Box::new(forecaster),
        }
    }

    /// See [`Block`]. Does nothing unless `has_block_loop`.
    pub fn run_block(&mut self, state: &mut BlockState<S, A>, block: &mut Block) {
        self.inner.call_run_block(state, block);
    }
}

impl<S: Isa, A: LaneAxis> Forecaster<S, A> for BoxedForecaster<S, A> {
    fn get_requirements(&self) -> Requirements {
        self.inner.get_requirements()
    }

    #[inline(always)]
    fn get_state_length(&self, _vector_count: usize) -> usize {
        self.state_length
    }

    #[inline(always)]
    fn count_member_predictions(&self) -> usize {
        self.member_prediction_count
    }

    fn describe_state(&self, prefix: &str, schema: &mut StateSchema<A>) {
        self.inner.describe_state(prefix, schema);
    }

    fn initialize_state(&mut self, state: &mut [Vector<S>]) {
        self.inner.initialize_state(state);
    }

    fn initialize_experts(
        &mut self,
        state: &mut [Vector<S>],
        prior: &[Vector<S>],
        is_new: &[Vector<S>],
    ) {
        self.inner.initialize_experts(state, prior, is_new);
    }

    fn write_weights(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        weights: &mut [Vector<S>],
    ) {
        self.inner.write_weights(state, activations, weights);
    }

    fn compute_bound(&self, state: &[Vector<S>], first_expert_bound: Option<f64>) -> Option<Bound> {
        self.inner.compute_bound(state, first_expert_bound)
    }

    fn get_aa_parameters(&self) -> Option<&AaParameters> {
        self.inner.get_aa_parameters()
    }

    fn get_last_c(&self) -> f64 {
        self.inner.get_last_c()
    }

    fn compute_pseudo_prediction(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
    ) -> Option<Vec<f64>> {
        self.inner.compute_pseudo_prediction(state, round)
    }
}

impl<S: Isa, A: LaneAxis> RoundKernel<S, A> for BoxedForecaster<S, A> {
    const HAS_BLOCK_LOOP: bool = false;

    #[inline(always)]
    fn predict_round(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        prediction: &mut [f64],
        member_predictions: &mut [f64],
    ) {
        self.inner.call_predict_round(state, round, prediction, member_predictions);
    }

    #[inline(always)]
    fn update_state(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
        member_predictions: &[f64],
    ) {
        self.inner.call_update_state(state, round, scored, member_predictions);
    }
}

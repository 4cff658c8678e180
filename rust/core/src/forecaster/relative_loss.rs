//! A weighted mean whose rule compares each expert with a reference forecaster, such as the median.
//!
//! The state holds the mean's state and then the reference's. The reference does not learn.

use super::{BoxedForecaster, Forecaster, Requirements, RoundKernel};
use crate::loss::Objective;
use crate::round::{Round, RoundScores, ScoredPrediction};
use crate::simd::{Isa, LaneAxis, Vector};
use crate::state::StateSchema;

pub(super) struct RelativeLoss<S: Isa, A> {
    average: BoxedForecaster<S, A>,
    reference: BoxedForecaster<S, A>,
    reference_prediction: Vec<f64>,
    reference_scores: RoundScores<S>,
}

impl<S: Isa, A: LaneAxis> RelativeLoss<S, A> {
    pub fn new(
        average: BoxedForecaster<S, A>,
        reference: BoxedForecaster<S, A>,
        objective: &Objective<S>,
    ) -> Self {
        Self {
            average,
            reference,
            reference_prediction: vec![0.0; objective.forecast_width * A::LEARNER_COUNT],
            reference_scores: RoundScores::new(objective),
        }
    }
}

impl<S: Isa, A: LaneAxis> Forecaster<S, A> for RelativeLoss<S, A> {
    fn get_requirements(&self) -> Requirements {
        self.average.get_requirements()
    }

    fn get_state_length(&self, vector_count: usize) -> usize {
        self.average.get_state_length(vector_count) + self.reference.get_state_length(vector_count)
    }

    fn describe_state(&self, prefix: &str, schema: &mut StateSchema<A>) {
        self.average.describe_state(prefix, schema);
        self.reference.describe_state(&format!("{prefix}reference."), schema);
    }

    fn initialize_experts(
        &mut self,
        state: &mut [Vector<S>],
        prior: &[Vector<S>],
        is_new: &[Vector<S>],
    ) {
        let (state, reference_state) =
            state.split_at_mut(self.average.get_state_length(prior.len()));
        self.average.initialize_experts(state, prior, is_new);
        self.reference.initialize_experts(reference_state, prior, is_new);
    }

    fn write_weights(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        weights: &mut [Vector<S>],
    ) {
        self.average.write_weights(state, activations, weights);
    }
}

impl<S: Isa, A: LaneAxis> RoundKernel<S, A> for RelativeLoss<S, A> {
    const HAS_BLOCK_LOOP: bool = false;

    #[inline(always)]
    fn predict_round(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        prediction: &mut [f64],
        _member_predictions: &mut [f64],
    ) {
        self.average.predict_round(state, round, prediction, &mut []);
    }

    #[inline(always)]
    fn update_state(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
        _member_predictions: &[f64],
    ) {
        let (state, reference_state) =
            state.split_at_mut(self.average.get_state_length(round.activations.len()));
        let Self { average, reference, reference_prediction, reference_scores } = self;
        reference.predict_round(reference_state, round, reference_prediction, &mut []);
        reference_scores.score_round(round, reference_prediction, scored.outcome, false);
        let scored = ScoredPrediction {
            minibatch_position: scored.minibatch_position,
            ..reference_scores.as_scored_prediction(round.has_points(), false)
        };
        average.update_state(state, round, &scored, &[]);
    }
}

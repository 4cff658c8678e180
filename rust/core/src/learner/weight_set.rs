//! One forecaster with its state and its round: one weight vector, or one in each lane.

use std::sync::Arc;

use super::Observation;
use crate::error::Result;
use crate::forecaster::{BoxedForecaster, Forecaster, Requirements, RoundKernel, RuleSpec};
use crate::loss::Objective;
use crate::round::{RoundBuffer, RoundScores, ScoredPrediction};
use crate::simd::{Isa, LaneAxis, Mask, Vector, kernel};
use crate::state::{ExpertStatus, restore_lanes};

pub(super) struct WeightSet<S: Isa, A> {
    pub objective: Objective<S>,
    pub forecaster: BoxedForecaster<S, A>,
    pub requirements: Requirements,
    pub state: Vec<Vector<S>>,
    pub status: ExpertStatus<S, A>,
    pub buffer: RoundBuffer<S, A>,
    pub scores: RoundScores<S>,
    prior: Arc<[Vector<S>]>,
    /// The state with new experts initialized, until an outcome makes that permanent.
    provisional_state: Vec<Vector<S>>,
    is_provisional_for_loaded_round: bool,
    state_copy: Vec<Vector<S>>,
}

impl<S: Isa, A: LaneAxis> WeightSet<S, A> {
    /// The state is empty until `initialize_state`.
    pub fn new(
        objective: Objective<S>,
        rule: &RuleSpec,
        prior: Arc<[Vector<S>]>,
        expert_count: usize,
        warmup_round_count: usize,
    ) -> Result<Self> {
        let forecaster = rule.build_forecaster(&objective, expert_count)?;
        Ok(Self {
            requirements: forecaster.get_requirements(),
            forecaster,
            state: Vec::new(),
            status: ExpertStatus::new(expert_count, warmup_round_count),
            buffer: RoundBuffer::new(expert_count),
            scores: RoundScores::new(&objective),
            objective,
            prior,
            provisional_state: Vec::new(),
            is_provisional_for_loaded_round: false,
            state_copy: Vec::new(),
        })
    }

    /// `state` has the initial value in every field.
    pub fn initialize_state(&mut self, state: Vec<Vector<S>>) {
        self.state = state;
        self.forecaster.initialize_state(&mut self.state);
        if self.status.is_in_warmup() {
            let is_new = A::spread_experts(std::iter::repeat_n(1.0, self.buffer.expert_count));
            self.forecaster.initialize_experts(&mut self.state, &self.prior, &is_new);
        }
    }

    /// Writes `provisional_state`. `None` stands for the activations of the loaded round.
    #[inline(never)]
    fn initialize_new_experts(&mut self, activations: Option<&[Vector<S>]>) {
        kernel!({
            self.is_provisional_for_loaded_round = activations.is_none();
            let activations = activations.unwrap_or(&self.buffer.activations);
            let (mut joined_prior, mut is_new) = (activations.to_vec(), activations.to_vec());
            self.status.write_joined_prior(
                &self.prior,
                activations,
                &mut joined_prior,
                &mut is_new,
            );
            self.provisional_state.clone_from(&self.state);
            self.forecaster.initialize_experts(&mut self.provisional_state, &joined_prior, &is_new);
            let is_unchanged = !self.status.find_new_experts(Some(activations));
            if is_unchanged.any() {
                restore_lanes(&mut self.provisional_state, &self.state, &is_unchanged);
            }
        });
    }

    /// Returns whether `provisional_state` is the state for a round with these activations.
    #[inline(always)]
    fn prepare_state(&mut self, activations: Option<&[Vector<S>]>) -> bool {
        let has_new_experts =
            self.status.has_new_experts(Some(activations.unwrap_or(&self.buffer.activations)));
        if has_new_experts {
            self.initialize_new_experts(activations);
        }
        has_new_experts
    }

    #[inline(always)]
    pub fn predict_round(&mut self, prediction: &mut [f64], member_predictions: &mut [f64]) {
        let state = if self.prepare_state(None) { &self.provisional_state } else { &self.state };
        self.forecaster.predict_round(
            state,
            &self.buffer.as_round(&self.objective),
            prediction,
            member_predictions,
        );
    }

    pub fn compute_pseudo_prediction(&mut self) -> Option<Vec<f64>> {
        let state = if self.prepare_state(None) { &self.provisional_state } else { &self.state };
        self.forecaster.compute_pseudo_prediction(state, &self.buffer.as_round(&self.objective))
    }

    pub fn write_weights(&mut self, activations: Option<&[Vector<S>]>, weights: &mut [Vector<S>]) {
        let state =
            if self.prepare_state(activations) { &self.provisional_state } else { &self.state };
        self.forecaster.write_weights(
            state,
            activations.unwrap_or(&self.buffer.activations),
            weights,
        );
    }

    /// Scores the loaded round for the learners in `is_active`. It changes no state.
    #[inline(always)]
    pub fn score_round(
        &mut self,
        outcome: Vector<S>,
        prediction: &[f64],
        is_active: Mask<S>,
    ) -> Result<()> {
        let round = self.buffer.as_round(&self.objective);
        let needs_check =
            self.scores.score_round(&round, prediction, outcome, self.requirements.needs_gradient)
                & is_active;
        if needs_check.any() {
            let (lane_bits, limits) = (needs_check.to_bits(), self.requirements.cost_limits);
            for lane in (0..A::LEARNER_COUNT).filter(|lane| lane_bits >> lane & 1 == 1) {
                self.scores.find_invalid_cost(&round, lane, &|cost| limits.accepts_cost(cost))?;
            }
        }
        Ok(())
    }

    /// Learns the scored round, for the learners in `is_active`.
    #[inline(always)]
    pub fn update_state(
        &mut self,
        member_predictions: &[f64],
        observation: &Observation,
        is_active: Mask<S>,
    ) {
        let Observation { is_current, minibatch_position, .. } = *observation;
        let has_inactive = !A::HAS_ONE_LEARNER && !is_active.all();
        if has_inactive {
            self.state_copy.clone_from(&self.state);
        }
        if self.status.has_new_experts(Some(&self.buffer.activations)) {
            if !(is_current && self.is_provisional_for_loaded_round) {
                self.initialize_new_experts(None);
            }
            self.state = std::mem::take(&mut self.provisional_state);
        }
        self.status.mark_seen(Some(&self.buffer.activations), 1.0, is_active);
        let round = self.buffer.as_round(&self.objective);
        let scored = ScoredPrediction {
            minibatch_position,
            ..self.scores.as_scored_prediction(round.has_points(), is_current)
        };
        self.forecaster.update_state(&mut self.state, &round, &scored, member_predictions);
        if has_inactive {
            restore_lanes(&mut self.state, &self.state_copy, &!is_active);
        }
    }
}

//! The drivers of a learner: round by round, over a batch, and over the groups of a table.

mod grouped;
mod issued;
mod pending;
mod run;
mod schedule;
mod stream;

pub use grouped::{GroupedEngine, GroupedOutputs, GroupedTable};
pub use issued::IssuedRecord;
pub use pending::PendingRounds;
pub use run::RunOptions;

use crate::batch::{Batch, BatchOutputs};
use crate::error::{Error, Result};
use crate::forecaster::Bound;
use crate::learner::{ExpertSelection, Learner, LearnerShape, LearnerSpec};
use crate::progress::ProgressReporter;
use crate::round::RoundInput;
use crate::simd::SimdLevel;
use crate::state::{CostTotals, FieldDescription};
use stream::Stream;

/// One learner, with the predictions that await an outcome. A failed call changes nothing.
pub struct Engine {
    simd_level: SimdLevel,
    learner: Box<dyn Learner>,
    stream: Stream,
    pending: PendingRounds,
}

impl Engine {
    /// `prior` has one entry per expert, and sums to 1.
    pub fn new(simd_level: SimdLevel, spec: &LearnerSpec, prior: &[f64]) -> Result<Self> {
        let learner = spec.build_learner(simd_level, prior)?;
        let stream = Stream::new(learner.get_shape());
        Ok(Self { simd_level, learner, stream, pending: PendingRounds::default() })
    }

    pub fn get_shape(&self) -> &LearnerShape {
        self.learner.get_shape()
    }

    /// Returns the prediction, or NaN if no expert is awake, and records it for `update`.
    pub fn predict(&mut self, input: RoundInput, round_id: Option<String>) -> Result<&[f64]> {
        self.stream.predict(&mut *self.learner, input, round_id)
    }

    /// Learns an outcome. It is scored on `prediction` if that is given, and otherwise on the record
    /// that `predict` made, or else on the prediction that the learner makes now.
    pub fn update(
        &mut self,
        input: RoundInput,
        outcome: f64,
        prediction: Option<&[f64]>,
        round_id: Option<&str>,
    ) -> Result<()> {
        if self.stream.update(&mut *self.learner, input, outcome, prediction, round_id)?
            && !self.pending.outcomes.is_empty()
        {
            self.pending = PendingRounds::default();
        }
        Ok(())
    }

    /// Removes the record of `round_id`.
    pub fn discard(&mut self, round_id: &str) -> Result<()> {
        self.stream.discard(round_id)
    }

    pub fn compute_pseudo_prediction(&mut self, input: RoundInput) -> Result<Vec<f64>> {
        self.stream.release_last_round();
        if !self.learner.load_round(input)? {
            return Err(Error::invalid_input("no expert is awake"));
        }
        let requirement =
            "a pseudo-prediction requires the rule AA, and a class, square or absolute loss";
        self.learner.compute_pseudo_prediction().ok_or_else(|| Error::invalid_input(requirement))
    }

    /// Predicts and learns a batch from the current state, and returns the batch's own totals.
    pub fn run(
        &mut self,
        batch: &Batch,
        outputs: BatchOutputs,
        options: RunOptions,
        progress: &mut ProgressReporter,
    ) -> Result<CostTotals> {
        self.stream.release_last_round();
        run::run_batch(
            &mut *self.learner,
            &mut self.pending,
            batch,
            outputs,
            options,
            self.simd_level,
            progress,
        )
    }

    /// Writes the weights of a round in which all experts are awake, with shape (experts, levels).
    pub fn write_weights(&mut self, weights: &mut [f64]) {
        self.learner.write_weights(ExpertSelection::All, weights);
    }

    pub fn count_learned_rounds(&self) -> usize {
        self.learner.count_learned_rounds()
    }

    pub fn get_totals(&self) -> CostTotals {
        self.learner.get_totals()
    }

    pub fn get_learner_cost(&self) -> f64 {
        self.learner.get_learner_cost()
    }

    /// Returns the numbers of forecasts and of outcomes that were clipped in all learned rounds.
    pub fn count_clipped_values(&self) -> [usize; 2] {
        ["clipped_forecast_count", "clipped_outcome_count"]
            .map(|name| self.learner.sum_field(name) as usize)
    }

    pub fn compute_bound(&self) -> Option<Bound> {
        self.learner.compute_bound()
    }

    /// Returns the fields of one level, and those of the totals. An exported state holds the fields
    /// of each level in turn, and then the totals.
    pub fn describe_fields(&self) -> [Vec<FieldDescription>; 2] {
        self.learner.describe_fields()
    }

    /// `values` has `LearnerShape::state_length` entries.
    pub fn export_state(&mut self, values: &mut [f64]) {
        self.learner.export_state(0, values);
    }

    pub fn import_state(&mut self, values: &[f64]) -> Result<()> {
        if values.len() != self.get_shape().state_length {
            return Err(Error::invalid_input("the state's length does not match the settings"));
        }
        self.stream.release_last_round();
        self.learner.import_state(0, values);
        Ok(())
    }

    pub fn get_pending_rounds(&self) -> &PendingRounds {
        &self.pending
    }

    pub fn set_pending_rounds(&mut self, pending: PendingRounds) -> Result<()> {
        pending.validate_lengths(self.get_shape())?;
        self.pending = pending;
        Ok(())
    }

    /// Returns the records that await an outcome, oldest first, and whether any has been evicted.
    pub fn export_issued_records(&mut self) -> (Vec<IssuedRecord>, bool) {
        self.stream.export_records()
    }

    pub fn import_issued_records(
        &mut self,
        records: Vec<IssuedRecord>,
        has_evicted: bool,
    ) -> Result<()> {
        self.stream.import_records(records, has_evicted)
    }
}

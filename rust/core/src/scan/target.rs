//! The learner's state as a scan reads and advances it.

use std::ops::Range;

use super::config::{ScanConfig, ScanSettings};
use crate::batch::{Batch, BatchOutputs};
use crate::error::Result;
use crate::forecaster::{AaFields, RegretEvidence, WeightedAverage};
use crate::progress::ProgressReporter;
use crate::rule::Hedge;
use crate::simd::{ExpertLanes, Isa, LANES, Vector, kernel};
use crate::state::{CostAccumulator, ExpertStatus};

pub(super) type HedgeAverage<S> = WeightedAverage<S, ExpertLanes, Hedge>;

/// The parts of a learner that a scan advances.
pub(crate) struct ScanTarget<'a, S: Isa> {
    /// See `AaFields`.
    pub state: &'a mut [Vector<S>],
    pub status: &'a mut ExpertStatus<S, ExpertLanes>,
    pub totals: &'a mut CostAccumulator<S, ExpertLanes>,
    /// Whether all experts were awake in the last round that the sequential kernel loaded.
    pub all_awake_in_last_round: bool,
}

pub(super) trait Scan<S: Isa>: Send {
    fn estimate_scratch_bytes(&self, batch: &Batch) -> usize;

    /// See `Scanner::run_scan`.
    fn run_rounds(
        &mut self,
        target: &mut ScanTarget<S>,
        batch: &Batch,
        outputs: &mut BatchOutputs,
        first_round: usize,
        progress: &mut ProgressReporter,
    ) -> Result<usize>;
}

impl<S: Isa> ScanTarget<'_, S> {
    /// Returns the state of the `HedgeAverage`.
    pub(super) fn get_average(&mut self) -> &mut [Vector<S>] {
        AaFields::split_state(self.state).average
    }

    pub(super) fn create_config<'a, W: Isa>(
        &mut self,
        settings: &'a ScanSettings<W>,
        batch: &'a Batch<'a>,
    ) -> Option<ScanConfig<'a, W>> {
        let expert_count = batch.forecasts.shape[1];
        let view = HedgeAverage::view_state(self.get_average(), expert_count.div_ceil(LANES));
        let has_zero_prior = view.header.ln_expert_count.first().exp() < expert_count as f64 - 0.5;
        settings.create_config(batch, view.learner.learning_rate.first(), has_zero_prior)
    }

    pub(super) fn add_lane_totals<W: Isa>(&mut self, totals: &LaneTotals<W>) {
        kernel!({
            self.totals.add_learner_cost(
                totals.round_count.sum().into(),
                totals.learner_cost.sum().into(),
                totals.baseline_cost.sum().into(),
            );
            AaFields::split_state(self.state).evidence.merge_all_lanes(&totals.evidence);
        });
    }

    /// Makes the state valid for the sequential kernel, after a scan of at least one round.
    pub(super) fn finish_scan<W: Isa>(&mut self, settings: &ScanSettings<W>, batch: &Batch) {
        let fields = AaFields::split_state(self.state);
        HedgeAverage::new(settings.parameters.rule.clone(), false, 0.0, batch.forecasts.shape[1])
            .refresh_weights(fields.average);
        if settings.delay > 0 {
            fields.timing.has_late_outcome = Vector::splat(1.0);
        }
    }
}

/// The learner's totals over some rounds. Each lane sums the rounds that it held.
#[derive(Clone, Copy)]
pub(super) struct LaneTotals<S: Isa> {
    pub round_count: Vector<S>,
    pub learner_cost: Vector<S>,
    pub baseline_cost: Vector<S>,
    pub evidence: RegretEvidence<S>,
}

impl<S: Isa> LaneTotals<S> {
    pub fn new() -> Self {
        let [round_count, learner_cost, baseline_cost] = [Vector::zero(); 3];
        Self { round_count, learner_cost, baseline_cost, evidence: RegretEvidence::new() }
    }

    pub fn merge_totals(&mut self, other: &Self) {
        kernel!({
            self.round_count += other.round_count;
            self.learner_cost += other.learner_cost;
            self.baseline_cost += other.baseline_cost;
            self.evidence.merge_lanes(other.evidence);
        });
    }
}

/// Adds `costs` to all experts of `average`. Its weights are stale until `finish_scan`.
pub(super) fn add_costs<S: Isa>(average: &mut [Vector<S>], costs: &[Vector<S>]) {
    kernel!({
        let view = HedgeAverage::view_state_mut(average, costs.len());
        view.learner.add_costs::<ExpertLanes>(view.experts, costs);
    });
}

/// Sets `output` to the negative log weights of the experts in the vectors `vector_indices`.
pub(super) fn load_neg_log_weights<S: Isa>(
    average: &[Vector<S>],
    vector_count: usize,
    vector_indices: Range<usize>,
    output: &mut Vec<Vector<S>>,
) {
    kernel!({
        let view = HedgeAverage::view_state(average, vector_count);
        let learner = *view.learner;
        output.resize(vector_indices.len(), Vector::zero());
        for (output, expert) in output.iter_mut().zip(&view.experts[vector_indices]) {
            *output = learner.compute_neg_log_weight(expert);
        }
    });
}

//! Bayes' rule with sleeping experts and no delay, with experts in the lanes.
//!
//! A sleeping expert's weight is multiplied by the mixture's probability of the outcome. That is
//! known only after the round, so the pass that reads the next round applies the update.

use std::ops::Range;

use super::driver::{ExpertTotals, MaskedKernel, RangeContext, RangeResult};
use crate::array::ForecastLayout;
use crate::batch::Batch;
use crate::loss::Log;
use crate::scan::bayes::{
    ClassIndex, MAX_ACCURATE_PRODUCT, MAX_RELATIVE_NEG_LOG_WEIGHT, MixtureSums, rescore_experts,
};
use crate::scan::config::{FallbackRound, RoundRange, ScanConfig};
use crate::scan::finalize::{Finalizer, PartialSums};
use crate::scan::tile_layout::TileLayout;
use crate::scan::weights::{normalize_weight_rows, store_expert_vector};
use crate::simd::{Isa, LANES, Mask, Vector, ensure_length, kernel, reset_buffer};

/// Replaces the probability of a sleeping expert.
const SLEEPING_SENTINEL: f64 = -1.0;
/// While the awake experts' weight sum is in this range, no flushed or capped weight is significant.
const VALID_WEIGHT_SUM_RANGE: Range<f64> = 1e-120..1e120;
/// Caps the weight of a sleeping expert that leads all awake ones.
const MAX_LOG_WEIGHT: f64 = 600.0;

pub(in crate::scan) struct MaskedBayesScan<S: Isa> {
    loss: Log,
    weights: Vec<Vector<S>>,
    /// Shape (rounds, vectors of experts): the probabilities of the outcomes.
    probabilities: Vec<Vector<S>>,
    /// The next round's row of `probabilities`, if its weight sum was out of range.
    retry_row: Option<usize>,
    /// The last such round and its log shift, which must be the same if it is processed again.
    pinned_log_shift: Option<(usize, f64)>,
    expert_totals: Vec<ExpertTotals<S>>,
    mixture_sums: MixtureSums<S>,
    sums: PartialSums<S>,
    finalizer: Finalizer<S>,
    /// One tile of `Batch::awake`.
    activations: Vec<Vector<S>>,
    scratch: Vec<Vector<S>>,
}

impl<S: Isa> MaskedKernel<S> for MaskedBayesScan<S> {
    fn estimate_scratch_bytes(&self, batch: &Batch) -> usize {
        2 * LANES * batch.forecasts.shape[1] * size_of::<f64>()
    }

    fn begin_scan(&mut self, expert_count: usize) {
        reset_buffer(&mut self.expert_totals, expert_count.div_ceil(LANES), ExpertTotals::new());
        (self.retry_row, self.pinned_log_shift) = (None, None);
    }

    /// The range ends early at a round whose weight sum is out of range.
    #[inline(never)]
    fn process_range(
        &mut self,
        config: &ScanConfig<S>,
        mut rounds: RoundRange,
        context: RangeContext<S>,
    ) -> Result<RangeResult, FallbackRound> {
        kernel!({
            let RangeContext { start_neg_log_weights, cost_increments, outputs, totals } = context;
            let [_, expert_count, width] = config.batch.forecasts.shape;
            let layout = TileLayout::new(&config.batch.forecasts);
            let (mut retry_row, mut mixture_probability) = (None, 1.0);
            let mut awake_counts = Vector::splat(expert_count as f64);
            let is_retry = self.compute_start_weights(rounds.first, start_neg_log_weights);
            for lane in 0..rounds.count {
                let round = rounds.first + lane;
                let (class, awake_count) = self
                    .process_round(config, layout, [round, lane], mixture_probability)
                    .ok_or(round)?;
                self.mixture_sums.finish_round(lane);
                let weight_sum = self.mixture_sums.get_weight_sum(lane);
                if !VALID_WEIGHT_SUM_RANGE.contains(&weight_sum) {
                    if lane == 0 && is_retry {
                        return Err(round);
                    }
                    (rounds.count, retry_row) = (lane, Some(lane));
                    break;
                }
                mixture_probability = class.map_or(1.0, |class| {
                    self.mixture_sums.get_weighted_sum(class, lane) / weight_sum
                });
                awake_counts = Mask::only(lane).select(awake_count, awake_counts);
            }
            if rounds.count == 0 {
                cost_increments.fill(0.0);
                self.retry_row = retry_row;
                return Ok(RangeResult {
                    round_count: 0,
                    outcome_count: 0.0,
                    pass_count: 1,
                    all_awake: false,
                });
            }
            self.sums.reset_sums(width);
            self.mixture_sums.write_partial_sums(0.0, &mut self.sums);
            // The finalizer divides by `expert_count`.
            for sum in &mut self.sums.forecast_sums {
                *sum *= expert_count as f64 / awake_counts;
            }
            let learner_costs = self
                .finalizer
                .finalize_rounds(config, rounds, &self.sums, outputs, 0, totals)?
                .lanes();
            let learner_costs = &learner_costs[..rounds.count];
            let outcome_counts = config.load_outcomes(rounds).1.select(1.0, 0.0);
            self.accumulate_costs(
                config,
                rounds,
                learner_costs,
                &outcome_counts.lanes(),
                cost_increments,
            );
            if !outputs.weights.is_empty() {
                let rows = rounds.slice_rows(outputs.weights, 0, expert_count);
                self.write_neg_log_weights(start_neg_log_weights, learner_costs, rows);
                normalize_weight_rows(rows, expert_count, config.eta, &mut self.weights);
            }
            self.retry_row = retry_row;
            Ok(RangeResult {
                round_count: rounds.count,
                outcome_count: outcome_counts.sum(),
                pass_count: 1,
                all_awake: awake_counts.eq(expert_count as f64).all(),
            })
        })
    }

    #[inline(always)]
    fn get_expert_totals(&self, vector_index: usize) -> [[f64; LANES]; 3] {
        let totals = &self.expert_totals[vector_index];
        [
            totals.expert_cost.lanes(),
            totals.asleep_count.lanes(),
            totals.learner_cost_while_asleep.lanes(),
        ]
    }
}

impl<S: Isa> MaskedBayesScan<S> {
    pub fn new(loss: Log) -> Self {
        let [weights, probabilities, activations, scratch] = [const { Vec::new() }; 4];
        Self {
            loss,
            weights,
            probabilities,
            retry_row: None,
            pinned_log_shift: None,
            expert_totals: Vec::new(),
            mixture_sums: MixtureSums::new(),
            sums: PartialSums::new(),
            finalizer: Finalizer::new(),
            activations,
            scratch,
        }
    }

    /// Computes the weights relative to the largest, or on a retry to the largest of an awake
    /// expert. Returns whether `round` is a retry.
    #[inline(always)]
    fn compute_start_weights(&mut self, round: usize, start_neg_log_weights: &[f64]) -> bool {
        let (starts, mut min) = (start_neg_log_weights.as_chunks().0, Vector::splat(f64::MAX));
        let retry_probabilities =
            self.retry_row.take().map(|row| &self.probabilities[row * starts.len()..]);
        for (index, &start) in starts.iter().enumerate() {
            let is_included = match retry_probabilities {
                Some(probabilities) => probabilities[index].gt(SLEEPING_SENTINEL),
                None => Mask::splat(true),
            };
            min = is_included.select(min.min(Vector::new(start)), min);
        }
        if retry_probabilities.is_some() {
            self.pinned_log_shift = Some((round, min.reduce_min()));
        }
        let pinned = self.pinned_log_shift.filter(|&(pinned_round, _)| pinned_round == round);
        let log_shift = pinned.map_or(min.reduce_min(), |(_, log_shift)| log_shift);
        for (weight, &start) in
            ensure_length(&mut self.weights, starts.len()).iter_mut().zip(starts)
        {
            let log_weight = log_shift - Vector::new(start);
            *weight = log_weight
                .gt(-MAX_RELATIVE_NEG_LOG_WEIGHT)
                .select(log_weight.min(MAX_LOG_WEIGHT).exp_bounded(), 0.0);
        }
        pinned.is_some()
    }

    /// Learns the previous round, whose outcome had `mixture_probability`, and sums `round`. Returns
    /// its outcome and the number of awake experts, or `None` if it is not supported.
    #[inline(always)]
    fn process_round(
        &mut self,
        config: &ScanConfig<S>,
        layout: TileLayout,
        [round, lane]: [usize; 2],
        mixture_probability: f64,
    ) -> Option<(Option<ClassIndex>, f64)> {
        let (view, loss, vector_count) =
            (&config.batch.forecasts, self.loss, self.expert_totals.len());
        let ([_, expert_count, width], outcome) = (view.shape, config.get_due_outcome(round).1);
        let (previous, current) = ensure_length(&mut self.probabilities, LANES * vector_count)
            .split_at_mut(lane * vector_count);
        let previous = &previous[lane.saturating_sub(1) * vector_count..];
        let (class, has_outcome) =
            (ClassIndex::new(outcome, width), Mask::splat(!outcome.is_nan()));
        let last_valid_lanes = Mask::first(expert_count - (vector_count - 1) * LANES);
        let (mut is_supported, mut awake_count) = (Mask::splat(true), Vector::zero());
        self.mixture_sums.begin_round(width);
        for (tile_index, weights) in self.weights.chunks_mut(layout.vectors_per_tile).enumerate() {
            let offset = tile_index * layout.vectors_per_tile;
            let activation_count = if config.batch.awake.is_some() { weights.len() } else { 0 };
            let activations = ensure_length(&mut self.activations, activation_count);
            if let Some(awake) = &config.batch.awake {
                awake.load_experts(round, offset * LANES, activations);
            }
            let (previous, current) =
                (previous.get(offset..).unwrap_or_default(), &mut current[offset..]);
            self.mixture_sums.add_tile(
                view,
                round,
                offset,
                weights.len(),
                layout.create_prefetcher(view, round, tile_index),
                #[inline(always)]
                |index, group| {
                    let group_layout = ForecastLayout::ExpertsInLanes(group.len());
                    let is_last = offset + index + 1 == vector_count;
                    let mut is_awake = !group_layout.find_missing(group)
                        & if is_last { last_valid_lanes } else { Mask::splat(true) };
                    if let Some(activation) = activations.get(index) {
                        is_supported = is_supported & (activation.eq(0.0) | activation.eq(1.0));
                        is_awake = is_awake & activation.gt(0.0);
                    }
                    group_layout.fill_masked(group, is_awake, 1.0 / group.len() as f64);
                    is_supported = is_supported & loss.validate_and_normalize(group);
                    if let Some(&probability) = previous.get(index) {
                        weights[index] *= probability
                            .gt(SLEEPING_SENTINEL)
                            .select(probability, mixture_probability);
                    }
                    let probability = has_outcome.select(class.select_probability(group), 1.0);
                    current[index] = is_awake.select(probability, SLEEPING_SENTINEL);
                    awake_count += is_awake.select(1.0, 0.0);
                    [is_awake.select(weights[index], 0.0), is_awake.select(1.0, 0.0)]
                },
            );
        }
        is_supported.all().then_some(((!outcome.is_nan()).then_some(class), awake_count.sum()))
    }

    /// Writes `cost_increments` and adds to `expert_totals`. The two other slices have one entry per
    /// round, which is zero if its outcome is missing.
    #[inline(always)]
    fn accumulate_costs(
        &mut self,
        config: &ScanConfig<S>,
        rounds: RoundRange,
        learner_costs: &[f64],
        outcome_counts: &[f64],
        cost_increments: &mut [f64],
    ) {
        let (vector_count, increments) =
            (self.expert_totals.len(), cost_increments.as_chunks_mut().0);
        let total_outcome_count: f64 = outcome_counts.iter().sum();
        for (index, (totals, increment)) in
            self.expert_totals.iter_mut().zip(increments).enumerate()
        {
            let (mut likelihood, mut asleep_cost) = (Vector::splat(1.0), Vector::zero());
            let mut asleep_count = totals.asleep_count;
            for (lane, (&learner_cost, &outcome_count)) in
                learner_costs.iter().zip(outcome_counts).enumerate()
            {
                let probability = self.probabilities[lane * vector_count + index];
                let is_awake = probability.gt(SLEEPING_SENTINEL);
                likelihood = is_awake.select(likelihood * probability, likelihood);
                asleep_cost = is_awake.select(asleep_cost, asleep_cost + learner_cost);
                asleep_count = is_awake.select(asleep_count, asleep_count + outcome_count);
            }
            let mut awake_cost = 0.0 - likelihood.ln_positive();
            // The product of an expert that slept in all rounds is exactly 1.
            let is_near_one = likelihood.gt(MAX_ACCURATE_PRODUCT)
                & (asleep_count - totals.asleep_count).lt(total_outcome_count);
            if is_near_one.any() {
                let exact_cost = rescore_experts(
                    config,
                    &config.batch.forecasts,
                    rounds,
                    index,
                    &mut self.scratch,
                    #[inline(always)]
                    |lane| self.probabilities[lane * vector_count + index].gt(SLEEPING_SENTINEL),
                );
                awake_cost = is_near_one.select(exact_cost, awake_cost);
            }
            totals.expert_cost += awake_cost;
            totals.asleep_count = asleep_count;
            totals.learner_cost_while_asleep += asleep_cost;
            *increment = (awake_cost + asleep_cost).lanes();
        }
    }

    /// Writes `rows`, of shape (rounds, experts), with infinity for a sleeping expert. Unlike
    /// `weights`, these values are neither flushed nor capped.
    #[inline(always)]
    fn write_neg_log_weights(
        &mut self,
        start_neg_log_weights: &[f64],
        learner_costs: &[f64],
        rows: &mut [f64],
    ) {
        let (vector_count, expert_count) = (self.weights.len(), rows.len() / learner_costs.len());
        for (value, &start) in self.weights.iter_mut().zip(start_neg_log_weights.as_chunks().0) {
            *value = Vector::new(start);
        }
        let rounds = self.probabilities.chunks_exact(vector_count).zip(learner_costs);
        for (row, (probabilities, &learner_cost)) in rows.chunks_exact_mut(expert_count).zip(rounds)
        {
            for (index, (value, probability)) in
                self.weights.iter_mut().zip(probabilities).enumerate()
            {
                let is_awake = probability.gt(SLEEPING_SENTINEL);
                store_expert_vector(is_awake.select(*value, f64::INFINITY), row, index);
                *value += is_awake.select(-probability.abs().ln_positive(), learner_cost);
            }
        }
    }
}

//! Sleeping experts by fixed-point iteration, with rounds in the lanes.
//!
//! A range is predicted from a guess of the learner's costs, and again from the resulting costs,
//! until the significant weights stop changing. The first round is exact at once, and each pass
//! makes at least one more exact. So the result does not depend on the guess, and no round depends
//! on a later one. Once the weights have concentrated, one pass is usually enough.

use super::driver::{ExpertTotals, MaskedKernel, RangeContext, RangeResult};
use crate::array::{ForecastLayout, Prefetcher};
use crate::batch::{Batch, BatchOutputs};
use crate::loss::MAX_COST;
use crate::round::compute_activation;
use crate::rule::hedge::{
    MAX_SCALED_COMMON_COST, compute_activation_penalty, impute_sleeping_cost,
};
use crate::scan::config::{FallbackRound, RoundRange, ScanConfig};
use crate::scan::finalize::{Finalizer, PartialSums};
use crate::scan::round_lanes::{RoundLaneMixer, ScoredBlock};
use crate::scan::weights::store_normalized_weights;
use crate::simd::{
    Isa, LANES, Mask, Vector, as_scalars_mut, ensure_length, kernel, reset_buffer, unrolled,
};

/// The buffers of vectors have shape (experts,), unless stated.
pub(in crate::scan) struct FixedPointScan<S: Isa> {
    /// Its prefix costs are complete negative log weights, relative to each round's minimum.
    block: ScoredBlock<S>,
    mixer: RoundLaneMixer<S>,
    sums: PartialSums<S>,
    finalizer: Finalizer<S>,
    /// Of the due rounds.
    activations: Vec<Vector<S>>,
    all_awake: bool,
    /// Of the predicted rounds; see `compute_activation_penalty`.
    activation_penalties: Vec<Vector<S>>,
    /// Shape (experts, forecast width): the due rounds, under a delay.
    due_forecasts: Vec<Vector<S>>,
    neg_log_weights: Vec<Vector<S>>,
    /// The start values for `mixer`.
    zeros: Vec<f64>,
    expert_totals: Vec<ExpertTotals<S>>,
}

impl<S: Isa> MaskedKernel<S> for FixedPointScan<S> {
    fn estimate_scratch_bytes(&self, batch: &Batch) -> usize {
        let [_, expert_count, width] = batch.forecasts.shape;
        expert_count * (4 * width + 12) * size_of::<Vector<S>>()
    }

    fn begin_scan(&mut self, expert_count: usize) {
        self.zeros.resize(expert_count, 0.0);
        reset_buffer(&mut self.expert_totals, expert_count, ExpertTotals::new());
    }

    #[inline(never)]
    fn process_range(
        &mut self,
        config: &ScanConfig<S>,
        rounds: RoundRange,
        context: RangeContext<S>,
    ) -> Result<RangeResult, FallbackRound> {
        kernel!({
            let RangeContext { start_neg_log_weights, cost_increments, outputs, totals } = context;
            let starts = &start_neg_log_weights[..self.expert_totals.len()];
            let has_outcome = self.score_experts(config, rounds)?;
            let (mut learner_costs, mut new_totals, mut pass_count) = (Vector::zero(), *totals, 0);
            if let Some(delay @ 1..) = config.delay {
                let is_predicted = has_outcome & Mask::first(delay);
                learner_costs = load_learner_costs(config, rounds, outputs, &is_predicted);
            }
            while pass_count < rounds.count {
                if !self.update_log_weights(rounds, starts, learner_costs)? && pass_count > 0 {
                    break;
                }
                (self.sums.has_mixture, new_totals) = (false, *totals);
                self.mixer.mix_block(config, &self.block, rounds, &self.zeros, &mut self.sums);
                learner_costs = self.finalizer.finalize_rounds(
                    config,
                    rounds,
                    &self.sums,
                    outputs,
                    0,
                    &mut new_totals,
                )?;
                if config.delay != Some(0) {
                    learner_costs = load_learner_costs(config, rounds, outputs, &has_outcome);
                }
                rounds.check_lanes((learner_costs * config.eta).le(MAX_SCALED_COMMON_COST))?;
                pass_count += 1;
                if self.all_awake {
                    break;
                }
            }
            *totals = new_totals;
            if !outputs.weights.is_empty() {
                let (weights, _) = self.mixer.compute_weights(config, &self.block, &self.zeros);
                store_normalized_weights(
                    weights,
                    rounds.slice_rows(outputs.weights, 0, starts.len()),
                );
            }
            for (expert, (increment, totals)) in
                cost_increments.iter_mut().zip(&mut self.expert_totals).enumerate()
            {
                let (cost, activation) = (self.block.costs[expert], self.activations[expert]);
                *increment = impute_sleeping_cost(cost, activation, learner_costs).sum();
                totals.expert_cost = cost.mul_add(activation, totals.expert_cost);
                totals.asleep_count += has_outcome.select(1.0 - activation, 0.0);
                totals.learner_cost_while_asleep =
                    learner_costs.mul_add(1.0 - activation, totals.learner_cost_while_asleep);
            }
            Ok(RangeResult {
                round_count: rounds.count,
                outcome_count: has_outcome.select(1.0, 0.0).sum(),
                pass_count,
                all_awake: self.all_awake,
            })
        })
    }

    #[inline(always)]
    fn get_expert_totals(&self, vector_index: usize) -> [[f64; LANES]; 3] {
        let mut fields = [[0.0; LANES]; 3];
        for (lane, totals) in
            self.expert_totals[vector_index * LANES..].iter().take(LANES).enumerate()
        {
            fields[0][lane] = totals.expert_cost.sum();
            fields[1][lane] = totals.asleep_count.sum();
            fields[2][lane] = totals.learner_cost_while_asleep.sum();
        }
        fields
    }
}

impl<S: Isa> FixedPointScan<S> {
    pub fn new() -> Self {
        let [activations, activation_penalties, due_forecasts, neg_log_weights] =
            [const { Vec::new() }; 4];
        Self {
            block: ScoredBlock::new(),
            mixer: RoundLaneMixer::new(),
            sums: PartialSums::new(),
            finalizer: Finalizer::new(),
            activations,
            all_awake: true,
            activation_penalties,
            due_forecasts,
            neg_log_weights,
            zeros: Vec::new(),
            expert_totals: Vec::new(),
        }
    }

    /// Recomputes the block's log weights from `learner_costs`. Returns whether one changed that
    /// was or is significant in the last mixture.
    #[inline(always)]
    fn update_log_weights(
        &mut self,
        rounds: RoundRange,
        start_neg_log_weights: &[f64],
        learner_costs: Vector<S>,
    ) -> Result<bool, FallbackRound> {
        let (expert_count, zeros) = (start_neg_log_weights.len(), Vector::opaque(0.0));
        let neg_log_weights = ensure_length(&mut self.neg_log_weights, expert_count);
        let mut min = Vector::splat(f64::INFINITY);
        for (expert, (value, &start)) in
            neg_log_weights.iter_mut().zip(start_neg_log_weights).enumerate()
        {
            let cost = impute_sleeping_cost(
                self.block.costs[expert],
                self.activations[expert],
                learner_costs,
            );
            *value = cost.compute_exclusive_prefix_sum(zeros)
                + (self.activation_penalties[expert] + start);
            min = min.min(*value);
        }
        rounds.check_lanes(min.is_finite())?;
        let mut min_changed = Vector::splat(f64::INFINITY);
        for (old, &value) in ensure_length(&mut self.block.prefix_costs, expert_count)
            .iter_mut()
            .zip(&*neg_log_weights)
        {
            let new = value - min;
            min_changed = new.eq(*old).select(min_changed, min_changed.min(new.min(*old)));
            *old = new;
        }
        Ok((min_changed.le(self.mixer.pruned_mixer.pruning_limit) & Mask::first(rounds.count))
            .any())
    }

    /// Loads the forecasts and activations of `rounds`, and returns the valid lanes.
    #[inline(always)]
    fn load_rounds(
        &mut self,
        config: &ScanConfig<S>,
        rounds: RoundRange,
        prefetcher: &mut Prefetcher,
    ) -> Mask<S> {
        let ScanConfig { objective, batch, .. } = *config;
        let ([_, expert_count, width], mut is_valid) = (batch.forecasts.shape, Mask::splat(true));
        let forecasts = ensure_length(&mut self.block.forecasts, expert_count * width);
        let activations = ensure_length(&mut self.activations, expert_count);
        batch.forecasts.load_rounds(rounds.first, rounds.count, 0, forecasts);
        if let Some(awake) = &batch.awake {
            awake.load_rounds(rounds.first, rounds.count, 0, activations);
            for activation in &*activations {
                is_valid = is_valid & activation.ge(0.0) & activation.le(1.0);
            }
        } else {
            activations.fill(1.0.into());
        }
        unrolled!(width, {
            let layout = ForecastLayout::ExpertsInLanes(width);
            for (group, activation) in forecasts.chunks_exact_mut(width).zip(activations) {
                prefetcher.prefetch_vectors::<S>(width / 2);
                *activation = compute_activation(*activation, layout.find_missing(group));
                layout.fill_masked(group, activation.gt(0.0), 1.0 / width as f64);
            }
        });
        is_valid & objective.loss.validate_and_normalize(forecasts, width)
    }

    /// Loads, validates and scores the experts. Returns the lanes that have an outcome to learn.
    #[inline(always)]
    fn score_experts(
        &mut self,
        config: &ScanConfig<S>,
        rounds: RoundRange,
    ) -> Result<Mask<S>, FallbackRound> {
        let ScanConfig { objective, batch, .. } = *config;
        let ([_, expert_count, width], due_rounds) =
            (batch.forecasts.shape, config.get_due_rounds(rounds));
        let (outcomes, has_outcome) = config.load_due_outcomes(rounds);
        let mut prefetcher = batch.forecasts.create_prefetcher([rounds.first + S::LANES, 0, 0]);
        let mut is_valid = self.load_rounds(config, rounds, &mut prefetcher);
        self.compute_activation_terms(config, &mut prefetcher);
        let mut due_forecasts = &self.block.forecasts;
        if due_rounds != rounds {
            std::mem::swap(&mut self.block.forecasts, &mut self.due_forecasts);
            is_valid = is_valid & self.load_rounds(config, due_rounds, &mut { Prefetcher::IDLE });
            std::mem::swap(&mut self.block.forecasts, &mut self.due_forecasts);
            due_forecasts = &self.due_forecasts;
        }
        let costs = ensure_length(&mut self.block.costs, expert_count);
        objective.loss.score_forecasts(due_forecasts, width, &outcomes, costs);
        objective.generator.apply(costs);
        let (mut min_cost, mut max_cost) = (Vector::splat(f64::INFINITY), Vector::zero());
        let mut min_activation = Vector::splat(1.0);
        for (cost, &activation) in costs.iter_mut().zip(&self.activations) {
            let is_awake = activation.gt(0.0);
            *cost = (is_awake & has_outcome).select(*cost, 0.0);
            min_cost = is_awake.select(min_cost.min(*cost), min_cost);
            (max_cost, min_activation) = (max_cost.max(*cost), min_activation.min(activation));
        }
        (self.sums.min_cost, self.all_awake) = (min_cost, min_activation.eq(1.0).all());
        rounds.check_lanes(is_valid & max_cost.lt(MAX_COST)).map(|()| has_outcome)
    }

    /// Computes the activation penalties and the baseline's sums of the rounds just loaded.
    #[inline(always)]
    fn compute_activation_terms(&mut self, config: &ScanConfig<S>, prefetcher: &mut Prefetcher) {
        let ([_, expert_count, width], mut activation_sum) =
            (config.batch.forecasts.shape, Vector::zero());
        let penalties = ensure_length(&mut self.activation_penalties, expert_count);
        for (penalty, &activation) in penalties.iter_mut().zip(&self.activations) {
            prefetcher.prefetch_vectors::<S>(width.div_ceil(2));
            *penalty = compute_activation_penalty(activation, config.eta);
            activation_sum += activation;
        }
        // The finalizer divides by `expert_count`.
        let scale = expert_count as f64 / activation_sum;
        for (entry, output) in
            ensure_length(&mut self.sums.forecast_sums, width).iter_mut().enumerate()
        {
            let mut sum = Vector::zero();
            for (expert, &activation) in self.activations.iter().enumerate() {
                sum = self.block.forecasts[expert * width + entry].mul_add(activation, sum);
            }
            *output = sum * scale;
        }
    }
}

/// Returns the learner's costs of the due rounds from the losses in `outputs`, and zero outside
/// `lanes`.
#[inline(never)]
fn load_learner_costs<S: Isa>(
    config: &ScanConfig<S>,
    rounds: RoundRange,
    outputs: &BatchOutputs,
    lanes: &Mask<S>,
) -> Vector<S> {
    kernel!({
        let losses = &outputs.losses[config.get_due_rounds(rounds).first..][..rounds.count];
        let mut costs = [Vector::zero()];
        as_scalars_mut(&mut costs)[..rounds.count].copy_from_slice(losses);
        costs = [lanes.select(costs[0], 0.0)];
        config.objective.generator.apply(&mut costs);
        lanes.select(costs[0], 0.0)
    })
}

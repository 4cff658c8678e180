//! Bayes' rule with experts in the lanes. One pass over each round validates the forecasts, sums
//! them and updates the weights, so the kernel is limited by memory bandwidth.

use super::products::{MAX_ACCURATE_PRODUCT, rescore_experts};
use super::sums::{ClassIndex, MixtureSums};
use crate::array::ArrayView;
use crate::loss::Log;
use crate::scan::config::{ExpertBlock, FallbackRound, RoundRange, ScanConfig, slice_forecasts};
use crate::scan::finalize::PartialSums;
use crate::scan::tile_layout::TileLayout;
use crate::scan::weights::store_expert_vector;
use crate::simd::{Isa, LANES, Mask, Vector, ensure_length, kernel};

/// While each expert's likelihood in a range of rounds is above this value, no weight that
/// underflowed at its start can become significant.
const MIN_BLOCK_LIKELIHOOD: f64 = 1e-140;
/// Up to this delay, the outcomes' probabilities are cached until they are due.
const MAX_CACHED_DELAY: usize = 16;

/// One vector of experts. Their weight is the product of the fields.
#[derive(Clone, Copy)]
struct WeightFactors<S: Isa> {
    start_weight: Vector<S>,
    /// The product of the outcomes' probabilities since the start of the range.
    likelihood: Vector<S>,
}

pub(in crate::scan) struct BayesExpertLaneScan<S: Isa> {
    factors: Vec<WeightFactors<S>>,
    /// Shape (delay, vectors of experts): a ring buffer of the outcomes' probabilities.
    cached_probabilities: Vec<Vector<S>>,
    first_cached_round: usize,
    sums: MixtureSums<S>,
    /// Forecasts of a due round that are loaded again.
    due_forecasts: Vec<Vector<S>>,
}

impl<S: Isa> BayesExpertLaneScan<S> {
    pub fn new() -> Self {
        Self {
            factors: Vec::new(),
            cached_probabilities: Vec::new(),
            first_cached_round: 0,
            sums: MixtureSums::new(),
            due_forecasts: Vec::new(),
        }
    }

    /// Invalidates the cache, which belongs to the previous block.
    pub fn begin_block(&mut self, first_round: usize) {
        self.first_cached_round = first_round;
    }

    /// As `ExpertLaneScan::process_block`.
    #[inline(never)]
    pub fn process_block(
        &mut self,
        config: &ScanConfig<S>,
        loss: Log,
        rounds: RoundRange,
        block: &mut ExpertBlock,
        sums: &mut PartialSums<S>,
        weight_rows: &mut [&mut [f64]],
    ) -> Result<(), FallbackRound> {
        kernel!({
            let view = &slice_forecasts(config, block.first_expert, block.cumulative_costs.len());
            let totals = block.cumulative_costs.as_chunks_mut().0;
            let starts = block.start_neg_log_weights.as_chunks().0;
            let unit = WeightFactors { start_weight: 1.0.into(), likelihood: 1.0.into() };
            self.factors.resize(totals.len(), unit);
            let mut min = Vector::<S>::splat(f64::MAX);
            for (&start, &total) in starts.iter().zip(&*totals) {
                min = min.min(Vector::new(start) + Vector::new(total));
            }
            let (log_shift, layout) = (min.reduce_min(), TileLayout::new(view));
            for ((factors, &start), &total) in self.factors.iter_mut().zip(starts).zip(&*totals) {
                let neg_log_weight = Vector::new(start) + Vector::new(total);
                *factors = WeightFactors {
                    start_weight: (log_shift - neg_log_weight).exp_bounded(),
                    ..unit
                };
            }
            for (lane, round) in (rounds.first..rounds.first + rounds.count).enumerate() {
                if let Some(row) = weight_rows.get_mut(lane) {
                    for (index, factors) in self.factors.iter().enumerate() {
                        let cost = Vector::new(totals[index]) - factors.likelihood.ln_positive();
                        store_expert_vector(Vector::new(starts[index]) + cost, row, index);
                    }
                }
                if !self.process_round(config, loss, view, layout, round) {
                    return Err(round);
                }
                self.sums.finish_round(lane);
            }
            for (index, (total, factors)) in totals.iter_mut().zip(&self.factors).enumerate() {
                let mut cost = -factors.likelihood.ln_positive();
                let is_near_one = factors.likelihood.gt(MAX_ACCURATE_PRODUCT);
                if is_near_one.any() {
                    let (scratch, is_awake) = (&mut self.due_forecasts, Mask::splat(true));
                    let exact_cost =
                        rescore_experts(config, view, rounds, index, scratch, |_| is_awake);
                    cost = is_near_one.select(exact_cost, cost);
                }
                *total = (Vector::new(*total) + cost).lanes();
            }
            self.sums.write_partial_sums(log_shift, sums);
            Ok(())
        })
    }

    /// Sums `round` and learns the due round. Returns whether both are supported.
    #[inline(always)]
    fn process_round(
        &mut self,
        config: &ScanConfig<S>,
        loss: Log,
        view: &ArrayView,
        layout: TileLayout,
        round: usize,
    ) -> bool {
        let ([_, expert_count, width], vector_count) = (view.shape, self.factors.len());
        let cache_row_count = config.delay.filter(|&delay| delay <= MAX_CACHED_DELAY).unwrap_or(0);
        let cache =
            &mut ensure_length(&mut self.cached_probabilities, cache_row_count * vector_count)
                [round % cache_row_count.max(1) * vector_count..];
        let (due_round, due_outcome) = config.get_due_outcome(round);
        let class = ClassIndex::new(config.batch.outcomes.get([round, 0, 0]), width);
        let is_due_round_loaded =
            due_round == round || (cache_row_count > 0 && due_round >= self.first_cached_round);
        let updates_in_pass = Mask::splat(is_due_round_loaded && due_outcome >= 0.0);
        let last_activation =
            Mask::first(expert_count - (vector_count - 1) * LANES).select(1.0, 0.0);
        let (mut is_valid, mut min_likelihood) = (Mask::splat(true), Vector::splat(1.0));
        self.sums.begin_round(width);
        for (tile_index, factors) in self.factors.chunks_mut(layout.vectors_per_tile).enumerate() {
            let offset = tile_index * layout.vectors_per_tile;
            let (cache, last_index) =
                (cache.get_mut(offset..).unwrap_or_default(), vector_count - 1 - offset);
            self.sums.add_tile(
                view,
                round,
                offset,
                factors.len(),
                layout.create_prefetcher(view, round, tile_index),
                #[inline(always)]
                |index, group| {
                    is_valid = is_valid & loss.validate_and_normalize(group);
                    let WeightFactors { start_weight, likelihood } = factors[index];
                    let mut probability = class.select_probability(group);
                    if let Some(cached) = cache.get_mut(index) {
                        std::mem::swap(cached, &mut probability);
                    }
                    factors[index].likelihood =
                        updates_in_pass.select(likelihood * probability, likelihood);
                    min_likelihood = min_likelihood.min(factors[index].likelihood);
                    let activation = if index == last_index { last_activation } else { 1.0.into() };
                    [start_weight * likelihood, activation]
                },
            );
            if !is_due_round_loaded && due_outcome >= 0.0 {
                let forecasts = ensure_length(&mut self.due_forecasts, factors.len() * width);
                layout
                    .create_prefetcher(view, due_round, tile_index)
                    .prefetch_vectors::<S>(forecasts.len());
                view.load_experts(due_round, offset * LANES, forecasts);
                is_valid =
                    is_valid & config.objective.loss.validate_and_normalize(forecasts, width);
                for (factors, group) in factors.iter_mut().zip(forecasts.chunks_exact(width)) {
                    factors.likelihood *= group[ClassIndex::new(due_outcome, width).0];
                    min_likelihood = min_likelihood.min(factors.likelihood);
                }
            }
        }
        (is_valid & min_likelihood.gt(MIN_BLOCK_LIKELIHOOD)).all()
    }
}

//! The scan kernel with rounds in the lanes.
//!
//! The first pass loads, validates and scores a block of experts, and takes prefix sums of their
//! costs across the lanes. It needs no weights, so threads can run it on different rounds at once.
//! The second pass adds the log weights at the start of the chunk, and mixes.

use super::bayes::BayesRoundLaneScan;
use super::config::{FallbackRound, RoundRange, ScanConfig, slice_forecasts};
use super::finalize::PartialSums;
use super::weights::exponentiate_weights;
use crate::array::Prefetcher;
use crate::loss::{ForecastKind, select_by_index};
use crate::mixture::{ForecastSource, Mixture, PrunedMixer, Tile};
use crate::simd::{
    Isa, Mask, Reduction, Vector, add_group_sums, ensure_length, kernel, reduce_min, unrolled,
};
use crate::substitution::SubstitutionMethod;

/// Vectors of forecasts that are scored at a time, so that they stay in the L1 cache.
const TILE_FORECAST_VECTORS: usize = 48;
/// The cost table is cached if it holds fewer unused entries than this per expert, on average.
const MAX_UNUSED_TABLE_ENTRIES: f64 = 1.5;
/// The forecasts are cached if the fraction of significant experts is above this value.
const MIN_FRACTION_FOR_CACHED_FORECASTS: f64 = 0.3;

/// What the first pass keeps for the second. The choice changes no bit of the result.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CachePolicy {
    /// Few experts are significant, and the mixer loads those again.
    Nothing,
    Forecasts,
    /// Nearly all experts are significant, so the mixer needs their cost for every class. The first
    /// pass computes that table and selects the outcome's cost from it.
    CostTable,
}

/// The result of the first pass over a block of experts, for one `RoundRange`.
pub(super) struct ScoredBlock<S: Isa> {
    first_expert: usize,
    /// Shape (experts, forecast width), if cached.
    pub forecasts: Vec<Vector<S>>,
    /// Shape (experts,) under fixed share or with an outcome column. Otherwise one tile.
    pub costs: Vec<Vector<S>>,
    /// Shape (experts,): the costs from the start of the chunk to the lane's round, exclusive.
    pub prefix_costs: Vec<Vector<S>>,
    cache_policy: CachePolicy,
    cost_table: Vec<Vector<S>>,
    /// Replaces the buffers above if the config has a `product_loss`.
    bayes: BayesRoundLaneScan<S>,
}

impl<S: Isa> ScoredBlock<S> {
    pub fn new() -> Self {
        let [forecasts, costs, prefix_costs, cost_table] = [const { Vec::new() }; 4];
        Self {
            first_expert: 0,
            forecasts,
            costs,
            prefix_costs,
            cache_policy: CachePolicy::Forecasts,
            cost_table,
            bayes: BayesRoundLaneScan::new(),
        }
    }

    /// Sets the experts of the next `score_block`, and chooses what it caches for `mixer`.
    pub fn prepare_block(
        &mut self,
        config: &ScanConfig<S>,
        first_expert: usize,
        mixer: &RoundLaneMixer<S>,
    ) {
        let fraction = mixer.pruned_mixer.significant_expert_fraction;
        let table_holds_costs = config.delay == Some(0)
            && config.method != SubstitutionMethod::BayesMixture
            && config.objective.kind == ForecastKind::Probabilities;
        let unused_entries = (1.0 - fraction) * config.objective.forecast_width as f64;
        self.first_expert = first_expert;
        self.cache_policy = if table_holds_costs && unused_entries < MAX_UNUSED_TABLE_ENTRIES {
            CachePolicy::CostTable
        } else if fraction > MIN_FRACTION_FOR_CACHED_FORECASTS {
            CachePolicy::Forecasts
        } else {
            CachePolicy::Nothing
        };
    }

    #[inline(always)]
    fn caches_forecasts(&self, config: &ScanConfig<S>) -> bool {
        self.cache_policy == CachePolicy::Forecasts
            || (self.cache_policy == CachePolicy::CostTable && !config.method.uses_search())
    }

    /// The first pass. It adds to `cumulative_costs`, which has one entry per expert of the block.
    pub fn score_block(
        &mut self,
        config: &ScanConfig<S>,
        rounds: RoundRange,
        cumulative_costs: &mut [f64],
        prefetcher: &mut Prefetcher,
        sums: &mut PartialSums<S>,
    ) -> Result<(), FallbackRound> {
        let view = slice_forecasts(config, self.first_expert, cumulative_costs.len());
        if let Some(loss) = config.product_loss {
            sums.min_cost = Vector::zero();
            self.bayes.score_block(config, loss, &view, rounds, cumulative_costs, prefetcher)
        } else {
            self.score_tiles(
                config,
                rounds,
                &mut cumulative_costs[..view.shape[1]],
                prefetcher,
                sums,
            )
        }
    }

    #[inline(never)]
    fn score_tiles(
        &mut self,
        config: &ScanConfig<S>,
        rounds: RoundRange,
        cumulative_costs: &mut [f64],
        prefetcher: &mut Prefetcher,
        sums: &mut PartialSums<S>,
    ) -> Result<(), FallbackRound> {
        kernel!({
            let ScanConfig { objective, batch, .. } = *config;
            let (expert_count, width) = (cumulative_costs.len(), objective.forecast_width);
            let (due_rounds, zeros) = (config.get_due_rounds(rounds), Vector::opaque(0.0));
            let (outcomes, has_outcome) = config.load_due_outcomes(rounds);
            let tile_count = expert_count.div_ceil((TILE_FORECAST_VECTORS / width).max(2));
            let tile_size = expert_count.div_ceil(tile_count);
            let caches_forecasts = self.caches_forecasts(config);
            let caches_costs = config.rule.has_share() || config.has_outcome_column();
            let forecast_count = if caches_forecasts { expert_count } else { tile_size };
            let forecasts = ensure_length(&mut self.forecasts, forecast_count * width);
            let costs =
                ensure_length(&mut self.costs, if caches_costs { expert_count } else { tile_size });
            let prefix_costs = ensure_length(&mut self.prefix_costs, expert_count);
            let (mut min_cost, mut max_cost) = (sums.min_cost, Vector::zero());
            let mut is_valid = Mask::splat(true);
            let tiles =
                prefix_costs.chunks_mut(tile_size).zip(cumulative_costs.chunks_mut(tile_size));
            for (tile_index, (prefix_costs, totals)) in tiles.enumerate() {
                let offset = tile_index * tile_size;
                let first_expert = self.first_expert + offset;
                let forecasts = &mut forecasts[usize::from(caches_forecasts) * offset * width..]
                    [..totals.len() * width];
                let costs = &mut costs[usize::from(caches_costs) * offset..][..totals.len()];
                batch.forecasts.load_rounds(
                    due_rounds.first,
                    rounds.count,
                    first_expert,
                    forecasts,
                );
                // The prefetches are spread out, because the CPU drops those that exceed its queue.
                let prefetch_count = forecasts.len().div_ceil(4);
                prefetcher.prefetch_vectors::<S>(prefetch_count);
                is_valid = is_valid & objective.loss.validate_and_normalize(forecasts, width);
                prefetcher.prefetch_vectors::<S>(prefetch_count);
                if self.cache_policy == CachePolicy::CostTable {
                    let table = &mut ensure_length(&mut self.cost_table, expert_count * width)
                        [offset * width..][..forecasts.len()];
                    config.game.write_loss_table(forecasts, width, config.bounds, table);
                    objective.generator.apply(table);
                    unrolled!(width, {
                        for (cost, row) in costs.iter_mut().zip(table.chunks_exact(width)) {
                            *cost = select_by_index(row, outcomes);
                        }
                    });
                } else {
                    objective.loss.score_forecasts(forecasts, width, &outcomes, costs);
                    objective.generator.apply(costs);
                }
                prefetcher.prefetch_vectors::<S>(prefetch_count);
                if !has_outcome.all() {
                    for cost in costs.iter_mut() {
                        *cost = has_outcome.select(*cost, 0.0);
                    }
                }
                for ((&cost, prefix_cost), total) in costs.iter().zip(prefix_costs).zip(totals) {
                    (min_cost, max_cost) = (min_cost.min(cost), max_cost.max(cost));
                    let prefix_sum = cost.compute_exclusive_prefix_sum(zeros) + *total;
                    (*prefix_cost, *total) = (prefix_sum, (prefix_sum + cost).last());
                }
                if due_rounds != rounds {
                    batch.forecasts.load_rounds(
                        rounds.first,
                        rounds.count,
                        first_expert,
                        forecasts,
                    );
                    is_valid = is_valid & objective.loss.validate_and_normalize(forecasts, width);
                }
                add_group_sums(forecasts, &mut sums.forecast_sums);
                prefetcher.prefetch_vectors::<S>(prefetch_count);
            }
            sums.min_cost = min_cost;
            rounds.check_lanes(is_valid & max_cost.lt(config.max_cost))
        })
    }

    /// Writes `start_neg_log_weights` plus the prefix costs.
    #[inline(always)]
    fn write_neg_log_weights(&self, start_neg_log_weights: &[f64], output: &mut [Vector<S>]) {
        for ((output, &prefix_cost), &start) in
            output.iter_mut().zip(&self.prefix_costs).zip(start_neg_log_weights)
        {
            *output = prefix_cost + start;
        }
    }
}

/// The second pass. Its methods take the block's negative log weights at the start of the chunk.
pub(super) struct RoundLaneMixer<S: Isa> {
    pub pruned_mixer: PrunedMixer<S>,
    scratch: Vec<Vector<S>>,
    block_mixture: Mixture<S>,
    weights: Vec<Vector<S>>,
}

impl<S: Isa> RoundLaneMixer<S> {
    pub fn new() -> Self {
        Self {
            pruned_mixer: PrunedMixer::new(),
            scratch: Vec::new(),
            block_mixture: Mixture::new(),
            weights: Vec::new(),
        }
    }

    /// Adds the experts of `block` to `sums`.
    #[inline(never)]
    pub fn mix_block(
        &mut self,
        config: &ScanConfig<S>,
        block: &ScoredBlock<S>,
        rounds: RoundRange,
        start_neg_log_weights: &[f64],
        sums: &mut PartialSums<S>,
    ) {
        kernel!({
            let ScanConfig { objective, game, eta, bounds, method, .. } = *config;
            let mixture =
                if sums.has_mixture { &mut self.block_mixture } else { &mut sums.mixture };
            if config.product_loss.is_some() {
                let forecast_sums = &mut sums.forecast_sums;
                block.bayes.mix_block(
                    start_neg_log_weights,
                    &mut self.scratch,
                    mixture,
                    forecast_sums,
                );
            } else {
                let view =
                    &slice_forecasts(config, block.first_expert, start_neg_log_weights.len());
                let [_, expert_count, width] = view.shape;
                let neg_log_weights = ensure_length(&mut self.scratch, expert_count);
                block.write_neg_log_weights(start_neg_log_weights, neg_log_weights);
                let problem = objective.build_problem(game, bounds, Reduction::Vertical);
                let forecasts = if block.caches_forecasts(config) {
                    ForecastSource::Loaded(&block.forecasts[..expert_count * width])
                } else {
                    ForecastSource::Deferred {
                        view,
                        first_round: rounds.first,
                        round_count: rounds.count,
                    }
                };
                let tile = Tile {
                    objective,
                    eta,
                    reduction: Reduction::Vertical,
                    neg_log_weights,
                    forecasts,
                    problem: (method != SubstitutionMethod::BayesMixture).then_some(&problem),
                    cost_table: (block.cache_policy == CachePolicy::CostTable)
                        .then(|| &block.cost_table[..expert_count * width]),
                    costs: config.has_outcome_column().then(|| &block.costs[..expert_count]),
                    sums_forecasts: !method.uses_search(),
                };
                self.pruned_mixer.mix_tile(&tile, mixture);
            }
            if std::mem::replace(&mut sums.has_mixture, true) {
                sums.mixture.merge(&self.block_mixture, eta);
            }
        });
    }

    /// Returns the weights of the experts of `block` relative to exp(−η·shift), and that shift.
    #[inline(never)]
    pub fn compute_weights(
        &mut self,
        config: &ScanConfig<S>,
        block: &ScoredBlock<S>,
        start_neg_log_weights: &[f64],
    ) -> (&mut [Vector<S>], Vector<S>) {
        let view = slice_forecasts(config, block.first_expert, start_neg_log_weights.len());
        let (weights, scratch) =
            (ensure_length(&mut self.weights, view.shape[1]), &mut self.scratch);
        kernel!({
            let log_shift = if config.product_loss.is_some() {
                block.bayes.write_weights(start_neg_log_weights, scratch, weights)
            } else {
                block.write_neg_log_weights(start_neg_log_weights, weights);
                let log_shift = reduce_min(weights).min(f64::MAX);
                exponentiate_weights(weights, log_shift, config.eta);
                log_shift
            };
            (weights, log_shift)
        })
    }
}

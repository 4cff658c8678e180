//! The scan kernel with experts in the lanes, for many experts in row-major order.
//!
//! Each round is read once, one tile at a time. While most experts are significant, a tile is mixed
//! as it is read. Otherwise it is only scored, and the few significant experts are loaded again and
//! mixed after the last round of the range.

use super::config::{ExpertBlock, FallbackRound, RoundRange, ScanConfig, slice_forecasts};
use super::finalize::PartialSums;
use super::tile_layout::TileLayout;
use crate::array::{ArrayView, Prefetcher};
use crate::loss::ForecastKind;
use crate::mixture::{ForecastSource, INITIAL_PRUNING_THRESHOLD, Mixture, PrunedMixer, Tile};
use crate::simd::{
    Isa, LANES, Mask, Rate, Reduction, Vector, add_group_sums, as_scalars, ensure_length, kernel,
    transpose, unrolled,
};

/// Prune only if `significant_expert_fraction` is at most this value. Above it, gathering the
/// significant experts is slower than mixing all of them.
const MAX_FRACTION_FOR_PRUNING: f64 = 0.4;
/// Vectors of forecasts that the pruned mixer may have to hold.
const MAX_TILE_VECTORS: usize = 1 << 13;

pub(super) struct ExpertLaneScan<S: Isa> {
    /// Measured in the last range of rounds.
    significant_expert_fraction: f64,
    /// Both have shape (rounds, vectors of experts). `costs` is kept only for an outcome column.
    neg_log_weights: Vec<Vector<S>>,
    costs: Vec<Vector<S>>,
    /// Shape (forecast width,): the unweighted sums of one round.
    forecast_sums: Vec<Vector<S>>,
    mixture: Mixture<S>,
    tile_mixture: Mixture<S>,
    pruned_mixer: PrunedMixer<S>,
    tile_buffers: [Vec<Vector<S>>; 4],
}

impl<S: Isa> ExpertLaneScan<S> {
    pub fn new() -> Self {
        let [neg_log_weights, costs, forecast_sums] = [const { Vec::new() }; 3];
        Self {
            significant_expert_fraction: 1.0,
            neg_log_weights,
            costs,
            forecast_sums,
            mixture: Mixture::new(),
            tile_mixture: Mixture::new(),
            pruned_mixer: PrunedMixer::new(),
            tile_buffers: [const { Vec::new() }; 4],
        }
    }

    /// Pruning can change the last bit, so it must not depend on the thread's earlier blocks.
    pub fn begin_block(&mut self) {
        self.significant_expert_fraction = 1.0;
    }

    /// Scores and mixes `block` in `rounds`. Writes negative log weights to `weight_rows`, which
    /// has one row per round or is empty.
    #[inline(never)]
    pub fn process_block(
        &mut self,
        config: &ScanConfig<S>,
        rounds: RoundRange,
        block: &mut ExpertBlock,
        sums: &mut PartialSums<S>,
        weight_rows: &mut [&mut [f64]],
    ) -> Result<(), FallbackRound> {
        kernel!({
            let ScanConfig { objective, game, eta, method, .. } = *config;
            let view = &slice_forecasts(config, block.first_expert, block.cumulative_costs.len());
            let totals = block.cumulative_costs.as_chunks_mut().0;
            let starts = block.start_neg_log_weights.as_chunks().0;
            let (layout, vector_count) = (TileLayout::new(view), totals.len());
            let mixes_all = self.significant_expert_fraction > MAX_FRACTION_FOR_PRUNING;
            let outcome_column_count = usize::from(config.has_outcome_column());
            let column_count = game.count_columns(objective.forecast_width) + outcome_column_count;
            let mean_count = objective.forecast_width * usize::from(!method.uses_search());
            sums.mixture.reset_sums(Vector::zero(), column_count, mean_count);
            ensure_length(&mut self.neg_log_weights, LANES * vector_count);
            ensure_length(&mut self.costs, LANES * vector_count * outcome_column_count);
            let mut is_deferred = Mask::splat(!mixes_all);
            for (lane, round) in (rounds.first..rounds.first + rounds.count).enumerate() {
                let neg_log_weights =
                    &mut self.neg_log_weights[lane * vector_count..][..vector_count];
                let mut min = Vector::splat(f64::MAX);
                for ((value, &start), &total) in
                    neg_log_weights.iter_mut().zip(starts).zip(&*totals)
                {
                    *value = Vector::new(start) + Vector::new(total);
                    min = min.min(*value);
                }
                if let Some(row) = weight_rows.get_mut(lane) {
                    row.copy_from_slice(&as_scalars(neg_log_weights)[..view.shape[1]]);
                }
                if mixes_all {
                    let log_shift = min.reduce_min();
                    self.mixture.reset_sums(log_shift.into(), column_count, mean_count);
                    if lane == 0 {
                        let limit = log_shift + INITIAL_PRUNING_THRESHOLD / eta;
                        let mut count = Vector::zero();
                        for value in neg_log_weights {
                            count += value.le(limit).select(1.0, 0.0);
                        }
                        self.significant_expert_fraction = count.sum() / view.shape[1] as f64;
                    }
                }
                let min_cost = self
                    .process_round(config, view, layout, [round, lane], mixes_all, totals)
                    .ok_or(round)?;
                // Later lanes are written too, so that padding lanes repeat the last round.
                let lanes = !Mask::first(lane);
                if mixes_all {
                    if self.mixture.reduce_sums(Reduction::Horizontal) {
                        is_deferred = is_deferred | Mask::only(lane);
                    }
                    sums.mixture.copy_lanes(lanes, &self.mixture);
                }
                sums.min_cost = lanes.select(min_cost, sums.min_cost);
                for (sum, round_sum) in sums.forecast_sums.iter_mut().zip(&self.forecast_sums) {
                    *sum = lanes.select(round_sum.sum(), *sum);
                }
            }
            if is_deferred.any() {
                self.mix_deferred_rounds(config, view, rounds);
                sums.mixture.copy_lanes(is_deferred, &self.mixture);
            }
            Ok(())
        })
    }

    /// Sets `mixture` to the pruned sums of the rounds just scored, with rounds in the lanes.
    #[inline(always)]
    fn mix_deferred_rounds(
        &mut self,
        config: &ScanConfig<S>,
        view: &ArrayView,
        rounds: RoundRange,
    ) {
        let ScanConfig { objective, game, bounds, eta, method, .. } = *config;
        let problem = objective.build_problem(game, bounds, Reduction::Vertical);
        let ([neg_log_weights, costs, ..], expert_count) = (&mut self.tile_buffers, view.shape[1]);
        let tile_size = (MAX_TILE_VECTORS / objective.forecast_width).max(1);
        let neg_log_weights =
            transpose_rounds(&self.neg_log_weights, expert_count, rounds.count, neg_log_weights);
        let costs = if config.has_outcome_column() {
            Some(transpose_rounds(&self.costs, expert_count, rounds.count, costs))
        } else {
            None
        };
        let mut significant_count = 0.0;
        for (tile_index, neg_log_weights) in neg_log_weights.chunks(tile_size).enumerate() {
            let (offset, count) = (tile_index * tile_size, neg_log_weights.len());
            let tile = Tile {
                objective,
                eta,
                reduction: Reduction::Vertical,
                neg_log_weights,
                forecasts: ForecastSource::Deferred {
                    view: &view.slice_experts(offset, count),
                    first_round: rounds.first,
                    round_count: rounds.count,
                },
                problem: Some(&problem),
                cost_table: None,
                costs: costs.map(|costs| &costs[offset..][..count]),
                sums_forecasts: !method.uses_search(),
            };
            if tile_index == 0 {
                self.pruned_mixer.mix_tile(&tile, &mut self.mixture);
            } else {
                self.pruned_mixer.mix_tile(&tile, &mut self.tile_mixture);
                self.mixture.merge(&self.tile_mixture, eta);
            }
            significant_count += self.pruned_mixer.significant_expert_fraction * count as f64;
        }
        self.significant_expert_fraction = significant_count / expert_count as f64;
    }

    /// Sums the forecasts of `round`, mixes them if `mixes_all`, and adds the costs of the due
    /// round to `totals`. Returns the minimum cost, or `None` if the round is not supported.
    #[inline(always)]
    fn process_round(
        &mut self,
        config: &ScanConfig<S>,
        view: &ArrayView,
        layout: TileLayout,
        [round, lane]: [usize; 2],
        mixes_all: bool,
        totals: &mut [[f64; LANES]],
    ) -> Option<f64> {
        let ScanConfig { objective, game, bounds, eta, .. } = *config;
        let (width, tile_size) = (objective.forecast_width, layout.vectors_per_tile);
        let (column_count, row_offset) = (game.count_columns(width), lane * totals.len());
        let ((due_round, outcome), rate) = (config.get_due_outcome(round), Rate::new(eta));
        let table_holds_costs = mixes_all
            && due_round == round
            && objective.kind == ForecastKind::Probabilities
            && outcome >= 0.0;
        let needs_scoring = !table_holds_costs && !outcome.is_nan();
        let ([forecasts, table, costs, weights], mixture) =
            (&mut self.tile_buffers, &mut self.mixture);
        let forecasts = ensure_length(forecasts, tile_size * width);
        let table = ensure_length(table, tile_size * column_count);
        let (costs, weights) = (ensure_length(costs, tile_size), ensure_length(weights, tile_size));
        let forecast_sums = ensure_length(&mut self.forecast_sums, width);
        for sum in forecast_sums.iter_mut() {
            *sum = Vector::zero();
        }
        let mut is_valid = Mask::splat(true);
        let (mut min_cost, mut max_cost) = (Vector::splat(f64::INFINITY), Vector::zero());
        for (tile_index, totals) in totals.chunks_mut(tile_size).enumerate() {
            let (offset, count) = (tile_index * tile_size, totals.len());
            let mut prefetcher = layout.create_prefetcher(view, round, tile_index);
            let forecasts = &mut forecasts[..count * width];
            let costs = if config.has_outcome_column() {
                &mut self.costs[row_offset + offset..][..count]
            } else {
                &mut costs[..count]
            };
            if needs_scoring && due_round != round {
                view.load_experts(due_round, offset * LANES, forecasts);
                is_valid = is_valid & objective.loss.validate_and_normalize(forecasts, width);
                objective.loss.score_forecasts(forecasts, width, &outcome.into(), costs);
            }
            view.load_experts(round, offset * LANES, forecasts);
            // With `mixes_all`, the mixture issues the prefetches.
            let prefetch_count = forecasts.len().div_ceil(3) * usize::from(!mixes_all);
            prefetcher.prefetch_vectors::<S>(prefetch_count);
            is_valid = is_valid & objective.loss.validate_and_normalize(forecasts, width);
            prefetcher.prefetch_vectors::<S>(prefetch_count);
            if needs_scoring {
                if due_round == round {
                    objective.loss.score_forecasts(forecasts, width, &outcome.into(), costs);
                }
                objective.generator.apply(costs);
            } else if !table_holds_costs {
                costs.fill(Vector::zero());
            }
            let (table, weights) = (&mut table[..count * column_count], &mut weights[..count]);
            if mixes_all {
                game.write_loss_table(forecasts, width, bounds, table);
                objective.generator.apply(table);
                mixture.compute_weights(
                    rate,
                    &self.neg_log_weights[row_offset + offset..],
                    weights,
                );
                mixture.add_costs(rate, weights, table, 0, column_count, &mut prefetcher);
                if config.has_outcome_column() {
                    mixture.add_costs(rate, weights, costs, column_count, 1, &mut {
                        Prefetcher::IDLE
                    });
                }
                mixture.add_means(weights, forecasts);
            }
            let (costs, cost_stride) = if table_holds_costs {
                (&table[(outcome as usize).min(width - 1)..], width)
            } else {
                (&*costs, 1)
            };
            for (index, total) in totals.iter_mut().enumerate() {
                let cost = costs[index * cost_stride];
                *total = (Vector::new(*total) + cost).lanes();
                (min_cost, max_cost) = (min_cost.min(cost), max_cost.max(cost));
            }
            let valid_lane_count = view.shape[1] - (offset + count - 1) * LANES;
            if valid_lane_count < LANES {
                for entry in &mut forecasts[(count - 1) * width..] {
                    *entry = Mask::first(valid_lane_count).select(*entry, 0.0);
                }
            }
            unrolled!(width, { add_group_sums(forecasts, &mut forecast_sums[..width]) });
            prefetcher.prefetch_vectors::<S>(prefetch_count);
        }
        (is_valid & max_cost.lt(config.max_cost)).all().then_some(min_cost.reduce_min())
    }
}

/// Turns `rows`, of shape (rounds, vectors of experts), into one vector of rounds per expert.
/// Padding lanes repeat the last round.
#[inline(always)]
fn transpose_rounds<'a, S: Isa>(
    rows: &[Vector<S>],
    expert_count: usize,
    round_count: usize,
    output: &'a mut Vec<Vector<S>>,
) -> &'a [Vector<S>] {
    let vector_count = expert_count.div_ceil(LANES);
    let output = ensure_length(output, vector_count * LANES);
    for (index, output) in output.as_chunks_mut().0.iter_mut().enumerate() {
        let mut square = [Vector::zero(); LANES];
        for (lane, row) in square.iter_mut().enumerate() {
            *row = rows[lane.min(round_count - 1) * vector_count + index];
        }
        *output = transpose(square);
    }
    &output[..expert_count]
}

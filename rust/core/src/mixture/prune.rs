//! Mixing one tile of experts, skipping those of negligible weight.

use super::{INITIAL_PRUNING_THRESHOLD, Mixture};
use crate::array::{ArrayView, Prefetcher};
use crate::loss::Objective;
use crate::simd::{Isa, Rate, Reduction, Vector, ensure_length, kernel, reduce_min};
use crate::substitution::SubstitutionProblem;

#[derive(Clone, Copy)]
pub(crate) enum ForecastSource<'a, S: Isa> {
    Loaded(&'a [Vector<S>]),
    /// Rounds of `view` that were already validated. Only the significant experts are loaded.
    Deferred {
        view: &'a ArrayView<'a>,
        first_round: usize,
        round_count: usize,
    },
}

/// A set of experts, and the sums to compute over it.
pub(crate) struct Tile<'a, S: Isa> {
    pub objective: &'a Objective<S>,
    pub eta: f64,
    /// `Horizontal` means experts in the lanes. Then only one of `problem` and `costs` is summed,
    /// and the result has the columns in the lanes.
    pub reduction: Reduction,
    pub neg_log_weights: &'a [Vector<S>],
    pub forecasts: ForecastSource<'a, S>,
    /// Requests one column per outcome of the game.
    pub problem: Option<&'a SubstitutionProblem<'a, S>>,
    /// The costs of those columns, of shape (experts, columns), if they are already computed.
    pub cost_table: Option<&'a [Vector<S>]>,
    /// Requests a last column with these costs, one vector per expert.
    pub costs: Option<&'a [Vector<S>]>,
    /// Requests the weighted sums of the forecasts.
    pub sums_forecasts: bool,
}

/// Scratch buffers for mixing tiles.
#[derive(Clone)]
pub(crate) struct PrunedMixer<S: Isa> {
    /// The fraction of the last tile's experts that were significant.
    pub significant_expert_fraction: f64,
    /// No `neg_log_weight` above this value contributed to the last tile.
    pub pruning_limit: Vector<S>,
    /// The indices of the significant experts. The other buffers hold their data.
    indices: Vec<usize>,
    neg_log_weights: Vec<Vector<S>>,
    weights: Vec<Vector<S>>,
    forecasts: Vec<Vector<S>>,
    cost_table: Vec<Vector<S>>,
    costs: Vec<Vector<S>>,
}

impl<S: Isa> PrunedMixer<S> {
    pub fn new() -> Self {
        Self {
            significant_expert_fraction: 0.0,
            pruning_limit: Vector::zero(),
            indices: Vec::new(),
            neg_log_weights: Vec::new(),
            weights: Vec::new(),
            forecasts: Vec::new(),
            cost_table: Vec::new(),
            costs: Vec::new(),
        }
    }

    /// Overwrites `output` with the sums of one tile.
    ///
    /// A term is at most its weight, and weights concentrate quickly, so the first pass skips the
    /// experts of negligible weight. If a sum is then so small that they could change its last bit,
    /// a second pass includes all that could. Each problem has its own limit, beyond which an
    /// expert adds exactly zero, so no problem's bits depend on another's.
    #[inline(never)]
    pub fn mix_tile(&mut self, tile: &Tile<S>, output: &mut Mixture<S>) {
        kernel!({
            let (eta, reduction) = (tile.eta, tile.reduction.specialize::<S>());
            let log_shift = reduction.reduce_min(reduce_min(tile.neg_log_weights));
            self.pruning_limit = Vector::splat(INITIAL_PRUNING_THRESHOLD)
                .mul_add(1.0 / eta, log_shift)
                .min(f64::MAX);
            for is_last_pass in [false, true] {
                let min_excluded = self.mix_significant_experts(tile, log_shift, output);
                if is_last_pass || !min_excluded.lt(f64::INFINITY).any() {
                    break;
                }
                let Some(threshold) = output.compute_required_threshold(eta, reduction) else {
                    break;
                };
                self.pruning_limit = threshold.mul_add(1.0 / eta, log_shift).min(f64::MAX);
                if !min_excluded.le(self.pruning_limit).any() {
                    break;
                }
            }
        });
    }

    /// Sums over the experts within `pruning_limit`. Returns the smallest excluded
    /// `neg_log_weight`.
    #[inline(always)]
    fn mix_significant_experts(
        &mut self,
        tile: &Tile<S>,
        log_shift: Vector<S>,
        output: &mut Mixture<S>,
    ) -> Vector<S> {
        let Tile { objective, eta, .. } = *tile;
        let (rate, reduction) = (Rate::new(eta), tile.reduction.specialize::<S>());
        let width = objective.layout.get_vectors_per_forecast();
        let table_width = tile.problem.map_or(0, |problem| problem.game.count_columns(width));
        let cost_width = usize::from(tile.costs.is_some());
        let (indices, neg_log_weights, min_excluded) = select_significant_experts(
            tile.neg_log_weights,
            self.pruning_limit,
            &mut self.indices,
            &mut self.neg_log_weights,
        );
        self.significant_expert_fraction = indices.len() as f64 / tile.neg_log_weights.len() as f64;
        let weights = ensure_length(&mut self.weights, indices.len());
        let column_count =
            if reduction == Reduction::Horizontal { 0 } else { table_width + cost_width };
        output.reset_sums(log_shift, column_count, width * usize::from(tile.sums_forecasts));
        output.compute_weights(rate, neg_log_weights, weights);
        let needs_forecasts = tile.sums_forecasts || (table_width > 0 && tile.cost_table.is_none());
        let forecasts =
            if needs_forecasts { tile.gather_forecasts(indices, &mut self.forecasts) } else { &[] };
        let cost_table =
            tile.gather_cost_table(indices, forecasts, table_width, &mut self.cost_table);
        let costs = match tile.costs {
            Some(costs) => gather_experts(costs, 1, indices, &mut self.costs),
            None => &[],
        };
        let column_blocks = [(cost_table, 0, table_width), (costs, table_width, cost_width)];
        if reduction == Reduction::Horizontal {
            let (costs, _, column_count) = column_blocks[cost_width];
            output.sum_costs_into_lanes(eta, neg_log_weights, weights, costs, column_count);
            return min_excluded;
        }
        let mut prefetcher = Prefetcher::IDLE;
        for (costs, first_column, column_count) in column_blocks {
            if column_count > 0 {
                output.add_costs(rate, weights, costs, first_column, column_count, &mut prefetcher);
            }
        }
        output.add_means(weights, forecasts);
        if output.reduce_sums(reduction) {
            for (costs, first_column, column_count) in column_blocks {
                output.recompute_underflowed_columns(
                    eta,
                    neg_log_weights,
                    costs,
                    first_column,
                    column_count,
                );
            }
        }
        min_excluded
    }
}

impl<'a, S: Isa> Tile<'a, S> {
    /// Returns the normalized forecasts of the experts at `indices`, contiguously.
    #[inline(always)]
    fn gather_forecasts(
        &self,
        indices: &[usize],
        buffer: &'a mut Vec<Vector<S>>,
    ) -> &'a [Vector<S>] {
        let width = self.objective.layout.get_vectors_per_forecast();
        match self.forecasts {
            ForecastSource::Loaded(forecasts) => gather_experts(forecasts, width, indices, buffer),
            ForecastSource::Deferred { view, first_round, round_count } => {
                let forecasts = ensure_length(buffer, indices.len() * width);
                let mut unfilled = &mut *forecasts;
                for consecutive in indices.chunk_by(|a, b| a + 1 == *b) {
                    let groups;
                    (groups, unfilled) = unfilled.split_at_mut(consecutive.len() * width);
                    view.load_rounds(first_round, round_count, consecutive[0], groups);
                }
                self.objective.loss.validate_and_normalize(forecasts, width);
                forecasts
            }
        }
    }

    /// Returns the costs of the experts at `indices`, of shape (experts, `column_count`).
    /// `forecasts` are those of the same experts, and are read only if `cost_table` is `None`.
    #[inline(always)]
    fn gather_cost_table(
        &self,
        indices: &[usize],
        forecasts: &[Vector<S>],
        column_count: usize,
        buffer: &'a mut Vec<Vector<S>>,
    ) -> &'a [Vector<S>] {
        match (self.problem, self.cost_table) {
            (None, _) => &[],
            (_, Some(table)) => gather_experts(table, column_count, indices, buffer),
            (Some(problem), None) => {
                let table = ensure_length(buffer, indices.len() * column_count);
                problem.game.write_loss_table(
                    forecasts,
                    self.objective.forecast_width,
                    problem.bounds,
                    table,
                );
                self.objective.generator.apply(table);
                table
            }
        }
    }
}

/// Returns the indices of the experts within `limit` in any lane, their `neg_log_weights` (infinite
/// in lanes beyond `limit`), and the smallest excluded `neg_log_weight`.
#[inline(always)]
fn select_significant_experts<'a, S: Isa>(
    neg_log_weights: &[Vector<S>],
    limit: Vector<S>,
    indices: &'a mut Vec<usize>,
    selected: &'a mut Vec<Vector<S>>,
) -> (&'a [usize], &'a [Vector<S>], Vector<S>) {
    indices.resize(indices.len().max(neg_log_weights.len()), 0);
    let (indices, selected) =
        (&mut indices[..neg_log_weights.len()], ensure_length(selected, neg_log_weights.len()));
    let (mut selected_count, mut min_excluded) = (0, Vector::splat(f64::INFINITY));
    for (expert, &neg_log_weight) in neg_log_weights.iter().enumerate() {
        let is_significant = neg_log_weight.le(limit);
        (indices[selected_count], selected[selected_count]) =
            (expert, is_significant.select(neg_log_weight, f64::INFINITY));
        selected_count += usize::from(is_significant.any());
        min_excluded = is_significant.select(min_excluded, min_excluded.min(neg_log_weight));
    }
    (&indices[..selected_count], &selected[..selected_count], min_excluded)
}

/// Returns the groups at `indices`, of `width` vectors each, contiguously.
#[inline(always)]
fn gather_experts<'a, S: Isa>(
    groups: &'a [Vector<S>],
    width: usize,
    indices: &[usize],
    buffer: &'a mut Vec<Vector<S>>,
) -> &'a [Vector<S>] {
    if indices.len() * width == groups.len() {
        return groups;
    }
    let gathered = ensure_length(buffer, indices.len() * width);
    for entry in 0..width {
        for (group, &expert) in gathered.chunks_exact_mut(width).zip(indices) {
            group[entry] = groups[expert * width + entry];
        }
    }
    gathered
}

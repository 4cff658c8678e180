//! The pseudo-prediction of one round.

use super::{ForecastSource, Mixture, PrunedMixer, Tile};
use crate::array::TILE_VECTORS;
use crate::generator::Dual;
use crate::loss::Objective;
use crate::simd::{
    Isa, LANES, Mask, Reduction, Vector, as_scalars, kernel, ln_sum_exp, reduce_min,
};
use crate::substitution::{Solver, SubstitutionProblem};

/// Below this value, Ψ or a `complement_sum` may have underflowed.
const MIN_MIX_COST: f64 = 1e-280;

/// Returns the lanes in which ψ = u⁻¹(Ψ) is inaccurate because u underflowed or overflowed.
#[inline(always)]
pub(crate) fn needs_log_space<S: Isa>(
    problem: &SubstitutionProblem<S>,
    eta: f64,
    mix_cost: Vector<S>,
) -> Mask<S> {
    let min_mix_cost = MIN_MIX_COST / eta.min(1.0);
    let (is_near_underflow, is_near_overflow) = (mix_cost.lt(min_mix_cost), !mix_cost.lt(1e300));
    if is_near_underflow.any() {
        // Under a bounded loss, a ψ far below the rounding error is equivalent to zero.
        let mut psi = [Vector::splat(min_mix_cost)];
        problem.generator.invert(&mut psi);
        let is_bounded =
            matches!(problem.game.get_solver(), Solver::Search(minimax) if minimax.is_bounded());
        let loss_scale = (problem.bounds[1] - problem.bounds[0])
            .max(f64::from(problem.layout.get_forecast_width() > 1));
        if is_bounded && psi[0].first() < 1e-25 * loss_scale {
            return is_near_overflow;
        }
    }
    is_near_underflow | is_near_overflow
}

#[derive(Clone)]
pub(crate) struct PseudoPrediction<S: Isa> {
    /// The input, which the caller writes, with experts in the lanes.
    pub neg_log_weights: Vec<Vector<S>>,
    /// With classes in the lanes, each `neg_log_weight` broadcast to a full vector.
    broadcast_neg_log_weights: Vec<Vector<S>>,
    /// Ψ, in cost units, with the columns in the lanes. Padding lanes repeat a column.
    pub mix_costs: Vec<Vector<S>>,
    /// ψ = u⁻¹(Ψ), in loss units and the same layout. Padding lanes are infinite.
    pub psi: Vec<Vector<S>>,
    scratch: Vec<Vector<S>>,
    mixer: PrunedMixer<S>,
    total_sums: Mixture<S>,
    tile_sums: Mixture<S>,
}

impl<S: Isa> PseudoPrediction<S> {
    pub fn new() -> Self {
        let [neg_log_weights, broadcast_neg_log_weights, mix_costs, psi, scratch] =
            [const { Vec::new() }; 5];
        Self {
            neg_log_weights,
            broadcast_neg_log_weights,
            mix_costs,
            psi,
            scratch,
            mixer: PrunedMixer::new(),
            total_sums: Mixture::new(),
            tile_sums: Mixture::new(),
        }
    }

    /// Computes `mix_costs` and `psi` from `neg_log_weights` and the round's `forecasts`.
    #[inline(never)]
    pub fn compute(
        &mut self,
        objective: &Objective<S>,
        problem: &SubstitutionProblem<S>,
        forecasts: &[Vector<S>],
        expert_count: usize,
        eta: f64,
    ) {
        kernel!({
            let column_count = problem.game.count_columns(objective.forecast_width);
            let vectors_per_forecast = objective.layout.get_vectors_per_forecast();
            // With classes in the lanes, each lane is an independent problem.
            let (neg_log_weights, reduction, min_tile_groups) =
                if objective.layout.has_classes_in_lanes() {
                    self.broadcast_neg_log_weights.clear();
                    for &neg_log_weight in &as_scalars(&self.neg_log_weights)[..expert_count] {
                        self.broadcast_neg_log_weights.push(neg_log_weight.into());
                    }
                    (&self.broadcast_neg_log_weights, Reduction::Vertical, 16)
                } else {
                    (&self.neg_log_weights, Reduction::Horizontal, 1)
                };
            let tile_groups = (TILE_VECTORS / vectors_per_forecast).max(min_tile_groups);
            for (index, (tile_forecasts, neg_log_weights)) in forecasts
                .chunks(tile_groups * vectors_per_forecast)
                .zip(neg_log_weights.chunks(tile_groups))
                .enumerate()
            {
                let tile = Tile {
                    objective,
                    eta,
                    reduction,
                    neg_log_weights,
                    forecasts: ForecastSource::Loaded(tile_forecasts),
                    problem: Some(problem),
                    cost_table: None,
                    costs: None,
                    sums_forecasts: false,
                };
                self.mixer.mix_tile(
                    &tile,
                    if index == 0 { &mut self.total_sums } else { &mut self.tile_sums },
                );
                if index > 0 {
                    self.total_sums.merge(&self.tile_sums, eta);
                }
            }
            self.total_sums.write_mix_costs(eta, &mut self.mix_costs);
            self.psi.clone_from(&self.mix_costs);
            objective.generator.invert(&mut self.psi);
            let mut is_out_of_range = Mask::splat(false);
            for (index, &mix_cost) in self.mix_costs.iter().enumerate() {
                let valid_lanes = Mask::first(column_count - index * LANES);
                is_out_of_range =
                    is_out_of_range | (needs_log_space(problem, eta, mix_cost) & valid_lanes);
            }
            if is_out_of_range.any() && objective.has_nonlinear_generator {
                self.recompute_in_log_space(objective, problem, forecasts, eta, reduction);
            }
            if let [full_vectors @ .., last] = &mut self.psi[..] {
                *last = Mask::first(column_count - full_vectors.len() * LANES)
                    .select(*last, f64::INFINITY);
            }
        });
    }

    /// Returns Ψ at one outcome, from the experts' `costs` at that outcome.
    pub fn compute_outcome_mix_cost(
        &mut self,
        objective: &Objective<S>,
        costs: &[Vector<S>],
        eta: f64,
    ) -> f64 {
        let (reduction, neg_log_weights) = (Reduction::Horizontal, &self.neg_log_weights);
        let tile = Tile {
            objective,
            eta,
            reduction,
            neg_log_weights,
            forecasts: ForecastSource::Loaded(&[]),
            problem: None,
            cost_table: None,
            costs: Some(costs),
            sums_forecasts: false,
        };
        self.mixer.mix_tile(&tile, &mut self.total_sums);
        self.total_sums.write_mix_costs(eta, &mut self.scratch);
        as_scalars(&self.scratch)[0]
    }

    /// Recomputes `psi` where Ψ is out of range. Near 0, Ψ equals Σ w·(1 − exp(−η·u))/η, which is
    /// summed in log space. If Ψ overflows, the log weights are negligible beside the costs, and ψ
    /// is the smallest loss.
    #[cold]
    #[inline(never)]
    fn recompute_in_log_space(
        &mut self,
        objective: &Objective<S>,
        problem: &SubstitutionProblem<S>,
        forecasts: &[Vector<S>],
        eta: f64,
        reduction: Reduction,
    ) {
        kernel!({
            let SubstitutionProblem { game, bounds, .. } = *problem;
            let neg_log_weights = if reduction == Reduction::Horizontal {
                &self.neg_log_weights
            } else {
                &self.broadcast_neg_log_weights
            };
            let (column_count, ln_eta) =
                (game.count_columns(objective.layout.get_vectors_per_forecast()), eta.ln());
            let log_shift = reduce_min(&self.neg_log_weights).reduce_min();
            let mut ln_costs = vec![Dual::new(0.0, 0.0); column_count];
            let mut ln_sums = vec![Vector::splat(f64::NEG_INFINITY); column_count];
            let mut min_losses = vec![Vector::splat(f64::INFINITY); column_count];
            let mut weight_sum = Vector::zero();
            self.scratch.resize(column_count, Vector::zero());
            for (group, &neg_log_weight) in forecasts
                .chunks_exact(objective.layout.get_vectors_per_forecast())
                .zip(neg_log_weights)
            {
                let ln_weight = (log_shift - neg_log_weight) * eta;
                weight_sum += ln_weight.exp_bounded();
                game.write_loss_table(group, objective.forecast_width, bounds, &mut self.scratch);
                objective.generator.ln_apply(&self.scratch, &mut ln_costs);
                for column in 0..column_count {
                    let ln_scaled_cost = ln_costs[column].value + ln_eta;
                    let ln_complement = ln_scaled_cost.lt(-40.0).select(
                        ln_scaled_cost,
                        (-ln_scaled_cost.exp()).exp_and_complement().1.ln(),
                    );
                    ln_sums[column] = ln_sums[column].ln_add_exp(ln_weight + ln_complement);
                    min_losses[column] = neg_log_weight
                        .is_finite()
                        .select(min_losses[column].min(self.scratch[column]), min_losses[column]);
                }
            }
            let ln_denominator = reduction.sum(weight_sum).ln() + ln_eta;
            for column in 0..column_count {
                let (vector_index, lanes) = if reduction == Reduction::Horizontal {
                    (column / LANES, Mask::only(column % LANES))
                } else {
                    (column, Mask::splat(true))
                };
                let (mix_cost, psi) = (self.mix_costs[vector_index], &mut self.psi[vector_index]);
                let (is_near_overflow, is_near_underflow) =
                    (lanes & mix_cost.ge(1e300), lanes & mix_cost.lt(MIN_MIX_COST / eta.min(1.0)));
                *psi = is_near_overflow.select(reduction.reduce_min(min_losses[column]), *psi);
                if is_near_underflow.any() {
                    let ln_sum = ln_sum_exp(
                        reduction,
                        1,
                        #[inline(always)]
                        |_| ln_sums[column],
                    );
                    let mut root = [Dual::new(f64::NAN, 0.0)];
                    objective
                        .generator
                        .ln_invert(&[Dual::new(ln_sum - ln_denominator, 0.0)], &mut root);
                    *psi = is_near_underflow.select(root[0].value, *psi);
                }
            }
        });
    }
}

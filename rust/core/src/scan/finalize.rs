//! The last stage of every scan kernel, with rounds in the lanes: from the sums over the experts to
//! the predictions, their losses and the learner's totals.

use super::config::{FallbackRound, RoundRange, ScanConfig};
use super::target::LaneTotals;
use crate::array::{Prefetcher, store_rows};
use crate::batch::BatchOutputs;
use crate::forecaster::{MAX_COST_WITHOUT_UNDERFLOW, RegretEvidence};
use crate::loss::{MAX_COST, select_by_index};
use crate::mixture::{Mixture, needs_log_space};
use crate::rule::hedge::MAX_SCALED_COMMON_COST;
use crate::simd::{Isa, Mask, Reduction, Vector, ensure_length, kernel};
use crate::substitution::{Solver, SubstitutionMethod, SubstitutionSolver};

/// Vectors of each output array that are prefetched before the substitution, at most.
const MAX_PREFETCHED_OUTPUT_VECTORS: usize = 32;

/// The sums over some of the experts, for one `RoundRange`.
#[derive(Clone)]
pub(super) struct PartialSums<S: Isa> {
    pub mixture: Mixture<S>,
    /// False while `mixture` holds no expert.
    pub has_mixture: bool,
    /// Shape (forecast width,): the unweighted sums, for the baseline.
    pub forecast_sums: Vec<Vector<S>>,
    pub min_cost: Vector<S>,
}

impl<S: Isa> PartialSums<S> {
    pub fn new() -> Self {
        Self {
            mixture: Mixture::new(),
            has_mixture: false,
            forecast_sums: Vec::new(),
            min_cost: Vector::zero(),
        }
    }

    pub fn reset_sums(&mut self, forecast_width: usize) {
        kernel!({
            for sum in ensure_length(&mut self.forecast_sums, forecast_width) {
                *sum = Vector::zero();
            }
            (self.has_mixture, self.min_cost) = (false, f64::INFINITY.into());
        });
    }

    pub fn merge_sums(&mut self, other: &Self, eta: f64) {
        kernel!({
            self.mixture.merge(&other.mixture, eta);
            for (sum, &other_sum) in self.forecast_sums.iter_mut().zip(&other.forecast_sums) {
                *sum += other_sum;
            }
            self.min_cost = self.min_cost.min(other.min_cost);
        });
    }
}

pub(super) struct Finalizer<S: Isa> {
    solver: SubstitutionSolver<S>,
    /// One vector per mixture column: u(Ψ).
    mix_costs: Vec<Vector<S>>,
    psi: Vec<Vector<S>>,
    /// The prediction, and then the baseline.
    predictions: Vec<Vector<S>>,
}

impl<S: Isa> Finalizer<S> {
    pub fn new() -> Self {
        let [mix_costs, psi, predictions] = [const { Vec::new() }; 3];
        Self { solver: SubstitutionSolver::new(), mix_costs, psi, predictions }
    }

    /// Predicts and scores `rounds` from the sums over all experts, and writes their rows of
    /// `outputs`, whose first row belongs to `first_output_round`. Returns the learner's costs,
    /// which are zero where the outcome is missing.
    #[inline(never)]
    pub fn finalize_rounds(
        &mut self,
        config: &ScanConfig<S>,
        rounds: RoundRange,
        sums: &PartialSums<S>,
        outputs: &mut BatchOutputs,
        first_output_round: usize,
        totals: &mut LaneTotals<S>,
    ) -> Result<Vector<S>, FallbackRound> {
        kernel!({
            let ScanConfig { objective, game, eta, method, .. } = *config;
            let width = objective.forecast_width;
            let column_count = game.count_columns(width);
            let is_bayes = method == SubstitutionMethod::BayesMixture;
            let (outcomes, has_outcome) = config.load_outcomes(rounds);
            let end_row = rounds.first + rounds.count - first_output_round;
            let c_width = usize::from(!outputs.c.is_empty());
            for (output, row_length) in
                [(&outputs.predictions, width), (&outputs.losses, 1), (&outputs.c, c_width)]
            {
                Prefetcher::create_for_output(&output[..end_row * row_length])
                    .prefetch_vectors::<S>(row_length.min(MAX_PREFETCHED_OUTPUT_VECTORS));
            }

            sums.mixture.write_means(ensure_length(&mut self.predictions, column_count + width));
            let mut is_supported = objective.domain.contains(outcomes)
                & (sums.min_cost * eta).le(MAX_SCALED_COMMON_COST);
            let mut c = Vector::splat(1.0);
            if !is_bayes {
                c = self.substitute(config, &sums.mixture, &mut is_supported);
            }
            let predictions = &mut self.predictions[..2 * width];
            let inverse_expert_count = 1.0 / config.batch.forecasts.shape[1] as f64;
            for (mean, &sum) in predictions[width..].iter_mut().zip(&sums.forecast_sums) {
                *mean = sum * inverse_expert_count;
            }

            let mut losses = [Vector::zero(); 2];
            objective.loss.score_forecasts(predictions, width, &outcomes, &mut losses);
            let mut costs = losses;
            objective.generator.apply(&mut costs);
            let cost_limit = if is_bayes { MAX_COST_WITHOUT_UNDERFLOW } else { MAX_COST };
            rounds.check_lanes(is_supported & (costs[0].lt(cost_limit) | !has_outcome))?;
            let learner_cost = has_outcome.select(costs[0], 0.0);
            if !is_bayes && config.delay == Some(0) {
                let mix_cost = if config.has_outcome_column() {
                    let mix_cost = self.mix_costs[column_count];
                    let scale = self.mix_costs[0].max(self.mix_costs[1]);
                    let covering_c =
                        RegretEvidence::compute_covering_c(c, costs[0], mix_cost, scale);
                    c = has_outcome.select(covering_c, c);
                    mix_cost
                } else {
                    select_by_index(&self.mix_costs, outcomes)
                };
                totals.evidence.add_round(has_outcome.select(c, 1.0), learner_cost, mix_cost);
            }
            totals.round_count += has_outcome.select(1.0, 0.0);
            totals.learner_cost += learner_cost;
            totals.baseline_cost += has_outcome.select(costs[1], 0.0);

            let prediction_rows = rounds.slice_rows(outputs.predictions, first_output_round, width);
            store_rows(&predictions[..width], prediction_rows);
            let loss_rows = rounds.slice_rows(outputs.losses, first_output_round, 1);
            has_outcome.select(losses[0], f64::NAN).store(loss_rows);
            c.store(rounds.slice_rows(outputs.c, first_output_round, c_width));
            Ok(learner_cost)
        })
    }

    /// Computes the pseudo-prediction and returns the constant c that the prediction attains. A
    /// method with a search replaces the weighted mean in `predictions` by its solution.
    #[inline(always)]
    fn substitute(
        &mut self,
        config: &ScanConfig<S>,
        mixture: &Mixture<S>,
        is_supported: &mut Mask<S>,
    ) -> Vector<S> {
        let ScanConfig { objective, game, eta, bounds, method, .. } = *config;
        let Solver::Search(minimax) = game.get_solver() else { return Vector::splat(1.0) };
        let problem = &objective.build_problem(game, bounds, Reduction::Vertical);
        let column_count = game.count_columns(objective.forecast_width);
        mixture.write_mix_costs(eta, &mut self.mix_costs);
        let psi = ensure_length(&mut self.psi, column_count);
        let (mut min, mut sum) = (Vector::splat(f64::INFINITY), Vector::zero());
        for (psi, &mix_cost) in psi.iter_mut().zip(&self.mix_costs) {
            (*psi, min, sum) = (mix_cost, min.min(mix_cost), sum + mix_cost);
        }
        if objective.has_nonlinear_generator {
            *is_supported = *is_supported
                & !needs_log_space(problem, eta, min)
                & !needs_log_space(problem, eta, sum);
        }
        objective.generator.invert(psi);
        let prediction = &mut self.predictions[..column_count];
        if method.uses_search() {
            self.solver.solve(problem, minimax, method, psi, prediction)
        } else {
            self.solver.compute_required_c(problem, psi, prediction)
        }
    }
}

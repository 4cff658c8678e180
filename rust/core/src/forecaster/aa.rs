//! The Aggregating Algorithm for quasi-sums, one round at a time, and its bound. It needs
//! `ExpertLanes`.

use super::{Bound, Forecaster, RegretEvidence, Requirements, RoundKernel, WeightedAverage};
use crate::loss::{ForecastKind, Objective};
use crate::mixture::PseudoPrediction;
use crate::round::{MinibatchPosition, Round, ScoredPrediction, is_close};
use crate::rule::hedge::{Hedge, compute_activation_penalty};
use crate::simd::{
    Isa, LaneAxis, Reduction, Vector, as_scalars, as_scalars_mut, kernel, ln_sum_exp, reduce_min,
};
use crate::state::{FieldSet, FieldShape, StateSchema, define_fields};
use crate::substitution::{Solver, SubstitutionMethod, SubstitutionProblem, SubstitutionSolver};

/// Above this cost, weights that underflowed to zero may be missing from the Bayes mixture.
pub(crate) const MAX_COST_WITHOUT_UNDERFLOW: f64 = 600.0;
const MAX_REPORTED_C: f64 = 1e100;
/// A pool this far below the largest log density is recomputed from the log weights.
const MAX_LOG_DENSITY_GAP: f64 = 200.0;

#[derive(Clone)]
pub(crate) struct AaParameters {
    pub rule: Hedge,
    pub method: SubstitutionMethod,
}

define_fields! {
    struct Timing {
        /// 1 once an outcome has come for a prediction other than the one that AA would make then.
        has_late_outcome = 0.0,
    }
}

/// The parts of the state buffer, in order.
pub(crate) struct AaFields<'a, S: Isa> {
    pub evidence: &'a mut RegretEvidence<S>,
    pub timing: &'a mut Timing<S>,
    /// The state of a `WeightedAverage` of `Hedge`.
    pub average: &'a mut [Vector<S>],
}

impl<'a, S: Isa> AaFields<'a, S> {
    const AVERAGE_OFFSET: usize = RegretEvidence::<S>::COUNT + Timing::<S>::COUNT;

    #[inline(always)]
    pub fn split_state(state: &'a mut [Vector<S>]) -> Self {
        let (evidence, rest) = state.split_at_mut(RegretEvidence::<S>::COUNT);
        let (timing, average) = rest.split_at_mut(Timing::<S>::COUNT);
        Self { evidence: FieldSet::view_mut(evidence), timing: FieldSet::view_mut(timing), average }
    }
}

pub(super) struct Aa<S: Isa, A> {
    parameters: AaParameters,
    average: WeightedAverage<S, A, Hedge>,
    /// Negative costs leave c·Ψ without meaning, so only the Bayes mixture then has a bound.
    has_negative_costs: bool,
    last_c: f64,
    pseudo_prediction: PseudoPrediction<S>,
    solver: SubstitutionSolver<S>,
    solution: Vec<Vector<S>>,
    /// The last prediction under `SubstitutionMethod::BayesMixture`.
    last_mixture: Vec<f64>,
    scratch: Vec<f64>,
}

impl<S: Isa, A: LaneAxis> Aa<S, A> {
    pub fn new(parameters: AaParameters, objective: &Objective<S>, expert_count: usize) -> Self {
        Self {
            average: WeightedAverage::new(parameters.rule.clone(), false, 0.0, expert_count),
            parameters,
            has_negative_costs: objective.kind == ForecastKind::LogDensity
                && !objective.has_nonlinear_generator,
            last_c: f64::NAN,
            pseudo_prediction: PseudoPrediction::new(),
            solver: SubstitutionSolver::new(),
            solution: Vec::new(),
            last_mixture: Vec::new(),
            scratch: Vec::new(),
        }
    }

    /// Writes the awake experts' negative log weights, and returns the learning rate. If none of them
    /// has a weight, it uses their prior, and if that is zero too, their activations.
    fn write_neg_log_weights(&mut self, average: &[Vector<S>], round: &Round<S, A>) -> f64 {
        kernel!({
            let view = WeightedAverage::<S, A, Hedge>::view_state(average, round.activations.len());
            let (learner, output) =
                (view.learner.broadcast::<A>(), &mut self.pseudo_prediction.neg_log_weights);
            let eta = learner.learning_rate.first();
            output.resize(round.activations.len(), Vector::zero());
            for attempt in 0..3 {
                let mut min = Vector::splat(f64::INFINITY);
                for ((output, expert), &activation) in
                    output.iter_mut().zip(view.experts).zip(round.activations)
                {
                    let neg_log_weight = match attempt {
                        0 => learner.compute_neg_log_weight(expert),
                        1 => expert.neg_log_prior / eta,
                        _ => Vector::zero(),
                    };
                    *output = neg_log_weight + compute_activation_penalty(activation, eta);
                    min = min.min(*output);
                }
                if min.is_finite().any() {
                    break;
                }
            }
            eta
        })
    }

    /// Computes the pseudo-prediction, if the loss has a game.
    fn mix_costs<'a>(
        &mut self,
        average: &[Vector<S>],
        round: &Round<'a, S, A>,
    ) -> Option<SubstitutionProblem<'a, S>> {
        let objective = round.objective;
        let game = objective.loss.get_game()?;
        let eta = self.write_neg_log_weights(average, round);
        let neg_log_weights = &self.pseudo_prediction.neg_log_weights;
        let bounds = game.get_bounds().unwrap_or_else(|| {
            kernel!({
                let (mut low, mut high) =
                    (Vector::splat(f64::INFINITY), Vector::splat(f64::NEG_INFINITY));
                for (&forecast, neg_log_weight) in round.forecasts.iter().zip(neg_log_weights) {
                    let has_weight = neg_log_weight.is_finite();
                    low = has_weight.select(low.min(forecast), low);
                    high = has_weight.select(high.max(forecast), high);
                }
                [low.reduce_min(), high.reduce_max()]
            })
        });
        let problem = objective.build_problem(game, bounds, Reduction::Horizontal);
        self.pseudo_prediction.compute(
            objective,
            &problem,
            round.forecasts,
            round.expert_count,
            eta,
        );
        Some(problem)
    }

    /// Returns the pool's log density from the log weights. Far below the largest density, a weight
    /// that underflows can still determine it.
    #[cold]
    fn pool_densities(&mut self, average: &[Vector<S>], round: &Round<S, A>) -> f64 {
        let eta = self.write_neg_log_weights(average, round);
        kernel!({
            let neg_log_weights = &self.pseudo_prediction.neg_log_weights[..];
            let (min, count) = (reduce_min(neg_log_weights).reduce_min(), neg_log_weights.len());
            let ln_weight_sum = ln_sum_exp(
                Reduction::Horizontal,
                count,
                #[inline(always)]
                |i| (min - neg_log_weights[i]) * eta,
            );
            let ln_pool = ln_sum_exp(
                Reduction::Horizontal,
                count,
                #[inline(always)]
                |i| (min - neg_log_weights[i]).mul_add(eta, round.forecasts[i]),
            );
            (ln_pool - ln_weight_sum).first()
        })
    }

    #[inline(never)]
    fn compute_prediction(
        &mut self,
        average: &[Vector<S>],
        round: &Round<S, A>,
        prediction: &mut [f64],
    ) {
        kernel!({
            let (method, width) = (self.parameters.method, prediction.len());
            let is_bayes = method == SubstitutionMethod::BayesMixture;
            self.last_c = if is_bayes { 1.0 } else { f64::NAN };
            // Until a self-tuned rate has a gap, it is infinite, and Ψ is only the least loss for each
            // outcome. The mean of the leaders is then the better prediction.
            let learner =
                WeightedAverage::<S, A, Hedge>::view_state(average, round.activations.len())
                    .learner;
            let has_finite_rate = self.parameters.rule.learning_rate.is_some()
                || learner.mixability_gap.first() != 0.0;
            let uses_search = method.uses_search() && has_finite_rate;
            if !uses_search {
                self.average.predict_round(average, round, prediction, &mut []);
            }
            if round.objective.kind == ForecastKind::LogDensity
                && prediction[0] < round.stats.max_forecast.first() - MAX_LOG_DENSITY_GAP
            {
                prediction[0] = self.pool_densities(average, round);
            }
            if is_bayes {
                return prediction.clone_into(&mut self.last_mixture);
            }
            let Some(problem) = self.mix_costs(average, round) else { return };
            let psi = &self.pseudo_prediction.psi;
            self.solution.resize(psi.len(), Vector::zero());
            match problem.game.get_solver() {
                Solver::Direct(direct) if uses_search => {
                    direct.substitute(as_scalars(psi), prediction);
                }
                Solver::Direct(_) => {}
                Solver::Search(minimax) if uses_search => {
                    self.last_c = self
                        .solver
                        .solve(&problem, minimax, method, psi, &mut self.solution)
                        .first();
                    prediction.copy_from_slice(&as_scalars(&self.solution)[..width]);
                }
                Solver::Search(_) => {
                    as_scalars_mut(&mut self.solution)[..width].copy_from_slice(prediction);
                    self.last_c =
                        self.solver.compute_required_c(&problem, psi, &self.solution).first();
                }
            }
        });
    }

    /// Predicts the round again, and returns whether the result is the prediction that was issued.
    #[inline(never)]
    fn repeats_prediction(
        &mut self,
        average: &[Vector<S>],
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
    ) -> bool {
        let mut prediction = std::mem::take(&mut self.scratch);
        prediction.resize(round.objective.forecast_width, 0.0);
        self.compute_prediction(average, round, &mut prediction);
        let layout = round.objective.layout;
        let repeats = prediction
            .iter()
            .enumerate()
            .all(|(index, &entry)| is_close(entry, scored.get_entry(layout, index)));
        self.scratch = prediction;
        repeats
    }

    /// Records how the cost compares with the mix cost. The scratch buffers must hold the prediction
    /// of this round, unless an outcome has been late.
    #[inline(always)]
    fn record_evidence(
        &mut self,
        fields: &mut AaFields<S>,
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
    ) {
        let (objective, cost) = (round.objective, A::broadcast(scored.cost));
        let (evidence, is_late) =
            (&mut *fields.evidence, fields.timing.has_late_outcome.first() != 0.0);
        let is_bayes = self.parameters.method == SubstitutionMethod::BayesMixture;
        let has_classes = objective.kind == ForecastKind::Probabilities;
        let outcome_index = if has_classes { scored.outcome.first() as usize } else { 0 };
        if cost.first() == f64::INFINITY {
            evidence.slack = cost;
        } else if is_bayes && has_classes && cost.first() > MAX_COST_WITHOUT_UNDERFLOW {
            self.write_neg_log_weights(fields.average, round);
            let mix_cost = self.pseudo_prediction.compute_outcome_mix_cost(
                objective,
                scored.expert_costs,
                1.0,
            );
            evidence.add_round(1.0.into(), cost, mix_cost.into());
        } else if is_bayes && !is_late {
            // The issued prediction may be the mixture after rounding; the difference is slack.
            let (exact, issued) = (
                self.last_mixture[outcome_index],
                scored.get_entry(objective.layout, outcome_index),
            );
            if issued < exact {
                evidence.slack +=
                    if has_classes { (exact - issued) / issued } else { exact - issued };
            }
        } else if has_classes && !is_late {
            let mix_cost = as_scalars(&self.pseudo_prediction.mix_costs)[outcome_index];
            evidence.add_round(self.last_c.into(), cost, mix_cost.into());
        } else if !self.has_negative_costs && !is_late {
            let eta = self.write_neg_log_weights(fields.average, round);
            let mix_cost = self
                .pseudo_prediction
                .compute_outcome_mix_cost(objective, scored.expert_costs, eta)
                .into();
            let mut cost_scale = Vector::zero();
            for &cost in scored.expert_costs.iter().chain(&self.pseudo_prediction.mix_costs) {
                cost_scale = cost.is_finite().select(cost_scale.max(cost), cost_scale);
            }
            let c = RegretEvidence::compute_covering_c(
                self.last_c.into(),
                cost,
                mix_cost,
                A::reduce_max(cost_scale),
            );
            self.last_c = c.first();
            evidence.add_round(c, cost, mix_cost);
        }
    }

    /// Returns −(1/η) ln Σ π·exp(−η·cumulative cost). The weights must be relative to the leader, as
    /// they are after `refresh_weights`.
    fn compute_potential(average: &[Vector<S>], vector_count: usize) -> f64 {
        let view = WeightedAverage::<S, A, Hedge>::view_state(average, vector_count);
        view.learner.min_cumulative_cost.first()
            - view.header.weight_sum.first().ln() / view.learner.learning_rate.first()
    }
}

impl<S: Isa, A: LaneAxis> Forecaster<S, A> for Aa<S, A> {
    fn get_requirements(&self) -> Requirements {
        self.average.get_requirements()
    }

    fn get_state_length(&self, vector_count: usize) -> usize {
        AaFields::<S>::AVERAGE_OFFSET + self.average.get_state_length(vector_count)
    }

    fn describe_state(&self, prefix: &str, schema: &mut StateSchema<A>) {
        schema.add_fields(prefix, FieldShape::PerLearner, RegretEvidence::<S>::FIELDS);
        schema.add_fields(prefix, FieldShape::PerLearner, Timing::<S>::FIELDS);
        self.average.describe_state(prefix, schema);
    }

    fn initialize_experts(
        &mut self,
        state: &mut [Vector<S>],
        prior: &[Vector<S>],
        is_new: &[Vector<S>],
    ) {
        let (average, vector_count) = (AaFields::split_state(state).average, prior.len());
        // The bound rests on the potential, so new experts must leave that unchanged.
        let has_weights = WeightedAverage::<S, A, Hedge>::view_state(average, vector_count)
            .header
            .weight_sum
            .first()
            > 0.0;
        let old_potential = has_weights.then(|| {
            self.average.refresh_weights(average);
            Self::compute_potential(average, vector_count)
        });
        self.average.initialize_experts(average, prior, is_new);
        if let Some(old_potential) = old_potential.filter(|potential| potential.is_finite()) {
            let difference = old_potential - Self::compute_potential(average, vector_count);
            WeightedAverage::<S, A, Hedge>::view_state_mut(average, vector_count)
                .learner
                .min_cumulative_cost += difference;
        }
    }

    fn write_weights(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        weights: &mut [Vector<S>],
    ) {
        self.average.write_weights(&state[AaFields::<S>::AVERAGE_OFFSET..], activations, weights);
    }

    /// The sum of the Ψ(outcome) is the potential, which is at most any expert's cumulative cost plus
    /// ln(1/π)/η.
    fn compute_bound(&self, state: &[Vector<S>], first_expert_bound: Option<f64>) -> Option<Bound> {
        let AaParameters { rule, method } = &self.parameters;
        let (evidence, timing) =
            (RegretEvidence::view(state), Timing::view(&state[RegretEvidence::<S>::COUNT..]));
        let vector_count = A::count_vectors(self.average.expert_count);
        let view = WeightedAverage::<S, A, Hedge>::view_state(
            &state[AaFields::<S>::AVERAGE_OFFSET..],
            vector_count,
        );
        let (mut c, mut slack) = (evidence.max_c.first(), evidence.slack.first());
        if rule.learning_rate.is_none() {
            (c, slack) =
                (1.0, if slack.is_finite() { view.learner.mixability_gap.first() } else { slack });
        } else if timing.has_late_outcome.first() != 0.0
            || (self.has_negative_costs && *method != SubstitutionMethod::BayesMixture)
        {
            return None;
        }
        let eta = view.learner.learning_rate.first();
        let potential_bound = match first_expert_bound {
            Some(cost) => cost + view.experts[0].neg_log_prior.first() / eta,
            None if view.header.ln_expert_count.first() == 0.0 => 0.0,
            None => kernel!({
                let mut min = Vector::splat(f64::INFINITY);
                for expert in view.experts {
                    min = min.min(view.learner.compute_neg_log_weight(expert));
                }
                view.learner.min_cumulative_cost.first() + min.reduce_min()
            }),
        };
        // The prior's logarithm is rounded, and so is the potential in each fixed-share step.
        let share_step_count =
            if rule.has_share() { view.learner.round_count.first() } else { 0.0 };
        let potential_bound =
            potential_bound + (1.0 + 2000.0 * share_step_count) * f64::EPSILON / eta;
        Some(Bound { c, total: if c.is_finite() { c * potential_bound + slack } else { c } })
    }

    fn get_aa_parameters(&self) -> Option<&AaParameters> {
        Some(&self.parameters)
    }

    fn get_last_c(&self) -> f64 {
        // While a self-tuned rate is infinite, no finite constant holds.
        if self.last_c > MAX_REPORTED_C { f64::INFINITY } else { self.last_c }
    }

    fn compute_pseudo_prediction(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
    ) -> Option<Vec<f64>> {
        let game = self.mix_costs(&state[AaFields::<S>::AVERAGE_OFFSET..], round)?.game;
        let column_count = game.count_columns(round.objective.forecast_width);
        matches!(game.get_solver(), Solver::Search(_))
            .then(|| as_scalars(&self.pseudo_prediction.psi)[..column_count].into())
    }
}

impl<S: Isa, A: LaneAxis> RoundKernel<S, A> for Aa<S, A> {
    const HAS_BLOCK_LOOP: bool = false;

    #[inline(always)]
    fn predict_round(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        prediction: &mut [f64],
        _member_predictions: &mut [f64],
    ) {
        self.compute_prediction(&state[AaFields::<S>::AVERAGE_OFFSET..], round, prediction);
    }

    #[inline(always)]
    fn update_state(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
        _member_predictions: &[f64],
    ) {
        let mut fields = AaFields::split_state(state);
        let was_late = fields.timing.has_late_outcome.first() != 0.0;
        // A minibatch's rounds share their weights, so their mix costs do not sum to the potential.
        if scored.minibatch_position != MinibatchPosition::Only
            || (!scored.is_current
                && !was_late
                && !self.repeats_prediction(fields.average, round, scored))
        {
            fields.timing.has_late_outcome = Vector::splat(1.0);
        }
        self.record_evidence(&mut fields, round, scored);
        if self.average.apply_round(fields.average, round, scored).any() {
            // Every expert with a weight is charged the learner's cost, as if it had been asleep.
            let view = WeightedAverage::<S, A, Hedge>::view_state_mut(
                fields.average,
                round.activations.len(),
            );
            view.learner.min_cumulative_cost += scored.cost;
            if scored.minibatch_position != MinibatchPosition::Only {
                // The other rounds' costs are not known here.
                fields.evidence.slack = Vector::splat(f64::INFINITY);
            }
        }
    }
}

//! Ridge regression on point forecasts, shrunk towards the prior. It needs `ExpertLanes`.
//!
//! Rounds are rotated into triangular factors and never squared, so large and nearly equal forecasts
//! lose no accuracy. A sleeping expert's forecast is imputed as the prior mean of the others'.

use super::{Forecaster, Requirements, RoundKernel};
use crate::round::{Round, ScoredPrediction};
use crate::rule::CostLimits;
use crate::simd::{Isa, LANES, LaneAxis, Vector, as_scalars, as_scalars_mut, kernel};
use crate::state::{Field, FieldSet, FieldShape, StateSchema, define_fields};

/// The state grows with the square of the expert count, and retuning with the cube.
pub(super) const MAX_EXPERT_COUNT: usize = 1000;

define_fields! {
    struct Learner {
        /// Zero while a self-tuned penalty has seen no error.
        penalty = 0.0,
        round_count = 0.0,
        cumulative_cost = 0.0,
    }
}

/// An upper triangular R with RᵀR = Σ x·xᵀ, and the outcomes under the same rotations.
struct Factor<'a> {
    /// By rows, each as long as `rotated_outcomes`, which includes padding.
    matrix: &'a mut [f64],
    rotated_outcomes: &'a mut [f64],
}

impl Factor<'_> {
    /// Adds an observation by Givens rotations, which overwrite `row`.
    #[inline(always)]
    fn add_row(&mut self, row: &mut [f64], mut outcome: f64) {
        for (i, own) in self.matrix.chunks_exact_mut(self.rotated_outcomes.len()).enumerate() {
            let norm = (own[i] * own[i] + row[i] * row[i]).sqrt();
            if row[i] != 0.0 && norm > 0.0 {
                let (cos, sin) = (own[i] / norm, row[i] / norm);
                let pairs = own[i..].iter_mut().zip(&mut row[i..]);
                let rotate = |a: &mut f64, b: &mut f64| {
                    (*a, *b) = (cos * *a + sin * *b, cos * *b - sin * *a);
                };
                pairs.for_each(|(a, b)| rotate(a, b));
                rotate(&mut self.rotated_outcomes[i], &mut outcome);
            }
        }
    }
}

/// The parts of the state buffer, in order.
struct RidgeFields<'a, S: Isa> {
    learner: &'a mut Learner<S>,
    prior: &'a mut [f64],
    coefficients: &'a mut [f64],
    data: Factor<'a>,
    /// The data and the penalty's rows.
    penalized: Factor<'a>,
}

impl<'a, S: Isa> RidgeFields<'a, S> {
    #[inline(always)]
    fn split_state(state: &'a mut [Vector<S>], expert_count: usize) -> Self {
        let (learner, rest) = state.split_at_mut(Learner::<S>::COUNT);
        let (mut rest, row_length) = (as_scalars_mut(rest), expert_count.next_multiple_of(LANES));
        let mut take_rows = |row_count: usize| {
            rest.split_off_mut(..row_count * row_length).expect("the schema has these rows")
        };
        Self {
            learner: Learner::view_mut(learner),
            prior: take_rows(1),
            coefficients: take_rows(1),
            data: Factor { matrix: take_rows(expert_count), rotated_outcomes: take_rows(1) },
            penalized: Factor { matrix: take_rows(expert_count), rotated_outcomes: take_rows(1) },
        }
    }

    /// Rebuilds `penalized` from `data`. `row` is scratch with one entry per expert.
    #[inline(never)]
    fn apply_penalty(&mut self, row: &mut [f64]) {
        kernel!({
            self.penalized.matrix.copy_from_slice(self.data.matrix);
            self.penalized.rotated_outcomes.copy_from_slice(self.data.rotated_outcomes);
            let root = self.learner.penalty.first().sqrt();
            for expert in 0..row.len() {
                row.fill(0.0);
                row[expert] = root;
                self.penalized.add_row(row, root * self.prior[expert]);
            }
        });
    }

    fn solve_coefficients(&mut self, expert_count: usize) {
        self.coefficients.copy_from_slice(self.prior);
        for (i, row) in self.penalized.matrix.chunks_exact(self.prior.len()).enumerate().rev() {
            if self.learner.penalty.first() > 0.0 && row[i] > 0.0 {
                let solved = compute_dot(&row[i + 1..expert_count], &self.coefficients[i + 1..]);
                self.coefficients[i] = (self.penalized.rotated_outcomes[i] - solved) / row[i];
            }
        }
    }
}

fn compute_dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Returns the weights with which a sleeping expert's forecast is imputed.
fn compute_imputation_weights(prior: &[f64], activations: &[f64]) -> impl Iterator<Item = f64> {
    let prior_sum = compute_dot(prior, activations);
    let activation_sum: f64 = if prior_sum > 0.0 { 0.0 } else { activations.iter().sum() };
    prior.iter().zip(activations).map(move |(prior, activation)| {
        if prior_sum > 0.0 { prior * activation / prior_sum } else { activation / activation_sum }
    })
}

/// Returns the prior and the coefficients.
fn get_prior_and_coefficients<S: Isa>(
    state: &[Vector<S>],
    vector_count: usize,
) -> (&[f64], &[f64]) {
    as_scalars(&state[Learner::<S>::COUNT..][..2 * vector_count]).split_at(vector_count * LANES)
}

pub(super) struct Ridge {
    /// `None` tunes itself.
    penalty: Option<f64>,
    /// One entry per expert.
    row: Vec<f64>,
}

impl Ridge {
    pub fn new(penalty: Option<f64>, expert_count: usize) -> Self {
        Self { penalty, row: vec![0.0; expert_count] }
    }

    fn load_row<S: Isa, A>(&mut self, prior: &[f64], round: &Round<S, A>) {
        let (forecasts, activations) = (as_scalars(round.forecasts), as_scalars(round.activations));
        let imputed: f64 = if round.all_awake {
            0.0
        } else {
            compute_imputation_weights(prior, activations)
                .zip(forecasts)
                .map(|(weight, forecast)| weight * forecast)
                .sum()
        };
        for (((entry, forecast), activation), &prior) in
            self.row.iter_mut().zip(forecasts).zip(activations).zip(prior)
        {
            *entry = if prior > 0.0 {
                activation * forecast + (1.0 - activation) * imputed
            } else {
                0.0
            };
        }
    }
}

impl<S: Isa, A: LaneAxis> Forecaster<S, A> for Ridge {
    fn get_requirements(&self) -> Requirements {
        Requirements {
            cost_limits: CostLimits::DEFAULT,
            needs_gradient: false,
            needs_expert_costs: false,
        }
    }

    fn get_state_length(&self, vector_count: usize) -> usize {
        Learner::<S>::COUNT + vector_count * (4 + 2 * self.row.len())
    }

    fn describe_state(&self, prefix: &str, schema: &mut StateSchema<A>) {
        let (vector, matrix) =
            (FieldShape::PerExpert(self.row.len()), FieldShape::ExpertMatrix(self.row.len()));
        schema.add_fields(prefix, FieldShape::PerLearner, Learner::<S>::FIELDS);
        for (name, shape) in [
            ("prior", vector),
            ("coefficient", vector),
            ("data_factor", matrix),
            ("data_rotated_outcome", vector),
            ("penalized_factor", matrix),
            ("penalized_rotated_outcome", vector),
        ] {
            schema.add_fields(prefix, shape, &[Field { name, initial_value: 0.0 }]);
        }
    }

    fn initialize_state(&mut self, state: &mut [Vector<S>]) {
        Learner::view_mut(state).penalty = self.penalty.unwrap_or(0.0).into();
    }

    /// A new expert's past forecasts are imputed like those of a sleeping one.
    fn initialize_experts(
        &mut self,
        state: &mut [Vector<S>],
        prior: &[Vector<S>],
        is_new: &[Vector<S>],
    ) {
        let (prior, is_new, expert_count) = (as_scalars(prior), as_scalars(is_new), self.row.len());
        let mut fields = RidgeFields::split_state(state, expert_count);
        let (mut old_rows, old_outcomes) =
            (fields.data.matrix.to_vec(), fields.data.rotated_outcomes.to_vec());
        fields.data.matrix.fill(0.0);
        fields.data.rotated_outcomes.fill(0.0);
        for (row, outcome) in old_rows.chunks_exact_mut(prior.len()).zip(old_outcomes) {
            let imputed = compute_dot(row, fields.prior);
            for expert in
                (0..expert_count).filter(|&expert| is_new[expert] > 0.0 && prior[expert] > 0.0)
            {
                row[expert] = imputed;
            }
            fields.data.add_row(row, outcome);
        }
        fields.prior.copy_from_slice(prior);
        fields.apply_penalty(&mut self.row);
        fields.solve_coefficients(expert_count);
    }

    fn write_weights(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        weights: &mut [Vector<S>],
    ) {
        let (prior, coefficients) = get_prior_and_coefficients(state, activations.len());
        let activations = as_scalars(activations);
        let pairs = coefficients.iter().zip(activations);
        let sleeping_sum: f64 =
            pairs.clone().map(|(coefficient, activation)| coefficient * (1.0 - activation)).sum();
        let terms = pairs.zip(compute_imputation_weights(prior, activations));
        for (weight, ((coefficient, activation), imputation_weight)) in
            as_scalars_mut(weights).iter_mut().zip(terms)
        {
            *weight = coefficient * activation + sleeping_sum * imputation_weight;
        }
    }
}

impl<S: Isa, A: LaneAxis> RoundKernel<S, A> for Ridge {
    const HAS_BLOCK_LOOP: bool = false;

    #[inline(always)]
    fn predict_round(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        prediction: &mut [f64],
        _member_predictions: &mut [f64],
    ) {
        let (prior, coefficients) = get_prior_and_coefficients(state, round.activations.len());
        prediction[0] = if prior.iter().all(|&prior| prior == 0.0) {
            round.compute_point_baseline().first()
        } else {
            self.load_row(prior, round);
            compute_dot(&self.row, coefficients)
        };
    }

    #[inline(always)]
    fn update_state(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
        _member_predictions: &[f64],
    ) {
        let mut fields = RidgeFields::split_state(state, self.row.len());
        self.load_row(fields.prior, round);
        fields.data.add_row(&mut self.row, scored.outcome.first());
        let learner = &mut *fields.learner;
        learner.round_count += 1.0;
        learner.cumulative_cost += scored.cost;
        let is_tuning_round = learner.penalty.first() == 0.0
            || (learner.round_count.first() as u64).is_power_of_two();
        if self.penalty.is_none() && is_tuning_round {
            // The posterior mean, if the noise is the learner's error and the weights vary by 1/√N.
            let joined_count = fields.prior.iter().filter(|&&prior| prior > 0.0).count();
            learner.penalty = learner.cumulative_cost * joined_count as f64 / learner.round_count;
            fields.apply_penalty(&mut self.row);
        } else {
            self.load_row(fields.prior, round);
            fields.penalized.add_row(&mut self.row, scored.outcome.first());
        }
        fields.solve_coefficients(self.row.len());
    }
}

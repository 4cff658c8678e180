//! The learned coefficients of the logarithmic pool, for experts that sleep and join.
//!
//! A sleeping expert's terms are the prior-weighted mean of the awake experts' terms.

use super::ClassPoolSpec;
use super::covariance::Covariance;
use crate::round::MinibatchPosition;
use crate::simd::{
    ExpertLanes, Isa, LANES, LaneAxis, Vector, as_scalars, as_scalars_mut, ensure_length, kernel,
};
use crate::state::{FieldSet, FieldShape, StateSchema, define_fields};

/// Once more experts have joined, each coefficient has its own rate and there is no covariance.
const MAX_SECOND_ORDER_EXPERT_COUNT: usize = 32;

define_fields! {
    struct Header {
        /// The experts with a positive prior that have joined.
        joined_count = 0.0,
    }
}

define_fields! {
    struct Expert {
        prior = 0.0,
        exponent = 0.0,
        slope = 0.0,
        exponent_gradient_square_sum = 0.0,
        slope_gradient_square_sum = 0.0,
        /// From 1 in the order of joining, or 0 before. It locates the expert in the covariance, so
        /// that columns that have not joined change no result.
        join_rank = 0.0,
    }
}

/// One value per expert for each kind of term.
pub(super) struct TermValues<S: Isa> {
    pub exponents: Vec<Vector<S>>,
    pub slopes: Vec<Vector<S>>,
}

impl<S: Isa> Default for TermValues<S> {
    fn default() -> Self {
        Self { exponents: Vec::new(), slopes: Vec::new() }
    }
}

impl<S: Isa> TermValues<S> {
    #[inline(always)]
    fn add_values(&mut self, other: &Self) {
        for (sums, values) in
            [(&mut self.exponents, &other.exponents), (&mut self.slopes, &other.slopes)]
        {
            for (sum, &value) in ensure_length(sums, values.len()).iter_mut().zip(values) {
                *sum += value;
            }
        }
    }
}

/// The state holds a `Header`, the `Expert` fields and the covariance.
pub(super) struct Coefficients<S: Isa> {
    expert_count: usize,
    /// Of an exponent and of a slope, divided by the prior.
    initial_variances: [f64; 2],
    /// The coefficients of one expert: 1, or 2 with slopes.
    term_count: usize,
    covariance: Covariance<S>,
    /// The weights of the mean that replaces a sleeping expert.
    imputation_weights: Vec<Vector<S>>,
    /// The sums over the rounds of an incomplete minibatch. Otherwise they are empty.
    minibatch_gradients: TermValues<S>,
}

impl<S: Isa> Coefficients<S> {
    pub fn new(spec: &ClassPoolSpec, expert_count: usize) -> Self {
        let term_count = if spec.slope_variance > 0.0 { 2 } else { 1 };
        Self {
            expert_count,
            initial_variances: [spec.exponent_variance, spec.slope_variance],
            term_count,
            covariance: Covariance::new(
                term_count * expert_count.min(MAX_SECOND_ORDER_EXPERT_COUNT),
            ),
            imputation_weights: Vec::new(),
            minibatch_gradients: TermValues::default(),
        }
    }

    #[inline(always)]
    pub fn has_slopes(&self) -> bool {
        self.term_count == 2
    }

    #[inline(always)]
    fn count_vectors(&self) -> usize {
        ExpertLanes::count_vectors(self.expert_count)
    }

    pub fn get_state_length(&self) -> usize {
        Header::<S>::COUNT
            + self.count_vectors() * Expert::<S>::COUNT
            + self.covariance.get_state_length()
    }

    pub fn describe_state<A: LaneAxis>(&self, prefix: &str, schema: &mut StateSchema<A>) {
        schema.add_fields(prefix, FieldShape::PerLearner, Header::<S>::FIELDS);
        schema.add_fields(prefix, FieldShape::PerExpert(self.expert_count), Expert::<S>::FIELDS);
        self.covariance.describe_state(prefix, schema);
    }

    #[inline(always)]
    fn view_experts<'a>(&self, state: &'a [Vector<S>]) -> &'a [Expert<S>] {
        FieldSet::view_all(&state[Header::<S>::COUNT..], self.count_vectors())
    }

    #[inline(always)]
    fn split_state<'a>(
        &self,
        state: &'a mut [Vector<S>],
    ) -> (&'a mut Header<S>, &'a mut [Expert<S>], &'a mut [Vector<S>]) {
        let (header, rest) = state.split_at_mut(Header::<S>::COUNT);
        let (experts, matrix) = rest.split_at_mut(self.count_vectors() * Expert::<S>::COUNT);
        (Header::view_mut(header), FieldSet::view_all_mut(experts, self.count_vectors()), matrix)
    }

    /// Adopts `prior`. A new expert takes its prior share of the sum of the exponents, and of the
    /// sum of the slopes.
    #[cold]
    #[inline(never)]
    pub fn add_experts(&mut self, state: &mut [Vector<S>], prior: &[Vector<S>]) {
        kernel!({
            let (header, experts, matrix) = self.split_state(state);
            let mut joined_count = header.joined_count.first();
            let [mut exponent_sum, mut slope_sum, mut new_prior_sum] = [Vector::<S>::zero(); 3];
            for (expert, &prior) in experts.iter().zip(prior) {
                exponent_sum += expert.exponent;
                slope_sum += expert.slope;
                new_prior_sum += expert.join_rank.eq(0.0).select(prior, 0.0);
            }
            let exponent_sum = if joined_count == 0.0 { 1.0 } else { exponent_sum.sum() };
            let (slope_sum, old_share) = (slope_sum.sum(), (1.0 - new_prior_sum.sum()).max(0.0));
            for entries in matrix.iter_mut() {
                *entries *= old_share;
            }
            for (expert, &prior) in experts.iter_mut().zip(prior) {
                let is_new = expert.join_rank.eq(0.0) & prior.gt(0.0);
                expert.prior = prior;
                expert.exponent = is_new.select(prior * exponent_sum, expert.exponent * old_share);
                expert.slope = is_new.select(prior * slope_sum, expert.slope * old_share);
                let (mut ranks, lane_bits) = (expert.join_rank.lanes(), is_new.to_bits());
                for lane in (0..LANES).filter(|lane| lane_bits >> lane & 1 == 1) {
                    let first_index = joined_count as usize * self.term_count;
                    for term in 0..self.term_count {
                        let variance = self.initial_variances[term] * prior.lanes()[lane];
                        self.covariance.set_variance(matrix, first_index + term, variance);
                    }
                    joined_count += 1.0;
                    ranks[lane] = joined_count;
                }
                expert.join_rank = Vector::new(ranks);
            }
            header.joined_count = joined_count.into();
        });
    }

    /// Writes the normalized prior of the awake experts, or their activations if it is zero.
    #[inline(never)]
    fn write_imputation_weights(&mut self, state: &[Vector<S>], activations: &[Vector<S>]) {
        kernel!({
            let experts = self.view_experts(state);
            let weights = ensure_length(&mut self.imputation_weights, experts.len());
            let [mut prior_sum, mut activation_sum] = [Vector::<S>::zero(); 2];
            for ((weight, expert), &activation) in weights.iter_mut().zip(experts).zip(activations)
            {
                *weight = expert.prior * activation;
                prior_sum += *weight;
                activation_sum += activation;
            }
            let (prior_sum, activation_sum) = (prior_sum.sum(), activation_sum.sum());
            for (weight, &activation) in weights.iter_mut().zip(activations) {
                *weight =
                    if prior_sum > 0.0 { *weight / prior_sum } else { activation / activation_sum };
            }
        });
    }

    /// Writes the coefficients of a round: the awake experts share those of the sleeping ones.
    #[inline(always)]
    pub fn write_round_coefficients(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        all_awake: bool,
        output: &mut TermValues<S>,
    ) {
        let experts = self.view_experts(state);
        let exponents = ensure_length(&mut output.exponents, experts.len());
        let slopes = ensure_length(&mut output.slopes, experts.len());
        for (index, expert) in experts.iter().enumerate() {
            (exponents[index], slopes[index]) = (expert.exponent, expert.slope);
        }
        if all_awake {
            return;
        }
        self.write_imputation_weights(state, activations);
        // Until an expert with a positive prior joins, the pool is the geometric mean.
        let unassigned_exponent = f64::from(Header::view(state).joined_count.first() == 0.0);
        for (values, unassigned) in [(exponents, unassigned_exponent), (slopes, 0.0)] {
            let mut asleep_sum = Vector::<S>::zero();
            for (value, &activation) in values.iter().zip(activations) {
                asleep_sum = value.mul_add(1.0 - activation, asleep_sum);
            }
            let asleep_sum = asleep_sum.sum() + unassigned;
            for (index, value) in values.iter_mut().enumerate() {
                *value =
                    self.imputation_weights[index].mul_add(asleep_sum, *value * activations[index]);
            }
        }
    }

    /// Writes each expert's share of the positive influences. An influence is how far the expert's
    /// terms move a logit as its probability goes from 0 to 1, divided by `log_range`, which is how
    /// far its logarithm moves.
    #[inline(never)]
    pub fn write_weights(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        log_range: f64,
        scratch: &mut TermValues<S>,
        weights: &mut [Vector<S>],
    ) {
        kernel!({
            self.write_round_coefficients(state, activations, false, scratch);
            let mut weight_sum = Vector::<S>::zero();
            for (index, weight) in weights.iter_mut().enumerate() {
                let influence =
                    scratch.slopes[index].mul_add(1.0 / log_range, scratch.exponents[index]);
                *weight = influence.max(self.imputation_weights[index] * f64::EPSILON);
                weight_sum += *weight;
            }
            let weight_sum = weight_sum.sum();
            for weight in weights.iter_mut() {
                *weight = *weight / weight_sum;
            }
        });
    }

    /// Takes one step along `gradients`, which are those of ln q(outcome) with respect to the
    /// round's coefficients. `complement` is 1 − q(outcome).
    #[inline(always)]
    pub fn apply_gradients(
        &mut self,
        state: &mut [Vector<S>],
        activations: &[Vector<S>],
        all_awake: bool,
        complement: f64,
        gradients: &mut TermValues<S>,
        position: MinibatchPosition,
    ) {
        if !all_awake {
            self.write_imputation_weights(state, activations);
            for values in [&mut gradients.exponents, &mut gradients.slopes] {
                let mean = ExpertLanes::dot(values, &self.imputation_weights);
                for (value, &activation) in values.iter_mut().zip(activations) {
                    *value = value.mul_add(activation, mean * (1.0 - activation));
                }
            }
        }
        let (header, experts, matrix) = self.split_state(state);
        let joined_count = header.joined_count.first() as usize;
        let is_diagonal = joined_count > MAX_SECOND_ORDER_EXPERT_COUNT;
        // The limits on this count and on the ranks matter only for a corrupt state.
        let used_count = joined_count.min(self.expert_count) * self.term_count;
        if !is_diagonal {
            self.load_ordered_gradients(experts, used_count, gradients);
            self.covariance.add_curvature(matrix, used_count, complement);
        }
        if position != MinibatchPosition::Only {
            self.minibatch_gradients.add_values(gradients);
            if position == MinibatchPosition::BeforeLast {
                return;
            }
            *gradients = std::mem::take(&mut self.minibatch_gradients);
            if !is_diagonal {
                self.load_ordered_gradients(experts, used_count, gradients);
                self.covariance.multiply_gradients(matrix, used_count);
            }
        }
        for (index, expert) in experts.iter_mut().enumerate() {
            let has_joined = expert.join_rank.gt(0.0);
            let exponent_gradient = has_joined.select(gradients.exponents[index], 0.0);
            let slope_gradient = has_joined.select(gradients.slopes[index], 0.0);
            expert.exponent_gradient_square_sum += exponent_gradient * exponent_gradient;
            expert.slope_gradient_square_sum += slope_gradient * slope_gradient;
            if is_diagonal {
                let [exponent_variance, slope_variance] = self.initial_variances;
                expert.exponent += compute_diagonal_step(
                    exponent_gradient,
                    expert.exponent_gradient_square_sum,
                    exponent_variance,
                ) * expert.prior;
                expert.slope += compute_diagonal_step(
                    slope_gradient,
                    expert.slope_gradient_square_sum,
                    slope_variance,
                ) * expert.prior;
            }
        }
        if !is_diagonal {
            self.apply_newton_step(experts, used_count);
        }
    }

    /// Returns a function from a `join_rank` to the expert's first row of the covariance.
    #[inline(always)]
    fn get_row_locator(&self, used_count: usize) -> impl Fn(f64) -> Option<usize> + use<S> {
        let term_count = self.term_count;
        move |rank| {
            ((rank - 1.0) as i32 as usize).checked_mul(term_count).filter(|&row| row < used_count)
        }
    }

    #[inline(always)]
    fn load_ordered_gradients(
        &mut self,
        experts: &[Expert<S>],
        used_count: usize,
        gradients: &TermValues<S>,
    ) {
        let (term_count, get_first_index) = (self.term_count, self.get_row_locator(used_count));
        let ordered_gradients = self.covariance.reset_gradients();
        for index in 0..self.expert_count {
            let ranks = std::slice::from_ref(&experts[index / LANES].join_rank);
            if let Some(first_index) = get_first_index(as_scalars(ranks)[index % LANES]) {
                ordered_gradients[first_index] = as_scalars(&gradients.exponents)[index];
                if term_count == 2 {
                    ordered_gradients[first_index + 1] = as_scalars(&gradients.slopes)[index];
                }
            }
        }
    }

    #[inline(always)]
    fn apply_newton_step(&self, experts: &mut [Expert<S>], used_count: usize) {
        let (term_count, get_first_index) = (self.term_count, self.get_row_locator(used_count));
        let steps = self.covariance.get_steps();
        for index in 0..self.expert_count {
            let Expert { exponent, slope, join_rank, .. } = &mut experts[index / LANES];
            let (ranks, lane) = (std::slice::from_ref(&*join_rank), index % LANES);
            if let Some(first_index) = get_first_index(as_scalars(ranks)[lane]) {
                as_scalars_mut(std::slice::from_mut(exponent))[lane] += steps[first_index];
                if term_count == 2 {
                    as_scalars_mut(std::slice::from_mut(slope))[lane] += steps[first_index + 1];
                }
            }
        }
    }
}

/// The adaptive gradient step, per unit of prior.
#[inline(always)]
fn compute_diagonal_step<S: Isa>(
    gradient: Vector<S>,
    square_sum: Vector<S>,
    variance: f64,
) -> Vector<S> {
    gradient * variance / square_sum.mul_add(variance, 0.5).sqrt()
}

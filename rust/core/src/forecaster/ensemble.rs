//! Up to eight member forecasters over the experts, and a top forecaster over the members.
//!
//! The state holds the top's state and then each member's. The member predictions hold one
//! prediction per member, followed by each member's own member predictions.

use std::ops::Range;

use super::members::{MemberVisitor, Members};
use super::{Bound, Forecaster, Requirements, RoundKernel};
use crate::loss::{ForecastKind, Objective, ROUNDING_TOLERANCE};
use crate::round::{PredictionScores, Round, RoundBuffer, ScoredPrediction};
use crate::simd::{Isa, LANES, LaneAxis, Mask, Vector, kernel};
use crate::state::StateSchema;

pub(super) const MAX_MEMBER_COUNT: usize = LANES;

pub(super) struct Ensemble<S: Isa, A, Top, M> {
    top: Top,
    members: M,
    member_prior: Vec<f64>,
    expert_count: usize,
    /// The members' predictions, as the forecasts of the top's round.
    member_buffer: RoundBuffer<S, A>,
    member_scores: PredictionScores<S>,
    member_costs: [Vector<S>; MAX_MEMBER_COUNT],
}

impl<S: Isa, A: LaneAxis, Top: RoundKernel<S, A>, M: Members<S, A>> Ensemble<S, A, Top, M> {
    pub fn new(
        top: Top,
        members: M,
        member_prior: &[f64],
        objective: &Objective<S>,
        expert_count: usize,
    ) -> Self {
        let mut member_buffer = RoundBuffer::new(member_prior.len());
        member_buffer.allocate_arrays(objective.layout);
        Self {
            top,
            members,
            member_prior: member_prior.to_vec(),
            expert_count,
            member_buffer,
            member_scores: PredictionScores::new(objective.layout, member_prior.len()),
            member_costs: [Vector::zero(); MAX_MEMBER_COUNT],
        }
    }

    #[inline(always)]
    fn get_top_state_length(&self) -> usize {
        self.top.get_state_length(A::count_vectors(self.members.count_members()))
    }

    /// Returns the range of each member's state.
    fn list_state_ranges(&self) -> Vec<Range<usize>> {
        let (mut end, vector_count) =
            (self.get_top_state_length(), A::count_vectors(self.expert_count));
        let take_range = |index| {
            let start = end;
            end += self.members.get_member(index).get_state_length(vector_count);
            start..end
        };
        (0..self.members.count_members()).map(take_range).collect()
    }

    /// Combines the experts under the members' summed weights. The members' quantiles do not
    /// determine their mixtures, so a linear pool of those would be approximate.
    #[inline(never)]
    fn pool_experts(&mut self, state: &[Vector<S>], round: &Round<S, A>, prediction: &mut [f64]) {
        let mut weights = round.activations.to_vec();
        self.write_weights(state, round.activations, &mut weights);
        kernel!({ round.compute_weighted_mean(&weights, 1.0.into(), prediction) });
    }

    /// Loads one prediction per member into `member_buffer`.
    #[inline(always)]
    fn load_member_round(&mut self, round: &Round<S, A>, predictions: &[f64]) {
        let (buffer, member_count) = (&mut self.member_buffer, self.members.count_members());
        if !round.has_points() {
            round.objective.layout.pack_forecasts(predictions, member_count, &mut buffer.forecasts);
            return buffer.precompute_combination(round.objective);
        }
        let first = A::load_entry(predictions, 0);
        let (mut min, mut max) = (first, first);
        let forecasts = &mut buffer.forecasts[..A::count_vectors(member_count)];
        for index in 0..member_count {
            let prediction = A::load_entry(predictions, index);
            (min, max) = (min.min(prediction), max.max(prediction));
            A::set_expert(forecasts, index, prediction);
        }
        (buffer.stats.min_forecast, buffer.stats.max_forecast) = (min, max);
    }
}

/// Gives the last member's prediction to each member that differs from it only by rounding. The top
/// is scale-free, and would treat rounding as a real difference. The first member is not used as
/// the reference because it may be a search, which has the largest rounding error.
#[inline(always)]
fn remove_rounding_differences<S: Isa, A: LaneAxis>(round: &Round<S, A>, predictions: &mut [f64]) {
    let length = round.get_prediction_length();
    let (others, last) = predictions.split_at_mut(predictions.len() - length);
    if round.has_points() {
        let last = A::load_entry(last, 0);
        for index in 0..others.len() / length {
            let other = A::load_entry(others, index);
            let is_equal =
                (last - other).abs().le(round.estimate_rounding_error(last.abs().min(other.abs())));
            // A branch keeps the comparison off the critical path.
            if is_equal.any() {
                std::hint::cold_path();
                A::store_entry(others, index, is_equal.select(last, other));
            }
        }
        return;
    }
    let scale = match round.objective.kind {
        ForecastKind::Quantiles => last[0].abs().max(last[length - 1].abs()),
        ForecastKind::LogDensity => 1.0,
        _ => 0.0,
    };
    for other in others.chunks_exact_mut(length) {
        let is_equal = |(a, b): (&f64, &f64)| {
            (a - b).abs() <= ROUNDING_TOLERANCE * (scale + a.abs().min(b.abs()))
        };
        if last.iter().zip(&*other).all(is_equal) {
            other.copy_from_slice(last);
        }
    }
}

/// `states` and `nested_predictions` shrink as the members are visited.
struct PredictVisitor<'a, S: Isa, A> {
    round: &'a Round<'a, S, A>,
    states: &'a [Vector<S>],
    predictions: &'a mut [f64],
    nested_predictions: &'a mut [f64],
}

impl<S: Isa, A: LaneAxis> MemberVisitor<S, A> for PredictVisitor<'_, S, A> {
    #[inline(always)]
    fn visit_member(&mut self, index: usize, member: &mut impl RoundKernel<S, A>) {
        let (length, state, nested);
        length = self.round.get_prediction_length();
        (state, self.states) =
            self.states.split_at(member.get_state_length(self.round.activations.len()));
        (nested, self.nested_predictions) = std::mem::take(&mut self.nested_predictions)
            .split_at_mut(member.count_member_predictions() * length);
        member.predict_round(
            state,
            self.round,
            &mut self.predictions[index * length..][..length],
            nested,
        );
    }
}

struct UpdateVisitor<'a, S: Isa, A> {
    round: &'a Round<'a, S, A>,
    scored: &'a ScoredPrediction<'a, S>,
    states: &'a mut [Vector<S>],
    predictions: &'a [f64],
    nested_predictions: &'a [f64],
    /// Unused for points.
    member_scores: &'a PredictionScores<S>,
    member_costs: &'a mut [Vector<S>],
    may_have_infinite_cost: Mask<S>,
}

impl<S: Isa, A: LaneAxis> MemberVisitor<S, A> for UpdateVisitor<'_, S, A> {
    #[inline(always)]
    fn visit_member(&mut self, index: usize, member: &mut impl RoundKernel<S, A>) {
        let (round, state, nested);
        round = self.round;
        (state, self.states) = std::mem::take(&mut self.states)
            .split_at_mut(member.get_state_length(round.activations.len()));
        (nested, self.nested_predictions) = self
            .nested_predictions
            .split_at(member.count_member_predictions() * round.get_prediction_length());
        let mut scored = if let Some(point_loss) = round.get_point_loss() {
            let prediction = A::load_entry(self.predictions, index);
            let score =
                round.score_points(point_loss, prediction, A::broadcast(self.scored.outcome));
            ScoredPrediction {
                prediction,
                cost: score.cost,
                gradient: score.gradient,
                ..*self.scored
            }
        } else {
            self.member_scores.select_prediction(index, self.scored)
        };
        scored.may_have_infinite_cost = scored.may_have_infinite_cost | !scored.cost.is_finite();
        self.may_have_infinite_cost = self.may_have_infinite_cost | scored.may_have_infinite_cost;
        A::set_expert(self.member_costs, index, scored.cost);
        member.update_state(state, round, &scored, nested);
    }
}

impl<S: Isa, A: LaneAxis, Top: RoundKernel<S, A>, M: Members<S, A>> Forecaster<S, A>
    for Ensemble<S, A, Top, M>
{
    fn get_requirements(&self) -> Requirements {
        let mut requirements =
            Requirements { needs_expert_costs: false, ..self.top.get_requirements() };
        for index in 0..self.members.count_members() {
            let member = self.members.get_member(index).get_requirements();
            requirements.cost_limits = requirements.cost_limits.intersect_with(member.cost_limits);
            requirements.needs_expert_costs |= member.needs_expert_costs;
        }
        requirements
    }

    #[inline(always)]
    fn get_state_length(&self, vector_count: usize) -> usize {
        self.get_top_state_length() + self.members.sum_lengths(vector_count).0
    }

    #[inline(always)]
    fn count_member_predictions(&self) -> usize {
        self.members.count_members() + self.members.sum_lengths(0).1
    }

    fn describe_state(&self, prefix: &str, schema: &mut StateSchema<A>) {
        self.top.describe_state(&format!("{prefix}top."), schema);
        for index in 0..self.members.count_members() {
            self.members
                .get_member(index)
                .describe_state(&format!("{prefix}member{index}."), schema);
        }
    }

    fn initialize_state(&mut self, state: &mut [Vector<S>]) {
        let (prior, top_length) =
            (A::spread_experts(self.member_prior.iter().copied()), self.get_top_state_length());
        self.top.initialize_state(&mut state[..top_length]);
        self.top.initialize_experts(
            &mut state[..top_length],
            &prior,
            &self.member_buffer.activations,
        );
        for (index, range) in self.list_state_ranges().into_iter().enumerate() {
            self.members.get_member_mut(index).initialize_state(&mut state[range]);
        }
    }

    fn initialize_experts(
        &mut self,
        state: &mut [Vector<S>],
        prior: &[Vector<S>],
        is_new: &[Vector<S>],
    ) {
        for (index, range) in self.list_state_ranges().into_iter().enumerate() {
            self.members.get_member_mut(index).initialize_experts(&mut state[range], prior, is_new);
        }
    }

    fn write_weights(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        weights: &mut [Vector<S>],
    ) {
        kernel!({
            let (mut top_weights, mut member_weights) =
                (self.member_buffer.activations.clone(), weights.to_vec());
            self.top.write_weights(
                &state[..self.get_top_state_length()],
                &self.member_buffer.activations,
                &mut top_weights,
            );
            weights.fill(Vector::zero());
            for (index, range) in self.list_state_ranges().into_iter().enumerate() {
                self.members.get_member_mut(index).write_weights(
                    &state[range],
                    activations,
                    &mut member_weights,
                );
                for (weight, member_weight) in weights.iter_mut().zip(&member_weights) {
                    *weight = member_weight.mul_add(A::get_expert(&top_weights, index), *weight);
                }
            }
        });
    }

    /// The top has low regret to the first member, which has low regret to the best expert.
    fn compute_bound(
        &self,
        state: &[Vector<S>],
        _first_expert_bound: Option<f64>,
    ) -> Option<Bound> {
        let (top_state, member_states) = state.split_at(self.get_top_state_length());
        let member = self.members.get_member(0).compute_bound(member_states, None)?;
        let top = self.top.compute_bound(top_state, Some(member.total))?;
        Some(Bound { c: top.c * member.c, total: top.total })
    }
}

impl<S: Isa, A: LaneAxis, Top: RoundKernel<S, A>, M: Members<S, A>> RoundKernel<S, A>
    for Ensemble<S, A, Top, M>
{
    #[inline(always)]
    fn predict_round(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        prediction: &mut [f64],
        member_predictions: &mut [f64],
    ) {
        let member_count = self.members.count_members();
        let (top_state, states) = state.split_at(self.get_top_state_length());
        let (predictions, nested_predictions) =
            member_predictions.split_at_mut(member_count * round.get_prediction_length());
        self.members.visit_members(&mut PredictVisitor {
            round,
            states,
            predictions,
            nested_predictions,
        });
        remove_rounding_differences(round, predictions);
        self.load_member_round(round, predictions);
        if !round.has_points() && round.objective.linear_pool_grid.is_some() {
            return self.pool_experts(state, round, prediction);
        }
        self.top.predict_round(
            top_state,
            &self.member_buffer.as_member_round(round, member_count),
            prediction,
            &mut [],
        );
    }

    /// Each member learns from what it predicted when the round was issued.
    #[inline(always)]
    fn update_state(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
        member_predictions: &[f64],
    ) {
        let member_count = self.members.count_members();
        let (top_state, states) = state.split_at_mut(self.get_top_state_length());
        let (predictions, nested_predictions) =
            member_predictions.split_at(member_count * round.get_prediction_length());
        if !scored.is_current {
            self.load_member_round(round, predictions);
        }
        if !round.has_points() {
            std::mem::swap(&mut self.member_scores.predictions, &mut self.member_buffer.forecasts);
            self.member_scores.score_predictions(round.objective, &scored.outcome, true);
        }
        let member_costs = &mut self.member_costs[..A::count_vectors(member_count)];
        let mut visitor = UpdateVisitor {
            round,
            scored,
            states,
            predictions,
            nested_predictions,
            member_scores: &self.member_scores,
            member_costs,
            may_have_infinite_cost: Mask::splat(false),
        };
        self.members.visit_members(&mut visitor);
        let may_have_infinite_cost = visitor.may_have_infinite_cost;
        if !round.has_points() {
            std::mem::swap(&mut self.member_scores.predictions, &mut self.member_buffer.forecasts);
        }
        if A::HAS_ONE_LEARNER {
            member_costs[0] = A::get_valid_lanes(member_count).select(member_costs[0], 0.0);
        }
        let scored =
            ScoredPrediction { expert_costs: member_costs, may_have_infinite_cost, ..*scored };
        self.top.update_state(
            top_state,
            &self.member_buffer.as_member_round(round, member_count),
            &scored,
            &[],
        );
    }
}

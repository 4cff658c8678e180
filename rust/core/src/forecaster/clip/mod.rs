//! A forecaster that protects an inner one from outlying forecasts and outcomes.
//!
//! The state holds [`Fields`], one [`Expert`] per vector of experts, and then the inner state. The
//! member predictions hold a [`Record`] and then those of the inner forecaster.

mod points;
mod quantiles;

pub(crate) use points::clip_point;

use super::{Forecaster, Requirements, RoundKernel};
use crate::loss::Objective;
use crate::round::{Round, RoundBuffer, RoundScores, ScoredPrediction};
use crate::simd::{ExpertSum, Isa, LaneAxis, Mask, Vector, kernel};
use crate::state::{FieldSet, FieldShape, StateSchema, define_fields};

/// The fraction of the median's past errors that each round keeps.
const ERROR_RETENTION: f64 = 0.95;
/// A forecast or an outcome is an outlier beyond this multiple of the typical error.
const OUTLIER_FACTOR: f64 = 10.0;
/// Fewer experts have no majority, and are not clipped.
const MIN_VOTER_COUNT: f64 = 3.0;
/// An expert that was clipped in this many consecutive rounds is reported with no weight.
const MIN_STREAK_FOR_ZERO_WEIGHT: f64 = 2.0;

define_fields! {
    struct Fields {
        /// The discounted mean of |median − limited outcome|, and the sum of its discount factors.
        median_error = 0.0,
        discounted_round_count = 0.0,
        clipped_forecast_count = 0.0,
        clipped_outcome_count = 0.0,
    }
}

define_fields! {
    struct Expert {
        /// 1 if the prior is positive. A voter is an awake expert with a prior.
        has_prior = 0.0,
        /// The latest consecutive rounds in which its point forecast was clipped.
        clipped_streak = 0.0,
    }
}

impl<S: Isa> Fields<S> {
    #[inline(always)]
    fn add_error(&mut self, error: Vector<S>) {
        self.discounted_round_count = self.discounted_round_count.mul_add(ERROR_RETENTION, 1.0);
        let share = 1.0 / self.discounted_round_count;
        self.median_error = (error - self.median_error).mul_add(share, self.median_error);
    }
}

/// The indices of the first member predictions. A late outcome is learned with their values.
struct Record;

impl Record {
    const MEDIAN: usize = 0;
    /// Infinite if no forecast is clipped.
    const RADIUS: usize = 1;
    /// The typical distance between a forecast and the outcome.
    const SCALE: usize = 2;
    const INNER_PREDICTION: usize = 3;
    const LENGTH: usize = 4;
}

/// The part of [`Clipped`] that does not depend on the inner type, and so is compiled once.
struct Clipper<S: Isa, A> {
    expert_count: usize,
    /// 1 for a voter, and otherwise 0.
    votes: Vec<Vector<S>>,
    scratch: Vec<Vector<S>>,
    /// The round with clipped forecasts, and its scores at the limited outcome.
    buffer: RoundBuffer<S, A>,
    scores: RoundScores<S>,
    record: Vec<f64>,
}

impl<S: Isa, A: LaneAxis> Clipper<S, A> {
    /// Writes `votes`, and returns their sum. If no awake expert has a prior, all of them vote.
    #[inline(always)]
    fn write_votes(&mut self, state: &[Vector<S>], activations: &[Vector<S>]) -> Vector<S> {
        let experts = Expert::view_all(&state[Fields::<S>::COUNT..], activations.len());
        let (votes, mut sum) = (&mut self.votes[..activations.len()], ExpertSum::<S, A>::new());
        for (index, vote) in votes.iter_mut().enumerate() {
            *vote = activations[index].gt(0.0).select(experts[index].has_prior, 0.0);
            sum.add(index, *vote);
        }
        let voter_count = sum.reduce();
        if voter_count.gt(0.0).all() {
            return voter_count;
        }
        std::hint::cold_path();
        let mut sum = ExpertSum::<S, A>::new();
        for (index, vote) in votes.iter_mut().enumerate() {
            *vote = (voter_count.eq(0.0) & activations[index].gt(0.0)).select(1.0, *vote);
            sum.add(index, *vote);
        }
        sum.reduce()
    }

    /// Returns `outcome`, moved to within `margin` of the range of the voters' raw forecasts, and
    /// counts the change. An outcome that some expert foresaw is thus never limited.
    #[inline(always)]
    fn limit_outcome(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        outcome: Vector<S>,
        margin: Vector<S>,
    ) -> Vector<S> {
        self.write_votes(state, round.activations);
        let (mut min, mut max) = (Vector::splat(f64::INFINITY), Vector::splat(f64::NEG_INFINITY));
        for (group, vote) in round.forecasts.chunks(round.objective.forecast_width).zip(&self.votes)
        {
            for &entry in group {
                min = vote.gt(0.0).select(min.min(entry), min);
                max = vote.gt(0.0).select(max.max(entry), max);
            }
        }
        let (min, max) = (A::reduce_min(min), A::reduce_max(max));
        let limited = outcome.clamp(min - margin, max + margin);
        // A margin of zero, up to rounding, is no evidence of a scale.
        let mut is_limited = !limited.eq(outcome) & margin.gt(min.abs().min(max.abs()) * 1e-10);
        if let Some(loss) = round.get_point_loss() {
            // A percentage error grows if the outcome moves towards zero.
            let nearest = outcome.clamp(min, max);
            is_limited = is_limited
                & loss.compute_loss(nearest, limited).le(loss.compute_loss(nearest, outcome));
        }
        Fields::view_mut(state).clipped_outcome_count += is_limited.select(1.0, 0.0);
        is_limited.select(limited, outcome)
    }

    /// Copies the activations and statistics of `round` to `buffer`.
    #[inline(always)]
    fn copy_activations(&mut self, round: &Round<S, A>) {
        if self.buffer.forecasts.is_empty() {
            self.buffer.allocate_arrays(round.objective.layout);
        }
        for (copy, &activation) in self.buffer.activations.iter_mut().zip(round.activations) {
            *copy = activation;
        }
        (self.buffer.all_awake, self.buffer.stats) = (round.all_awake, *round.stats);
    }

    /// Updates the state, and writes the clipped round to `buffer` and its scores to `scores`.
    #[inline(never)]
    fn prepare_clipped_update(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        outcome: &Vector<S>,
        issued_record: &[f64],
    ) {
        let mut record = std::mem::take(&mut self.record);
        issued_record.clone_into(&mut record);
        let (statistics, prediction) =
            record.split_at_mut(Record::INNER_PREDICTION * round.get_prediction_length());
        // A prediction from elsewhere has no record, and stands in for every member prediction.
        if A::HAS_ONE_LEARNER
            && statistics.chunks_exact(prediction.len()).all(|entries| entries == prediction)
        {
            self.write_record(state, round, statistics);
        }
        let outcome = if round.has_points() {
            self.learn_points(state, round, outcome, statistics)
        } else {
            self.learn_quantiles(state, round, outcome, statistics)
        };
        let (scores, buffer) = (&mut self.scores, &self.buffer);
        kernel!({
            scores.score_round(&buffer.as_round(round.objective), prediction, outcome, true);
        });
        self.record = record;
    }

    /// Writes the record's statistics, and returns whether `buffer` holds a clipped round.
    #[inline(never)]
    fn write_record(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        record: &mut [f64],
    ) -> bool {
        if round.has_points() {
            kernel!({ self.write_point_record(state, round, record) })
        } else {
            self.write_quantile_record(state, round, record)
        }
    }
}

pub(super) struct Clipped<S: Isa, A, F> {
    clipper: Clipper<S, A>,
    inner: F,
}

impl<S: Isa, A: LaneAxis, F: RoundKernel<S, A>> Clipped<S, A, F> {
    pub fn new(inner: F, objective: &Objective<S>, expert_count: usize) -> Self {
        let clipper = Clipper {
            expert_count,
            votes: vec![Vector::zero(); A::count_vectors(expert_count)],
            scratch: Vec::new(),
            buffer: RoundBuffer::new(expert_count),
            scores: RoundScores::new(objective),
            record: Vec::new(),
        };
        Self { clipper, inner }
    }

    #[inline(always)]
    fn get_inner_offset(vector_count: usize) -> usize {
        Fields::<S>::COUNT + vector_count * Expert::<S>::COUNT
    }
}

impl<S: Isa, A: LaneAxis, F: RoundKernel<S, A>> Forecaster<S, A> for Clipped<S, A, F> {
    fn get_requirements(&self) -> Requirements {
        Requirements { needs_gradient: false, ..self.inner.get_requirements() }
    }

    #[inline(always)]
    fn get_state_length(&self, vector_count: usize) -> usize {
        Self::get_inner_offset(vector_count) + self.inner.get_state_length(vector_count)
    }

    #[inline(always)]
    fn count_member_predictions(&self) -> usize {
        Record::LENGTH + self.inner.count_member_predictions()
    }

    fn describe_state(&self, prefix: &str, schema: &mut StateSchema<A>) {
        let per_expert = FieldShape::PerExpert(self.clipper.expert_count);
        schema.add_fields(prefix, FieldShape::PerLearner, Fields::<S>::FIELDS);
        schema.add_fields(prefix, per_expert, Expert::<S>::FIELDS);
        self.inner.describe_state(&format!("{prefix}inner."), schema);
    }

    fn initialize_state(&mut self, state: &mut [Vector<S>]) {
        self.inner.initialize_state(&mut state[Self::get_inner_offset(self.clipper.votes.len())..]);
    }

    fn initialize_experts(
        &mut self,
        state: &mut [Vector<S>],
        prior: &[Vector<S>],
        is_new: &[Vector<S>],
    ) {
        let (state, inner_state) = state.split_at_mut(Self::get_inner_offset(prior.len()));
        kernel!({
            let experts = Expert::view_all_mut(&mut state[Fields::<S>::COUNT..], prior.len());
            for (expert, prior) in experts.iter_mut().zip(prior) {
                expert.has_prior = prior.gt(0.0).select(1.0, 0.0);
            }
        });
        self.inner.initialize_experts(inner_state, prior, is_new);
    }

    /// A far outlier is replaced by the median, so its weight in the inner forecaster is not its own.
    fn write_weights(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        weights: &mut [Vector<S>],
    ) {
        let (state, inner_state) = state.split_at(Self::get_inner_offset(activations.len()));
        let kept_activations = &mut self.clipper.votes[..];
        kernel!({
            let experts = Expert::view_all(&state[Fields::<S>::COUNT..], activations.len());
            let mut has_kept = Mask::splat(false);
            for (index, kept) in kept_activations.iter_mut().enumerate() {
                let is_kept = experts[index].clipped_streak.lt(MIN_STREAK_FOR_ZERO_WEIGHT);
                *kept = is_kept.select(activations[index], 0.0);
                has_kept = has_kept | (*kept * experts[index].has_prior).gt(0.0);
            }
            let has_kept = A::reduce_any(has_kept);
            for (kept, &activation) in kept_activations.iter_mut().zip(activations) {
                *kept = has_kept.select(*kept, activation);
            }
        });
        self.inner.write_weights(inner_state, &self.clipper.votes, weights);
    }
}

impl<S: Isa, A: LaneAxis, F: RoundKernel<S, A>> RoundKernel<S, A> for Clipped<S, A, F> {
    const HAS_BLOCK_LOOP: bool = F::HAS_BLOCK_LOOP;

    #[inline(always)]
    fn predict_round(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        prediction: &mut [f64],
        member_predictions: &mut [f64],
    ) {
        let length = round.get_prediction_length();
        let (state, inner_state) = state.split_at(Self::get_inner_offset(round.activations.len()));
        let (record, nested) = member_predictions.split_at_mut(Record::LENGTH * length);
        let is_clipped = if round.has_points() {
            self.clipper.write_point_record(state, round, record)
        } else {
            self.clipper.write_quantile_record(state, &{ *round }, record)
        };
        let round = self.clipper.buffer.select_forecasts(is_clipped, round);
        self.inner.predict_round(inner_state, &round, prediction, nested);
        record[Record::INNER_PREDICTION * length..].copy_from_slice(&prediction[..length]);
    }

    /// The inner forecaster learns from its own prediction, whatever the caller issued.
    #[inline(always)]
    fn update_state(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
        member_predictions: &[f64],
    ) {
        let vector_count = round.activations.len();
        let (state, inner_state) = state.split_at_mut(Self::get_inner_offset(vector_count));
        let (record, nested) =
            member_predictions.split_at(Record::LENGTH * round.get_prediction_length());
        let (outcome, mut scored) = (A::broadcast(scored.outcome), *scored);
        let is_regular = round.has_points()
            && points::learn_regular_round::<S, A>(state, vector_count, outcome, record);
        if !is_regular {
            // The copies keep the originals in registers.
            self.clipper.prepare_clipped_update(state, &{ *round }, &{ outcome }, record);
            scored =
                self.clipper.scores.as_scored_prediction(round.has_points(), scored.is_current);
        }
        let round = self.clipper.buffer.select_forecasts(!is_regular, round);
        if let Some(point_loss) = round.get_point_loss() {
            scored.prediction = A::load_entry(record, Record::INNER_PREDICTION);
            let score =
                round.score_points(point_loss, scored.prediction, A::broadcast(scored.outcome));
            (scored.cost, scored.gradient) = (score.cost, score.gradient);
        }
        self.inner.update_state(inner_state, &round, &scored, nested);
    }
}

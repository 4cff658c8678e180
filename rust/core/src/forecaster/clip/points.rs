//! Clipping of point forecasts, on either lane axis.
//!
//! The radius is `OUTLIER_FACTOR`·(a + d), where a is the median's mean error and d the median
//! absolute deviation of the round. It grows where the majority is wrong, so a lone expert can win.

use super::{Clipper, Expert, Fields, MIN_VOTER_COUNT, OUTLIER_FACTOR, Record};
use crate::round::{Round, compute_median};
use crate::simd::{ExpertSum, Isa, LaneAxis, Vector, ensure_length, kernel};
use crate::state::FieldSet;

/// Maps a deviation t from `median` to radius²/t if it exceeds `radius`. The map is continuous, and
/// takes a far outlier to the median, where it does less harm than at the boundary.
#[inline(always)]
pub(crate) fn clip_point<S: Isa>(
    forecast: Vector<S>,
    median: Vector<S>,
    radius: Vector<S>,
) -> Vector<S> {
    let deviation = forecast - median;
    deviation.abs().gt(radius).select(radius.mul_add(radius / deviation, median), forecast)
}

/// If neither a forecast nor the outcome can be an outlier, updates the state and returns true.
#[inline(always)]
pub(super) fn learn_regular_round<S: Isa, A: LaneAxis>(
    state: &mut [Vector<S>],
    vector_count: usize,
    outcome: Vector<S>,
    record: &[f64],
) -> bool {
    let (fields, experts) = state.split_at_mut(Fields::<S>::COUNT);
    let error = (outcome - A::load_entry(record, Record::MEDIAN)).abs();
    let is_irregular = A::load_entry::<S>(record, Record::RADIUS).is_finite()
        | error.gt(A::load_entry(record, Record::SCALE) * OUTLIER_FACTOR);
    if is_irregular.any() {
        std::hint::cold_path();
        return false;
    }
    let mut new_fields = Fields::view(fields).broadcast::<A>();
    new_fields.add_error(error);
    *Fields::view_mut(fields) = new_fields;
    for expert in Expert::view_all_mut(experts, vector_count) {
        expert.clipped_streak = Vector::zero();
    }
    true
}

impl<S: Isa, A: LaneAxis> Clipper<S, A> {
    /// See `write_record`.
    #[inline(always)]
    pub(super) fn write_point_record(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        record: &mut [f64],
    ) -> bool {
        let (fields, vector_count) =
            (Fields::view(state).broadcast::<A>(), round.activations.len());
        let voter_count = self.write_votes(state, round.activations);
        let votes = &self.votes[..vector_count];
        let median = compute_median::<S, A>(round.forecasts, votes, voter_count, self.expert_count);
        A::store_entry(record, Record::MEDIAN, median);
        A::store_entry(record, Record::RADIUS, Vector::<S>::splat(f64::INFINITY));
        let max_deviation = (A::broadcast(round.stats.max_forecast) - median)
            .max(median - A::broadcast(round.stats.min_forecast));
        // Most rounds are within the part of the radius that needs no second median.
        let is_clipped = max_deviation.gt(fields.median_error * OUTLIER_FACTOR).any()
            && self.clip_outliers(state, &{ *round }, record);
        let forecasts = if is_clipped { &self.buffer.forecasts } else { round.forecasts };
        let mut deviation_sum = ExpertSum::<S, A>::new();
        for (index, &vote) in self.votes[..vector_count].iter().enumerate() {
            deviation_sum.add_product(index, (forecasts[index] - median).abs(), vote);
        }
        let deviation = deviation_sum.reduce() / voter_count;
        let error = fields.discounted_round_count.gt(0.0).select(fields.median_error, deviation);
        A::store_entry(record, Record::SCALE, error + deviation);
        is_clipped
    }

    /// If some forecast is an outlier, writes the radius and `buffer`, and returns true.
    #[inline(never)]
    fn clip_outliers(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        record: &mut [f64],
    ) -> bool {
        kernel!({
            let (fields, median) = (Fields::view(state), A::load_entry(record, Record::MEDIAN));
            let voter_count = self.write_votes(state, round.activations);
            let (deviations, mut max_deviation) =
                (ensure_length(&mut self.scratch, self.votes.len()), Vector::zero());
            for (index, deviation) in deviations.iter_mut().enumerate() {
                *deviation = (round.forecasts[index] - median).abs();
                let is_awake = round.activations[index].gt(0.0);
                max_deviation = max_deviation.max(is_awake.select(*deviation, 0.0));
            }
            let max_deviation = A::reduce_max(max_deviation);
            // No forecast is an outlier if most deviations exceed this. Counting is faster than a
            // median, and the factor leaves rounding to the exact test.
            let threshold = max_deviation * (1.001 / OUTLIER_FACTOR) - fields.median_error;
            let mut small_count = ExpertSum::<S, A>::new();
            for (index, (deviation, &vote)) in deviations.iter().zip(&self.votes).enumerate() {
                small_count.add(index, deviation.le(threshold).select(vote, 0.0));
            }
            if !(small_count.reduce() * 2.0).ge(voter_count).any() {
                return false;
            }
            let deviation =
                compute_median::<S, A>(deviations, &self.votes, voter_count, self.expert_count);
            let error =
                fields.discounted_round_count.gt(0.0).select(fields.median_error, deviation);
            let radius = (error + deviation) * OUTLIER_FACTOR;
            let is_clipped = max_deviation.gt(radius) & voter_count.ge(MIN_VOTER_COUNT);
            if is_clipped.any() {
                A::store_entry(record, Record::RADIUS, is_clipped.select(radius, f64::INFINITY));
                self.load_clipped_points(round, record);
            }
            is_clipped.any()
        })
    }

    #[inline(always)]
    fn load_clipped_points(&mut self, round: &Round<S, A>, record: &[f64]) {
        let median = A::load_entry(record, Record::MEDIAN);
        let radius = A::load_entry(record, Record::RADIUS);
        self.copy_activations(round);
        for (index, clipped) in self.buffer.forecasts.iter_mut().enumerate() {
            let (forecast, is_awake) = (round.forecasts[index], round.activations[index].gt(0.0));
            *clipped = is_awake.select(clip_point(forecast, median, radius), forecast);
        }
        self.buffer.refresh_range();
    }

    /// Updates the state, writes `buffer`, and returns the limited outcome.
    pub(super) fn learn_points(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        outcome: &Vector<S>,
        record: &[f64],
    ) -> Vector<S> {
        kernel!({
            self.load_clipped_points(round, record);
            let median = A::load_entry(record, Record::MEDIAN);
            let scale = Fields::view(state).median_error.max(A::load_entry(record, Record::SCALE));
            let outcome = self.limit_outcome(state, round, *outcome, scale * OUTLIER_FACTOR);
            let (fields, experts) = state.split_at_mut(Fields::<S>::COUNT);
            let mut clipped_count = ExpertSum::<S, A>::new();
            for (index, expert) in
                Expert::view_all_mut(experts, self.votes.len()).iter_mut().enumerate()
            {
                let is_clipped = !self.buffer.forecasts[index].eq(round.forecasts[index]);
                expert.clipped_streak = is_clipped.select(expert.clipped_streak + 1.0, 0.0);
                clipped_count.add(index, is_clipped.select(1.0, 0.0));
            }
            let fields = Fields::view_mut(fields);
            fields.clipped_forecast_count += clipped_count.reduce();
            fields.add_error((outcome - median).abs());
            outcome
        })
    }
}

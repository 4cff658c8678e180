//! Clipping of quantile forecasts whose levels share their weights.
//!
//! Each level is clamped to within half the scale of its median. The radius is the same for all
//! levels, so increasing quantiles stay increasing. The linear pool is less sensitive to a distant
//! expert than a mean is, and has twice that radius.

use super::{Clipper, Fields, MIN_VOTER_COUNT, OUTLIER_FACTOR, Record};
use crate::round::Round;
use crate::simd::{Isa, LaneAxis, Mask, Vector, kernel};
use crate::state::FieldSet;

/// The scale is the width of the median forecast, and at least this multiple of its mean error.
/// A calibrated normal 95% interval is about five mean errors wide.
const MIN_SCALE_PER_ERROR: f64 = 4.0;

impl<S: Isa, A: LaneAxis> Clipper<S, A> {
    /// See `write_record`.
    #[inline(never)]
    pub(super) fn write_quantile_record(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        record: &mut [f64],
    ) -> bool {
        kernel!({
            let width = round.objective.forecast_width;
            let voter_count = self.write_votes(state, round.activations);
            round.write_medians(&self.votes, &voter_count, &mut self.scratch, record);
            let error = Fields::view(state).median_error.first();
            let scale = (record[width - 1] - record[0]).abs().max(MIN_SCALE_PER_ERROR * error);
            let radius = if voter_count.first() < MIN_VOTER_COUNT {
                f64::INFINITY
            } else if round.objective.linear_pool_grid.is_some() {
                scale
            } else {
                scale / 2.0
            };
            record[Record::SCALE * width..][..width].fill(scale);
            record[Record::RADIUS * width..][..width].fill(radius);
            let is_clipped = self.load_clipped_quantiles(round, record) > 0.0;
            if !is_clipped {
                record[Record::RADIUS * width..][..width].fill(f64::INFINITY);
            }
            is_clipped
        })
    }

    /// Writes `buffer`, and returns the number of forecasts with a clipped level.
    #[inline(never)]
    fn load_clipped_quantiles(&mut self, round: &Round<S, A>, record: &[f64]) -> f64 {
        kernel!({
            let width = round.objective.forecast_width;
            let (radius, mut clipped_count) = (record[Record::RADIUS * width], Vector::<S>::zero());
            self.copy_activations(round);
            for (index, group) in self.buffer.forecasts.chunks_exact_mut(width).enumerate() {
                let mut is_clipped = Mask::splat(false);
                for (level, clipped) in group.iter_mut().enumerate() {
                    let quantile = round.forecasts[index * width + level];
                    *clipped = quantile.clamp(record[level] - radius, record[level] + radius);
                    is_clipped = is_clipped | !clipped.eq(quantile);
                }
                clipped_count += (is_clipped & round.activations[index].gt(0.0)).select(1.0, 0.0);
            }
            self.buffer.precompute_combination(round.objective);
            clipped_count.sum()
        })
    }

    /// Updates the state, writes `buffer`, and returns the limited outcome.
    pub(super) fn learn_quantiles(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        outcome: &Vector<S>,
        record: &[f64],
    ) -> Vector<S> {
        kernel!({
            let width = round.objective.forecast_width;
            let clipped_count = self.load_clipped_quantiles(round, record);
            let scale = Fields::view(state).median_error.max(record[Record::SCALE * width]);
            let outcome = self.limit_outcome(state, round, *outcome, scale * OUTLIER_FACTOR);
            let center = record[(width - 1) / 2].midpoint(record[width / 2]);
            let fields = Fields::view_mut(state);
            fields.clipped_forecast_count += clipped_count;
            fields.add_error((outcome - center).abs());
            outcome
        })
    }
}

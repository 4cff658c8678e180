//! Rows of point forecasts: their deviations from the median, their sums and their blends.

use serde::Deserialize;

use super::{PoolRule, ROW_COUNT, least_squares, relative_loss};
use crate::array::ArrayView;
use crate::error::{Error, Result};
use crate::forecaster::clip_point;
use crate::ops::ExecutionOptions;
use crate::progress::ProgressReporter;
use crate::simd::{Isa, Vector, dispatch, kernel};

/// An outcome is limited to this many scales from the median.
pub(super) const MAX_SCALED_OUTCOME: f64 = 10.0;
/// A scale below this fraction of the median is rounding error, and its row is not learned.
const MIN_RELATIVE_SCALE: f64 = 1e-12;
/// Under a kinked loss, a smaller scaled residual has the curvature of this one.
const MIN_KINKED_RESIDUAL: f64 = 0.5;

/// The cost of a scaled error.
#[derive(Clone, Copy, Deserialize)]
pub struct PoolLoss {
    /// The pinball level, which is 0.5 for a symmetric loss.
    level: f64,
    is_squared: bool,
    /// Whether the error is divided by the outcome instead of the scale.
    is_relative: bool,
}

/// Each array has one entry per row.
pub struct PoolRows<'a> {
    /// Shape (rows, experts): the forecasts less the median, or NaN for a sleeping expert.
    pub deviations: &'a [f64],
    pub medians: &'a [f64],
    pub scales: &'a [f64],
    pub outcomes: &'a [f64],
}

pub(super) struct ScaledRow<'a> {
    /// Not yet multiplied by `inverse_scale`.
    pub deviations: &'a [f64],
    pub inverse_scale: f64,
    /// The outcome less the median, in scales.
    pub outcome: f64,
    /// The factors on an error below and above the outcome.
    slopes: [f64; 2],
    is_squared: bool,
}

impl ScaledRow<'_> {
    #[inline]
    fn get_slope(&self, residual: f64) -> f64 {
        if residual > 0.0 { self.slopes[0] } else { self.slopes[1] }
    }

    #[inline]
    pub fn compute_cost(&self, forecast: f64) -> f64 {
        let residual = self.outcome - forecast;
        let cost = self.get_slope(residual) * residual.abs();
        if self.is_squared { cost * cost } else { cost }
    }

    /// Returns the cost divided by the squared residual.
    #[inline]
    pub fn compute_curvature(&self, residual: f64) -> f64 {
        let slope = self.get_slope(residual);
        if self.is_squared {
            slope * slope
        } else {
            slope / residual.abs().max(MIN_KINKED_RESIDUAL)
        }
    }
}

impl PoolRows<'_> {
    /// Returns `None` for a row that has no outcome, no awake expert or no scale.
    #[inline]
    fn scale_row(&self, row: usize, expert_count: usize, loss: PoolLoss) -> Option<ScaledRow<'_>> {
        let (median, scale, outcome) = (self.medians[row], self.scales[row], self.outcomes[row]);
        (is_usable_scale(scale, median) && !outcome.is_nan()).then(|| {
            let factor = if loss.is_relative {
                (scale / outcome.abs()).min(MAX_SCALED_OUTCOME)
            } else {
                1.0
            };
            ScaledRow {
                deviations: &self.deviations[row * expert_count..][..expert_count],
                inverse_scale: scale.recip(),
                outcome: ((outcome - median) / scale)
                    .clamp(-MAX_SCALED_OUTCOME, MAX_SCALED_OUTCOME),
                slopes: [loss.level, 1.0 - loss.level].map(|slope| 2.0 * slope * factor),
                is_squared: loss.is_squared,
            }
        })
    }
}

pub(super) fn is_usable_scale(scale: f64, median: f64) -> bool {
    scale.is_normal() && scale > MIN_RELATIVE_SCALE * median.abs()
}

pub(super) fn check_indices(indices: &[i64], count: usize) -> Result<()> {
    let is_valid = indices.iter().all(|&index| (index as usize) < count);
    is_valid.ok_or_else(|| Error::invalid_input("a row or step index is out of range"))
}

fn clip_outlier<S: Isa>(deviation: f64, radius: f64) -> f64 {
    kernel!({ clip_point::<S>(deviation.into(), Vector::zero(), radius.into()).first() })
}

/// Writes the clipped forecasts less the median, with shape (rows, experts). `columns` has one view
/// of shape (1, rows, 1) per expert.
pub fn clip_deviations(
    options: ExecutionOptions,
    columns: &[ArrayView],
    medians: &[f64],
    radii: &[f64],
    deviations: &mut [f64],
) -> Result<()> {
    let expert_count = columns.len();
    let clip = dispatch!(options.simd_level, S => clip_outlier::<S> as fn(f64, f64) -> f64);
    options.fill_rows(deviations, expert_count, expert_count, |first_row, chunk| {
        for (row, deviations) in (first_row..).zip(chunk.chunks_exact_mut(expert_count)) {
            for (deviation, column) in deviations.iter_mut().zip(columns) {
                let (raw, radius) = (column.get([0, row, 0]) - medians[row], radii[row]);
                *deviation = if raw.abs() > radius { clip(raw, radius) } else { raw };
            }
        }
        Ok(())
    })
}

/// Adds each of `rows`, in that order, to the sums of its step. `steps` has one entry per row of the
/// table.
pub fn add_pool_rows(
    progress: &mut ProgressReporter,
    rule: PoolRule,
    loss: PoolLoss,
    table: &PoolRows,
    rows: &[i64],
    steps: &[i64],
    sums: &mut [f64],
) -> Result<()> {
    if [table.medians, table.scales, table.outcomes].map(<[f64]>::len) != [steps.len(); 3] {
        return Err(Error::invalid_input("each array must have one entry per row"));
    }
    let expert_count = table.deviations.len() / steps.len().max(1);
    let width = rule.count_sums(expert_count);
    check_indices(rows, steps.len())?;
    check_indices(steps, sums.len() / width)?;
    let mut scratch = vec![0.0; expert_count];
    for (completed_count, &row) in rows.iter().enumerate() {
        progress.record_work(completed_count, width)?;
        let Some(scaled) = table.scale_row(row as usize, expert_count, loss) else { continue };
        let sums = &mut sums[steps[row as usize] as usize * width..][..width];
        sums[ROW_COUNT] += 1.0;
        match rule {
            PoolRule::RelativeLoss { .. } => relative_loss::add_row(&scaled, sums),
            PoolRule::LeastSquares { .. } => least_squares::add_row(&scaled, &mut scratch, sums),
        }
    }
    Ok(())
}

/// Writes each row's mean of the `values` that are not NaN, under the weights of its step.
pub fn blend_rows(
    options: ExecutionOptions,
    values: &[f64],
    weights: &[f64],
    steps: &[i64],
    means: &mut [f64],
) -> Result<()> {
    let expert_count = (values.len() / steps.len().max(1)).max(1);
    check_indices(steps, weights.len() / expert_count)?;
    options.fill_rows(means, 1, expert_count, |first_row, chunk| {
        let rows = values.chunks_exact(expert_count).zip(steps).skip(first_row);
        for (mean, (values, &step)) in chunk.iter_mut().zip(rows) {
            let (mut total, mut weight_sum) = (0.0, 0.0);
            for (value, &weight) in values.iter().zip(&weights[step as usize * expert_count..]) {
                weight_sum += if value.is_nan() { 0.0 } else { weight };
            }
            // Normalizing first prevents overflow.
            let factor = f64::recip(weight_sum);
            for (value, &weight) in values.iter().zip(&weights[step as usize * expert_count..]) {
                total += if value.is_nan() { 0.0 } else { weight * factor * value };
            }
            *mean = if weight_sum > 0.0 { total } else { f64::NAN };
        }
        Ok(())
    })
}

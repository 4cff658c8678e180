//! Weights from each expert's cost, relative to the median's cost on the same rows.
//!
//! An expert's block holds those two costs.

use super::rows::ScaledRow;
use super::{HEADER_LENGTH, NEGLIGIBLE_COST, REFERENCE_COST, ROW_COUNT, STEP_COUNT};

/// Both costs start at this many steps of the median's cost, so a new expert has the ratio 1.
const PRIOR_STEP_COUNT: f64 = 0.5;

#[inline]
pub(super) fn add_row(row: &ScaledRow, sums: &mut [f64]) {
    let median_cost = row.compute_cost(0.0);
    sums[REFERENCE_COST] += median_cost;
    for (block, &deviation) in
        sums[HEADER_LENGTH..].as_chunks_mut().0.iter_mut().zip(row.deviations)
    {
        let [cost, reference_cost] = block;
        let is_awake = !deviation.is_nan();
        *cost += if is_awake { row.compute_cost(deviation * row.inverse_scale) } else { 0.0 };
        *reference_cost += if is_awake { median_cost } else { 0.0 };
    }
}

/// `weights` holds the prior on entry.
pub(super) fn update_weights(sums: &[f64], power: i32, weights: &mut [f64]) {
    let initial_cost = PRIOR_STEP_COUNT * sums[REFERENCE_COST] / sums[STEP_COUNT]
        + NEGLIGIBLE_COST * sums[ROW_COUNT];
    for (weight, [cost, reference_cost]) in
        weights.iter_mut().zip(sums[HEADER_LENGTH..].as_chunks().0)
    {
        let ratio = (reference_cost + initial_cost) / (cost + initial_cost);
        // The limits keep a sum of weights positive and finite.
        *weight *= ratio.powi(power).clamp(1e-150, 1e150);
    }
}

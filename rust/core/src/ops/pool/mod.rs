//! Weights that many rows share, from sums over scale-free rows.
//!
//! A pool is a set of rows, and a step is one cutoff of a pool. A step has one row of sums: the
//! header, and then a block for each expert. Zeros stand for an expert that has not been awake.

mod least_squares;
mod quantiles;
mod relative_loss;
mod rows;

use serde::Deserialize;

pub use quantiles::{
    QUANTILE_MEMBER_COUNT, QuantileScales, QuantileTable, add_quantile_rows, combine_quantiles,
    summarize_quantiles,
};
pub use rows::{PoolLoss, PoolRows, add_pool_rows, blend_rows, clip_deviations};

use super::ExecutionOptions;
use crate::error::{Error, Result};

/// The header: the number of rows, the number of steps that had rows, and the cost of a reference.
const ROW_COUNT: usize = 0;
const STEP_COUNT: usize = 1;
const REFERENCE_COST: usize = 2;
const HEADER_LENGTH: usize = 3;

/// A scale-free cost per row that is only rounding error.
const NEGLIGIBLE_COST: f64 = 1e-12;

/// How sums become weights.
#[derive(Clone, Copy, Deserialize)]
#[serde(tag = "name", rename_all = "snake_case")]
pub enum PoolRule {
    /// Weights proportional to the prior times (the expert's cost / the median's cost)^−`power`.
    RelativeLoss { power: i32 },
    /// The convex weights that minimize the cost of the blend. The prior counts as
    /// `prior_row_count` rows.
    LeastSquares { prior_row_count: f64 },
}

impl PoolRule {
    /// Returns the number of sums in a step.
    pub fn count_sums(self, expert_count: usize) -> usize {
        match self {
            Self::RelativeLoss { .. } => HEADER_LENGTH + 2 * expert_count,
            Self::LeastSquares { .. } => least_squares::get_block_offset(expert_count),
        }
    }
}

/// Replaces the sums of each step by the running sums of its pool. `offsets` holds the first step of
/// each pool, and the end of the last. The past is multiplied by `decay` at each step that has rows.
pub fn accumulate_sums(sums: &mut [f64], offsets: &[i64], decay: f64) -> Result<()> {
    let step_count = offsets.last().map_or(0, |&end| end as usize);
    let width = sums.len().checked_div(step_count).unwrap_or(0);
    if width < HEADER_LENGTH || !offsets.is_sorted() || offsets[0] < 0 {
        return Err(Error::invalid_input("the sums and offsets are inconsistent"));
    }
    for &[start, end] in offsets.array_windows() {
        let mut previous: &[f64] = &[];
        for step in sums[start as usize * width..end as usize * width].chunks_exact_mut(width) {
            let has_rows = step[ROW_COUNT] > 0.0;
            // A step that stands for all earlier ones already has their count.
            if has_rows && step[STEP_COUNT] == 0.0 {
                step[STEP_COUNT] = 1.0;
            }
            let factor = if has_rows { decay } else { 1.0 };
            for (sum, past) in step.iter_mut().zip(previous) {
                *sum += factor * past;
            }
            previous = step;
        }
    }
    Ok(())
}

/// Writes unnormalized weights of shape (steps, experts). A step with no rows gets the prior.
pub fn compute_pool_weights(
    options: ExecutionOptions,
    rule: PoolRule,
    sums: &[f64],
    prior: &[f64],
    weights: &mut [f64],
) -> Result<()> {
    let (expert_count, width) = (prior.len(), rule.count_sums(prior.len()));
    if expert_count == 0 || sums.len() * expert_count != weights.len() * width {
        return Err(Error::invalid_input("the sums do not match the rule and the prior"));
    }
    options.fill_rows(weights, expert_count, width, |first_step, chunk| {
        let mut solver = least_squares::Solver::default();
        let steps = sums[first_step * width..].chunks_exact(width);
        for (sums, weights) in steps.zip(chunk.chunks_exact_mut(expert_count)) {
            weights.copy_from_slice(prior);
            match rule {
                _ if sums[ROW_COUNT] == 0.0 => {}
                PoolRule::RelativeLoss { power } => {
                    relative_loss::update_weights(sums, power, weights);
                }
                PoolRule::LeastSquares { prior_row_count } => {
                    solver.update_weights(sums, prior_row_count, weights);
                }
            }
        }
        Ok(())
    })
}

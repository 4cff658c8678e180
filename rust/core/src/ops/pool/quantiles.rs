//! Rows of quantile forecasts: their medians, their sums and their combinations.
//!
//! The lanes are eight levels. An expert is awake if it has a positive prior and a forecast at some
//! level, and has the median at its other levels.

use super::rows::{MAX_SCALED_OUTCOME, check_indices, is_usable_scale};
use super::{HEADER_LENGTH, REFERENCE_COST, ROW_COUNT};
use crate::array::ArrayView;
use crate::error::{Error, Result};
use crate::loss::{Pinball, PointLossFormula};
use crate::ops::ExecutionOptions;
use crate::quantiles::{LevelGrid, LinearPool, pad_levels};
use crate::round::compute_median;
use crate::simd::{
    Isa, LANES, LearnerLanes, Mask, Vector, as_scalars, as_scalars_mut, dispatch, kernel,
};

/// With fewer awake experts there is no majority, and nothing is clipped.
const MIN_EXPERT_COUNT_FOR_CLIPPING: usize = 3;
/// The clipping radius of the level-by-level mean, in scales. That of the linear pool is 1.
const MEAN_RADIUS: f64 = 0.25;

/// The median, the level-by-level mean and the linear pool.
pub const QUANTILE_MEMBER_COUNT: usize = 3;

pub struct QuantileTable<'a> {
    /// One per expert, with shape (1, rows, levels).
    pub columns: &'a [ArrayView<'a>],
    pub prior: &'a [f64],
    pub levels: &'a [f64],
}

/// The centers and radii for clipping.
pub struct QuantileScales<'a> {
    /// Shape (rows, levels).
    pub medians: &'a [f64],
    /// Shape (rows,).
    pub scales: &'a [f64],
}

impl QuantileTable<'_> {
    /// Returns the number of rows.
    fn validate_shapes(&self, scales: Option<&QuantileScales>) -> Result<usize> {
        let level_count = self.levels.len();
        let row_count = self.columns.first().map_or(0, |column| column.shape[1]);
        let is_valid = level_count > 1
            && !self.columns.is_empty()
            && self.prior.len() == self.columns.len()
            && self.columns.iter().all(|column| column.shape == [1, row_count, level_count])
            && scales.is_none_or(|QuantileScales { medians, scales }| {
                scales.len() == row_count && medians.len() == row_count * level_count
            });
        is_valid.then_some(row_count).ok_or_else(|| {
            Error::invalid_input("the columns, prior, levels, medians and scales are inconsistent")
        })
    }

    fn count_row_entries(&self) -> usize {
        self.columns.len() * self.levels.len()
    }
}

/// The awake experts of one row. Padding lanes repeat the last level.
struct QuantileRow<'a, S: Isa> {
    table: &'a QuantileTable<'a>,
    experts: Vec<usize>,
    /// Shape (awake experts, `median.len()`), followed by unused vectors.
    forecasts: Vec<Vector<S>>,
    median: Vec<Vector<S>>,
    radius: f64,
}

impl<'a, S: Isa> QuantileRow<'a, S> {
    fn new(table: &'a QuantileTable<'a>) -> Self {
        let block_count = table.levels.len().div_ceil(LANES);
        Self {
            table,
            experts: Vec::new(),
            forecasts: vec![Vector::zero(); block_count * table.columns.len()],
            median: vec![Vector::zero(); block_count],
            radius: f64::INFINITY,
        }
    }

    #[inline(never)]
    fn load_forecasts(&mut self, row: usize) -> Result<()> {
        kernel!({
            let block_count = self.median.len();
            self.experts.clear();
            for (expert, column) in self.table.columns.iter().enumerate() {
                let blocks = &mut self.forecasts[self.experts.len() * block_count..][..block_count];
                column.view_round(0).load_experts(row, 0, blocks);
                let (mut is_missing, mut is_infinite) = (Mask::splat(true), Mask::splat(false));
                for block in &*blocks {
                    is_missing = is_missing & block.is_nan();
                    is_infinite = is_infinite | block.abs().eq(f64::INFINITY);
                }
                if is_infinite.any() {
                    let reason = "forecast must be finite, got an infinite quantile";
                    return Err(Error::invalid_expert(expert, reason).with_round(row));
                }
                if !is_missing.all() && self.table.prior[expert] > 0.0 {
                    self.experts.push(expert);
                }
            }
            Ok(())
        })
    }

    /// Loads a row and clips it to within one scale of the median. Returns the number of experts
    /// that were clipped.
    #[inline(never)]
    fn load_clipped(&mut self, scales: &QuantileScales, row: usize) -> Result<usize> {
        self.load_forecasts(row)?;
        let level_count = self.table.levels.len();
        let (median, padding) = as_scalars_mut(&mut self.median).split_at_mut(level_count);
        median.copy_from_slice(&scales.medians[row * level_count..][..level_count]);
        padding.fill(median[level_count - 1]);
        let has_majority = self.experts.len() >= MIN_EXPERT_COUNT_FOR_CLIPPING;
        self.radius = if has_majority { scales.scales[row] } else { f64::INFINITY };
        kernel!({
            let (mut clipped_count, block_count) = (0, self.median.len());
            for blocks in self.forecasts.chunks_exact_mut(block_count).take(self.experts.len()) {
                let mut is_clipped = Mask::splat(false);
                for (index, (block, &median)) in blocks.iter_mut().zip(&self.median).enumerate() {
                    let is_used = Mask::first(level_count - index * LANES) & !block.is_nan();
                    let value = is_used.select(*block, median);
                    *block = value.clamp(median - self.radius, median + self.radius);
                    is_clipped = is_clipped | !block.eq(value);
                }
                clipped_count += usize::from(is_clipped.any());
            }
            Ok(clipped_count)
        })
    }

    #[inline(always)]
    fn get_forecast(&self, awake_index: usize) -> &[Vector<S>] {
        &self.forecasts[awake_index * self.median.len()..][..self.median.len()]
    }

    /// Writes one row of `summarize_quantiles`. `scratch` has two vectors per expert.
    #[inline(never)]
    fn write_summary(&self, scratch: &mut [Vector<S>], output: &mut [f64]) {
        kernel!({
            let (median, spreads) = output.split_at_mut(self.table.levels.len());
            let awake_count = self.experts.len();
            let (values, weights) = scratch[..2 * awake_count].split_at_mut(awake_count);
            let mut max_deviation = Vector::zero();
            for (block_index, output) in median.chunks_mut(LANES).enumerate() {
                let mut weight_sum = Vector::zero();
                for (index, &expert) in self.experts.iter().enumerate() {
                    let value = self.get_forecast(index)[block_index];
                    values[index] = value.is_nan().select(0.0, value);
                    weights[index] = value.is_nan().select(0.0, self.table.prior[expert]);
                    weight_sum += weights[index];
                }
                let median =
                    compute_median::<S, LearnerLanes>(values, weights, weight_sum, awake_count);
                for (&value, weight) in values.iter().zip(&*weights) {
                    let deviation = weight.gt(0.0).select((value - median).abs(), 0.0);
                    max_deviation = max_deviation.max(deviation);
                }
                weight_sum.gt(0.0).select(median, f64::NAN).store(output);
            }
            if median.iter().any(|value| value.is_nan()) {
                return output.fill(f64::NAN);
            }
            let (width, max_deviation) =
                ((median[median.len() - 1] - median[0]).abs(), max_deviation.reduce_max());
            let has_majority = awake_count >= MIN_EXPERT_COUNT_FOR_CLIPPING;
            spreads[0] = width + if has_majority { 0.0 } else { max_deviation };
            spreads[1] = max_deviation + MAX_SCALED_OUTCOME * width;
        });
    }

    /// Adds the row's costs to one step of `PoolRule::RelativeLoss`.
    #[inline(never)]
    fn add_costs(&self, levels: &[[f64; LANES]], outcome: f64, scale: f64, sums: &mut [f64]) {
        kernel!({
            let median_cost = self.compute_cost(&self.median, levels, outcome, scale);
            sums[ROW_COUNT] += 1.0;
            sums[REFERENCE_COST] += median_cost;
            for (index, &expert) in self.experts.iter().enumerate() {
                let block = &mut sums[HEADER_LENGTH + 2 * expert..];
                block[0] += self.compute_cost(self.get_forecast(index), levels, outcome, scale);
                block[1] += median_cost;
            }
        });
    }

    /// Returns the mean pinball loss, in scales.
    #[inline(always)]
    fn compute_cost(
        &self,
        forecast: &[Vector<S>],
        levels: &[[f64; LANES]],
        outcome: f64,
        scale: f64,
    ) -> f64 {
        let (level_count, outcome) = (self.table.levels.len(), Vector::splat(outcome));
        let mut sum = Vector::zero();
        for (index, &quantile) in forecast.iter().enumerate() {
            let loss = Pinball::compute_loss(Vector::new(levels[index]), quantile, outcome);
            sum += Mask::first(level_count - index * LANES).select(loss, 0.0);
        }
        sum.sum() / scale / level_count as f64
    }

    /// Writes the members, with shape (`QUANTILE_MEMBER_COUNT`, levels).
    #[inline(never)]
    fn write_members(&self, weights: &[f64], pool: &mut LinearPool, output: &mut [f64]) {
        kernel!({
            let level_count = self.table.levels.len();
            let (median, output) = output.split_at_mut(level_count);
            let (mean, pooled) = output.split_at_mut(level_count);
            median.copy_from_slice(&as_scalars(&self.median)[..level_count]);
            let weight_sum: f64 = self.experts.iter().map(|&expert| weights[expert]).sum();
            let radius = MEAN_RADIUS * self.radius;
            for (block_index, output) in mean.chunks_mut(LANES).enumerate() {
                let (median, mut shift) = (self.median[block_index], Vector::zero());
                for (index, &expert) in self.experts.iter().enumerate() {
                    let deviation = self.get_forecast(index)[block_index] - median;
                    shift += deviation.clamp(-radius, radius) * (weights[expert] / weight_sum);
                }
                (median + shift).store(output);
            }
            pool.clear();
            for (index, &expert) in self.experts.iter().enumerate() {
                let quantiles = as_scalars(self.get_forecast(index));
                pool.add_component(weights[expert] / weight_sum, |level| quantiles[level]);
            }
            pool.write_quantiles::<S>(pooled);
        });
    }
}

/// Writes shape (rows, levels + 2): the median at each level, the spread, and the largest error of
/// the median that is learned. The spread is the median's width, plus the experts' largest deviation
/// if they are too few to be clipped. A row with no forecast at some level is NaN.
pub fn summarize_quantiles(
    options: ExecutionOptions,
    table: &QuantileTable,
    output: &mut [f64],
) -> Result<()> {
    table.validate_shapes(None)?;
    let width = table.levels.len() + 2;
    dispatch!(options.simd_level, S => {
        options.fill_rows(output, width, 4 * table.count_row_entries(), |first_row, chunk| {
            let mut loaded = QuantileRow::<S>::new(table);
            let mut scratch = vec![Vector::zero(); 2 * table.columns.len()];
            for (row, output) in (first_row..).zip(chunk.chunks_exact_mut(width)) {
                loaded.load_forecasts(row)?;
                loaded.write_summary(&mut scratch, output);
            }
            Ok(())
        })
    })
}

/// The counterpart of `add_pool_rows` for `PoolRule::RelativeLoss`.
pub fn add_quantile_rows(
    ExecutionOptions { simd_level, progress, .. }: ExecutionOptions,
    table: &QuantileTable,
    scales: &QuantileScales,
    outcomes: &[f64],
    rows: &[i64],
    steps: &[i64],
    sums: &mut [f64],
) -> Result<()> {
    let row_count = table.validate_shapes(Some(scales))?;
    let (width, levels) = (HEADER_LENGTH + 2 * table.columns.len(), pad_levels(table.levels));
    check_indices(rows, row_count.min(outcomes.len()).min(steps.len()))?;
    check_indices(steps, sums.len() / width)?;
    dispatch!(simd_level, S => {
        let mut loaded = QuantileRow::<S>::new(table);
        for (completed_count, row) in rows.iter().map(|&row| row as usize).enumerate() {
            progress.record_work(completed_count, table.count_row_entries())?;
            let (outcome, scale) = (outcomes[row], scales.scales[row]);
            if !outcome.is_nan() && is_usable_scale(scale, scales.medians[row * table.levels.len()]) {
                loaded.load_clipped(scales, row)?;
                loaded.add_costs(&levels, outcome, scale, &mut sums[steps[row] as usize * width..]);
            }
        }
    });
    Ok(())
}

/// Writes for each row the members' quantiles, with shape (`QUANTILE_MEMBER_COUNT`, levels), and then
/// the number of clipped experts. `weights` has shape (steps, experts), and `steps` one entry per row.
pub fn combine_quantiles(
    options: ExecutionOptions,
    table: &QuantileTable,
    scales: &QuantileScales,
    weights: &[f64],
    steps: &[i64],
    output: &mut [f64],
) -> Result<()> {
    table.validate_shapes(Some(scales))?;
    let (expert_count, width) =
        (table.columns.len(), QUANTILE_MEMBER_COUNT * table.levels.len() + 1);
    check_indices(steps, weights.len() / expert_count)?;
    dispatch!(options.simd_level, S => {
        let grid = LevelGrid::new::<S>(table.levels);
        options.fill_rows(output, width, 16 * table.count_row_entries(), |first_row, chunk| {
            let (mut loaded, mut pool) = (QuantileRow::<S>::new(table), LinearPool::new(&grid));
            for (row, output) in (first_row..).zip(chunk.chunks_exact_mut(width)) {
                if scales.scales[row].is_nan() {
                    output.fill(f64::NAN);
                    continue;
                }
                output[width - 1] = loaded.load_clipped(scales, row)? as f64;
                let weights = &weights[steps[row] as usize * expert_count..];
                loaded.write_members(weights, &mut pool, &mut output[..width - 1]);
            }
            Ok(())
        })
    })
}

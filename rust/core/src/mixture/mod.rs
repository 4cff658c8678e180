//! The pseudo-prediction Ψ = −(1/η) ln Σ w·exp(−η·cost), summed tile by tile.
//!
//! An expert's weight is w = exp(−η·`neg_log_weight`). Log weights are in cost units, so that no
//! rate overflows them. Each column sums both w·exp(−η·cost) and w·(1 − exp(−η·cost)). The first is
//! accurate for a large Ψ, and the second for a small one.

mod prune;
mod pseudo_prediction;

pub(crate) use prune::{ForecastSource, PrunedMixer, Tile};
pub(crate) use pseudo_prediction::{PseudoPrediction, needs_log_space};

use crate::array::Prefetcher;
use crate::simd::{
    Isa, LANES, Mask, Rate, Reduction, Vector, as_scalars, compute_horizontal_sums, kernel,
    reset_buffer, unrolled,
};

/// Below this `exp_sum`, the terms that were flushed to zero may be significant.
const MIN_EXP_SUM: f64 = 1e-250;
/// Terms below exp(−this) times a sum cannot change its last bit, even over a full tile.
const NEGLIGIBLE_LOG_RATIO: f64 = 43.0;
/// The first pass skips weights below exp(−this) times the largest weight of the tile.
pub(crate) const INITIAL_PRUNING_THRESHOLD: f64 = NEGLIGIBLE_LOG_RATIO + 8.0;

#[derive(Clone, Copy)]
struct ColumnSums<S: Isa> {
    /// `exp_sum` is relative to `exp(−η·log_shift)`. It is the shift of the mixture unless
    /// `exp_sum` would underflow.
    log_shift: Vector<S>,
    /// Σ w·exp(−η·cost).
    exp_sum: Vector<S>,
    /// Σ w·(1 − exp(−η·cost)).
    complement_sum: Vector<S>,
}

/// The weighted sums over a set of experts from which Ψ and the weighted mean are computed.
#[derive(Clone)]
pub(crate) struct Mixture<S: Isa> {
    /// The smallest `neg_log_weight`. `weight_sum`, `forecast_sums` and each `complement_sum` are
    /// relative to `exp(−η·log_shift)`.
    log_shift: Vector<S>,
    weight_sum: Vector<S>,
    columns: Vec<ColumnSums<S>>,
    /// Σ w·forecast, with one vector per entry of a forecast.
    forecast_sums: Vec<Vector<S>>,
}

impl<S: Isa> Mixture<S> {
    pub fn new() -> Self {
        Self {
            log_shift: Vector::zero(),
            weight_sum: Vector::zero(),
            columns: Vec::new(),
            forecast_sums: Vec::new(),
        }
    }

    /// Sets all sums to zero. No `neg_log_weight` may be below `log_shift`.
    #[inline(always)]
    pub fn reset_sums(&mut self, log_shift: Vector<S>, column_count: usize, forecast_width: usize) {
        (self.log_shift, self.weight_sum) = (log_shift, Vector::zero());
        reset_buffer(
            &mut self.columns,
            column_count,
            ColumnSums { log_shift, exp_sum: Vector::zero(), complement_sum: Vector::zero() },
        );
        reset_buffer(&mut self.forecast_sums, forecast_width, Vector::zero());
    }

    /// Writes `weights` and adds them to `weight_sum`.
    #[inline(always)]
    pub fn compute_weights(
        &mut self,
        rate: Rate,
        neg_log_weights: &[Vector<S>],
        weights: &mut [Vector<S>],
    ) {
        let (log_shift, mut weight_sum) = (self.log_shift, self.weight_sum);
        for (&neg_log_weight, weight) in neg_log_weights.iter().zip(weights) {
            *weight = (neg_log_weight - log_shift).exp_neg_scaled(rate).0;
            weight_sum += *weight;
        }
        self.weight_sum = weight_sum;
    }

    /// Adds to `column_count` columns from `first_column` on. `costs` is non-negative and has shape
    /// (experts, `column_count`).
    #[inline(always)]
    pub fn add_costs(
        &mut self,
        rate: Rate,
        weights: &[Vector<S>],
        costs: &[Vector<S>],
        first_column: usize,
        column_count: usize,
        prefetcher: &mut Prefetcher,
    ) {
        unrolled!(column_count, {
            let columns = &mut self.columns[first_column..][..column_count];
            for (&weight, costs) in weights.iter().zip(costs.chunks_exact(column_count)) {
                for (column, &cost) in columns.iter_mut().zip(costs) {
                    prefetcher.prefetch_next::<S>();
                    let (exp_term, complement_term) = cost.exp_neg_scaled(rate);
                    column.exp_sum = weight.mul_add(exp_term, column.exp_sum);
                    column.complement_sum = weight.mul_add(complement_term, column.complement_sum);
                }
            }
        });
    }

    /// Sums all columns of a tile with experts in the lanes, and stores the sums with columns in
    /// the lanes. Padding lanes repeat a column.
    #[inline(always)]
    fn sum_costs_into_lanes(
        &mut self,
        eta: f64,
        neg_log_weights: &[Vector<S>],
        weights: &[Vector<S>],
        costs: &[Vector<S>],
        column_count: usize,
    ) {
        let (rate, log_shift) = (Rate::new(eta), self.log_shift);
        self.weight_sum = self.weight_sum.sum().into();
        for first_column in (0..column_count).step_by(LANES) {
            let lane_count = LANES.min(column_count - first_column);
            let [mut exp_sum, mut complement_sum] = [[Vector::zero(); LANES]; 2];
            for lane in 0..lane_count {
                let mut sums = (Vector::zero(), Vector::zero());
                for (expert, &weight) in weights.iter().enumerate() {
                    let (exp_term, complement_term) =
                        costs[expert * column_count + first_column + lane].exp_neg_scaled(rate);
                    sums =
                        (weight.mul_add(exp_term, sums.0), weight.mul_add(complement_term, sums.1));
                }
                (exp_sum[lane], complement_sum[lane]) = sums;
            }
            let valid_lanes = Mask::first(lane_count);
            let exp_sum = compute_first_sums(&exp_sum, lane_count);
            let complement_sum = compute_first_sums(&complement_sum, lane_count);
            let mut column = ColumnSums {
                log_shift,
                exp_sum: valid_lanes.select(exp_sum, exp_sum.first()),
                complement_sum: valid_lanes.select(complement_sum, complement_sum.first()),
            };
            if column.exp_sum.lt(MIN_EXP_SUM).any() {
                for lane in
                    (0..lane_count).filter(|&lane| as_scalars(&[exp_sum])[lane] < MIN_EXP_SUM)
                {
                    let (log_shift, exp_sum) = sum_with_local_shift(
                        eta,
                        Reduction::Horizontal,
                        neg_log_weights,
                        &costs[(first_column + lane).min(costs.len())..],
                        column_count,
                    );
                    let lanes = Mask::only(lane) | (!valid_lanes & Mask::splat(lane == 0));
                    column.log_shift = lanes.select(log_shift, column.log_shift);
                    column.exp_sum = lanes.select(exp_sum, column.exp_sum);
                }
            }
            self.columns.push(column);
        }
    }

    #[inline(always)]
    pub fn add_means(&mut self, weights: &[Vector<S>], forecasts: &[Vector<S>]) {
        let forecast_width = self.forecast_sums.len();
        for (entry, forecast_sum) in self.forecast_sums.iter_mut().enumerate() {
            let mut sum = *forecast_sum;
            for (expert, &weight) in weights.iter().enumerate() {
                sum = weight.mul_add(forecasts[expert * forecast_width + entry], sum);
            }
            *forecast_sum = sum;
        }
    }

    /// Applies `reduction` to all sums. Returns whether a column underflowed.
    #[inline(always)]
    pub fn reduce_sums(&mut self, reduction: Reduction) -> bool {
        self.weight_sum = reduction.sum(self.weight_sum);
        for forecast_sum in &mut self.forecast_sums {
            *forecast_sum = reduction.sum(*forecast_sum);
        }
        let mut min_value = Vector::splat(1.0);
        for column in &mut self.columns {
            (column.exp_sum, column.complement_sum) =
                (reduction.sum(column.exp_sum), reduction.sum(column.complement_sum));
            min_value = min_value.min(column.exp_sum);
        }
        min_value.lt(MIN_EXP_SUM).any()
    }

    /// Recomputes each underflowed column in the range with its own shift. Call after
    /// `reduce_sums`.
    #[inline(always)]
    fn recompute_underflowed_columns(
        &mut self,
        eta: f64,
        neg_log_weights: &[Vector<S>],
        costs: &[Vector<S>],
        first_column: usize,
        column_count: usize,
    ) {
        for (index, column) in self.columns[first_column..][..column_count].iter_mut().enumerate() {
            let has_underflow = column.exp_sum.lt(MIN_EXP_SUM);
            if has_underflow.any() {
                let (log_shift, exp_sum) = sum_with_local_shift(
                    eta,
                    Reduction::Vertical,
                    neg_log_weights,
                    &costs[index.min(costs.len())..],
                    column_count,
                );
                column.log_shift = has_underflow.select(log_shift, column.log_shift);
                column.exp_sum = has_underflow.select(exp_sum, column.exp_sum);
            }
        }
    }

    /// Copies the sums of `other` in `lanes`.
    #[inline(always)]
    pub fn copy_lanes(&mut self, lanes: Mask<S>, other: &Self) {
        self.log_shift = lanes.select(other.log_shift, self.log_shift);
        self.weight_sum = lanes.select(other.weight_sum, self.weight_sum);
        for (target, source) in self.columns.iter_mut().zip(&other.columns) {
            target.log_shift = lanes.select(source.log_shift, target.log_shift);
            target.exp_sum = lanes.select(source.exp_sum, target.exp_sum);
            target.complement_sum = lanes.select(source.complement_sum, target.complement_sum);
        }
        for (target, &forecast_sum) in self.forecast_sums.iter_mut().zip(&other.forecast_sums) {
            *target = lanes.select(forecast_sum, *target);
        }
    }

    /// Returns the pruning threshold that each lane's sums require, or `None` if
    /// `INITIAL_PRUNING_THRESHOLD` suffices in all lanes.
    #[inline(always)]
    fn compute_required_threshold(&self, eta: f64, reduction: Reduction) -> Option<Vector<S>> {
        let (mut min_sum, mut max_shift_gap) = (Vector::splat(1.0), Vector::zero());
        for column in &self.columns {
            min_sum = min_sum.min(column.exp_sum.min(column.complement_sum));
            max_shift_gap = max_shift_gap.max(column.log_shift - self.log_shift);
        }
        for forecast_sum in &self.forecast_sums {
            min_sum = min_sum.min(forecast_sum.abs());
        }
        let (min_sum, max_shift_gap) =
            (reduction.reduce_min(min_sum), reduction.reduce_max(max_shift_gap));
        let needs_more_experts = min_sum
            .lt((NEGLIGIBLE_LOG_RATIO - INITIAL_PRUNING_THRESHOLD).exp())
            | max_shift_gap.gt(0.0);
        if !needs_more_experts.any() {
            return None;
        }
        // A `complement_sum` is not resolved below the smallest representable weight.
        let neg_ln_min_sum = max_shift_gap.mul_add(eta, -min_sum.max(1e-308).ln());
        Some(needs_more_experts.select(
            (neg_ln_min_sum + NEGLIGIBLE_LOG_RATIO).max(INITIAL_PRUNING_THRESHOLD),
            INITIAL_PRUNING_THRESHOLD,
        ))
    }

    /// Adds the sums of `other`, which covers a disjoint set of experts.
    #[inline(never)]
    pub fn merge(&mut self, other: &Self, eta: f64) {
        kernel!({
            let (log_shift, self_scale, other_scale) =
                align_shifts(self.log_shift, other.log_shift, eta);
            for (target, source) in self.columns.iter_mut().zip(&other.columns) {
                let has_common_shift = (target.log_shift.eq(self.log_shift)
                    & source.log_shift.eq(other.log_shift))
                .all();
                let (log_shift, self_exp_scale, other_exp_scale) = if has_common_shift {
                    (log_shift, self_scale, other_scale)
                } else {
                    align_shifts(target.log_shift, source.log_shift, eta)
                };
                target.log_shift = log_shift;
                target.exp_sum = target.exp_sum * self_exp_scale + source.exp_sum * other_exp_scale;
                target.complement_sum =
                    target.complement_sum * self_scale + source.complement_sum * other_scale;
            }
            for (target, &forecast_sum) in self.forecast_sums.iter_mut().zip(&other.forecast_sums) {
                *target = *target * self_scale + forecast_sum * other_scale;
            }
            (self.log_shift, self.weight_sum) =
                (log_shift, self.weight_sum * self_scale + other.weight_sum * other_scale);
        });
    }

    /// Writes Ψ in the layout of the columns.
    #[inline(never)]
    pub fn write_mix_costs(&self, eta: f64, output: &mut Vec<Vector<S>>) {
        kernel!({
            output.clear();
            let inverse_weight_sum = 1.0 / self.weight_sum;
            for column in &self.columns {
                let exp_mean = column.exp_sum * inverse_weight_sum;
                let complement_mean = column.complement_sum * inverse_weight_sum;
                let uses_complement = complement_mean.lt(0.5);
                let selected_mean = uses_complement.select(1.0 - complement_mean, exp_mean);
                let neg_ln_mean = selected_mean.gt(0.0).select(
                    selected_mean.neg_ln(complement_mean.lt(0.01), complement_mean),
                    f64::INFINITY,
                );
                output.push(neg_ln_mean.mul_add(
                    1.0 / eta,
                    uses_complement.select(0.0, column.log_shift - self.log_shift),
                ));
            }
        });
    }

    /// Sets the sums from `sums`, which holds the weight sum and then the forecast sums.
    #[inline(always)]
    pub fn set_means(&mut self, log_shift: Vector<S>, sums: &[Vector<S>]) {
        (self.log_shift, self.weight_sum) = (log_shift, sums[0]);
        self.forecast_sums.clear();
        self.forecast_sums.extend_from_slice(&sums[1..]);
    }

    /// Writes the weighted mean of the forecasts.
    #[inline(always)]
    pub fn write_means(&self, output: &mut [Vector<S>]) {
        for (&sum, output) in self.forecast_sums.iter().zip(output) {
            *output = sum / self.weight_sum;
        }
    }
}

/// Returns the sum of `rows[i]` in lane i, for the first `row_count` rows.
#[inline(always)]
fn compute_first_sums<S: Isa>(rows: &[Vector<S>; LANES], row_count: usize) -> Vector<S> {
    let mut subvectors = [Vector::zero(); LANES];
    for (subvector, row) in subvectors.iter_mut().zip(rows) {
        *subvector = row.get_subvector(0);
    }
    let [a, b, c, d, ..] = subvectors;
    let sums = if row_count <= 4 {
        compute_horizontal_sums([a, b, c, d])
    } else {
        compute_horizontal_sums(subvectors)
    };
    Vector::from_subvectors(
        #[inline(always)]
        |_| sums,
    )
}

/// Returns the minimum of `neg_log_weight` + cost, and `exp_sum` relative to that shift.
#[inline(always)]
fn sum_with_local_shift<S: Isa>(
    eta: f64,
    reduction: Reduction,
    neg_log_weights: &[Vector<S>],
    costs: &[Vector<S>],
    cost_stride: usize,
) -> (Vector<S>, Vector<S>) {
    let mut min_value = Vector::splat(f64::MAX);
    for (expert, &neg_log_weight) in neg_log_weights.iter().enumerate() {
        min_value = min_value.min(neg_log_weight + costs[expert * cost_stride]);
    }
    let (log_shift, mut exp_sum) = (reduction.reduce_min(min_value), Vector::zero());
    for (expert, &neg_log_weight) in neg_log_weights.iter().enumerate() {
        exp_sum +=
            ((log_shift - (neg_log_weight + costs[expert * cost_stride])) * eta).exp_bounded();
    }
    (log_shift, reduction.sum(exp_sum))
}

/// Returns the smaller of two shifts, and the factors that convert sums at `a` and at `b` to it.
#[inline(always)]
fn align_shifts<S: Isa>(a: Vector<S>, b: Vector<S>, eta: f64) -> (Vector<S>, Vector<S>, Vector<S>) {
    let (is_a_smaller, factor) = (a.le(b), ((a - b).abs() * -eta).exp_bounded());
    (a.min(b), is_a_smaller.select(1.0, factor), is_a_smaller.select(factor, 1.0))
}

//! The weighted median over the experts. It depends neither on their order nor on the lane axis.

use super::Round;
use crate::simd::{Isa, LaneAxis, MAX_EXPERTS_FOR_LEARNER_LANES, Vector, ensure_length, kernel};

/// A cumulative weight whose share is within this distance of a half counts as exactly half.
const HALF_WEIGHT_TOLERANCE: f64 = 1e-12;

/// Returns the midpoint of the lower and the upper weighted median of finite `values`. `weights`
/// sum to `weight_sum`, which must be positive, and are zero in the padding lanes.
#[inline(always)]
pub(crate) fn compute_median<S: Isa, A: LaneAxis>(
    values: &[Vector<S>],
    weights: &[Vector<S>],
    weight_sum: Vector<S>,
    expert_count: usize,
) -> Vector<S> {
    let lower_rank = weight_sum * (0.5 - HALF_WEIGHT_TOLERANCE);
    let upper_rank = weight_sum * (0.5 + HALF_WEIGHT_TOLERANCE);
    let values = &values[..weights.len()];
    let [lower, upper] = if A::HAS_ONE_LEARNER && expert_count > MAX_EXPERTS_FOR_LEARNER_LANES {
        let [lower, upper] = search_ranks(values, weights, lower_rank.first(), upper_rank.first());
        [Vector::splat(lower), Vector::splat(upper)]
    } else {
        // The rank of a value is the weight at or below it. Counting needs no branch.
        let (mut lower, mut upper) = (Vector::splat(f64::INFINITY), Vector::splat(f64::INFINITY));
        for &value in values {
            let mut rank = Vector::zero();
            for expert in 0..expert_count {
                let is_counted = A::get_expert(values, expert).le(value);
                rank += is_counted.select(A::get_expert(weights, expert), 0.0);
            }
            lower = rank.ge(lower_rank).select(lower.min(value), lower);
            upper = rank.ge(upper_rank).select(upper.min(value), upper);
        }
        [A::reduce_min(lower), A::reduce_min(upper)]
    };
    lower * 0.5 + upper * 0.5
}

/// The values of one learner on both sides of a pivot. Values without a weight are ignored.
struct Partition {
    /// The weight at or below the pivot.
    rank: f64,
    max_below: f64,
    min_above: f64,
}

#[inline(never)]
fn partition_values<S: Isa>(values: &[Vector<S>], weights: &[Vector<S>], pivot: f64) -> Partition {
    kernel!({
        let mut rank = Vector::<S>::zero();
        let mut max_below = Vector::<S>::splat(f64::NEG_INFINITY);
        let mut min_above = Vector::<S>::splat(f64::INFINITY);
        for (&value, &weight) in values.iter().zip(weights) {
            let (is_below, has_weight) = (value.le(pivot), weight.gt(0.0));
            rank += is_below.select(weight, 0.0);
            max_below = max_below.max((is_below & has_weight).select(value, f64::NEG_INFINITY));
            min_above = min_above.min((!is_below & has_weight).select(value, f64::INFINITY));
        }
        Partition {
            rank: rank.sum(),
            max_below: max_below.reduce_max(),
            min_above: min_above.reduce_min(),
        }
    })
}

/// Returns the smallest values that reach two nearly equal ranks, by interpolation search. Each
/// pass moves an end of the bracket to one of the values.
#[inline(never)]
fn search_ranks<S: Isa>(
    values: &[Vector<S>],
    weights: &[Vector<S>],
    lower_rank: f64,
    upper_rank: f64,
) -> [f64; 2] {
    // The weight below `low`, and the weight at or below `high`.
    let (mut low_rank, mut high_rank) = (0.0, lower_rank + upper_rank);
    let (mut low, mut high, mut next) = (f64::NEG_INFINITY, f64::INFINITY, f64::INFINITY);
    let (mut pivot, mut step_count) = (values[0].first(), 0);
    while low < high {
        let Partition { rank, max_below, min_above } = partition_values(values, weights, pivot);
        if rank >= lower_rank {
            (high, high_rank, next) = (max_below, rank, min_above);
        } else {
            (low, low_rank) = (min_above, rank);
        }
        if low == f64::NEG_INFINITY {
            low = partition_values(values, weights, f64::NEG_INFINITY).min_above;
        } else if high == f64::INFINITY {
            high = partition_values(values, weights, f64::INFINITY).max_below;
        }
        // Interpolation is slow on skewed values, so every third step bisects.
        step_count += 1;
        let fraction = if step_count % 3 == 0 {
            0.5
        } else {
            (lower_rank - low_rank) / (high_rank - low_rank)
        };
        pivot = (low * (1.0 - fraction) + high * fraction).min(high.next_down()).max(low);
    }
    let mut upper = high;
    while high_rank < upper_rank && next.is_finite() {
        let partition = partition_values(values, weights, next);
        (upper, high_rank, next) = (next, partition.rank, partition.min_above);
    }
    [high, upper]
}

impl<S: Isa, A: LaneAxis> Round<'_, S, A> {
    /// Writes the weighted median of each entry of forecasts with the experts in the lanes.
    #[inline(never)]
    pub fn write_medians(
        &self,
        weights: &[Vector<S>],
        weight_sum: &Vector<S>,
        scratch: &mut Vec<Vector<S>>,
        medians: &mut [f64],
    ) {
        kernel!({
            let (width, column) =
                (self.objective.forecast_width, ensure_length(scratch, weights.len()));
            for entry in 0..width {
                for (index, value) in column.iter_mut().enumerate() {
                    *value = self.forecasts[index * width + entry];
                }
                let median =
                    compute_median::<S, A>(column, weights, *weight_sum, self.expert_count);
                A::store_entry(medians, entry, median);
            }
        });
    }
}

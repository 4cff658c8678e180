//! The operations of `ForecastLayout::ExpertsInLanes`.

use crate::simd::{
    Isa, LANES, Mask, Vector, as_scalars, compute_horizontal_sums, kernel, unrolled,
};

#[inline(always)]
pub(super) fn pack_forecasts<S: Isa>(
    values: &[f64],
    forecast_count: usize,
    group: &mut [Vector<S>],
) {
    let width = group.len();
    for (entry_index, entry) in group.iter_mut().enumerate() {
        let mut lanes = Vector::splat(values[entry_index]);
        for expert in 1..forecast_count {
            lanes = Mask::first(expert).select(lanes, values[expert * width + entry_index]);
        }
        *entry = lanes;
    }
}

#[inline(always)]
pub(super) fn find_missing<S: Isa>(group: &[Vector<S>]) -> Mask<S> {
    let mut is_missing = Mask::splat(true);
    for entry in group {
        is_missing = is_missing & entry.is_nan();
    }
    is_missing
}

#[inline(always)]
pub(super) fn fill_masked<S: Isa>(group: &mut [Vector<S>], is_kept: Mask<S>, value: f64) {
    for entry in group {
        *entry = is_kept.select(*entry, value);
    }
}

#[inline(never)]
pub(super) fn compute_weighted_mean<S: Isa>(
    forecasts: &[Vector<S>],
    weights: &[Vector<S>],
    weight_sum: f64,
    max_value: f64,
    output: &mut [f64],
) {
    kernel!({
        let width = output.len();
        unrolled!(width, {
            for (block_index, output) in output[..width].chunks_mut(LANES).enumerate() {
                let first_entry = block_index * LANES;
                let sums = match output.len() {
                    ..=2 => compute_weighted_sums::<S, 2>(forecasts, width, first_entry, weights),
                    3..=4 => compute_weighted_sums::<S, 4>(forecasts, width, first_entry, weights),
                    _ => compute_weighted_sums::<S, LANES>(forecasts, width, first_entry, weights),
                };
                (sums / weight_sum).min(max_value).store(output);
            }
        });
    });
}

/// Returns the weighted sum of entry `first_entry` + i in lane i, for N entries. Padding lanes
/// repeat an entry.
#[inline(always)]
fn compute_weighted_sums<S: Isa, const N: usize>(
    forecasts: &[Vector<S>],
    width: usize,
    first_entry: usize,
    weights: &[Vector<S>],
) -> Vector<S> {
    let mut sums = [Vector::zero(); N];
    for (group_index, &weight) in weights.iter().enumerate() {
        let entries = &forecasts[group_index * width + first_entry..(group_index + 1) * width];
        if let Some(entries) = entries.first_chunk::<N>() {
            for (sum, entry) in sums.iter_mut().zip(entries) {
                *sum = entry.mul_add(weight, *sum);
            }
        } else {
            for (entry_index, sum) in sums.iter_mut().enumerate() {
                *sum = entries[entry_index.min(entries.len() - 1)].mul_add(weight, *sum);
            }
        }
    }
    compute_horizontal_sums(sums)
}

#[inline(always)]
pub(super) fn compute_dot_products<S: Isa>(
    forecasts: &[Vector<S>],
    predictions: &[Vector<S>],
    gradients: &[Vector<S>],
    prediction_index: usize,
    nonzero_entry: Option<usize>,
    output: &mut [Vector<S>],
) -> f64 {
    let (width, mut product) = (predictions.len(), Vector::<S>::zero());
    output.fill(Vector::zero());
    for entry_index in nonzero_entry.map_or(0..width, |entry_index| entry_index..entry_index + 1) {
        let derivative = as_scalars(gradients)[entry_index * LANES + prediction_index];
        if derivative != 0.0 {
            product =
                Vector::splat(as_scalars(predictions)[entry_index * LANES + prediction_index])
                    .mul_add(derivative, product);
            for (group_index, output) in output.iter_mut().enumerate() {
                *output = forecasts[group_index * width + entry_index].mul_add(derivative, *output);
            }
        }
    }
    product.first()
}

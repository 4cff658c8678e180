//! The normalized weights that `keep_weights` requests. No prediction depends on this module.
//!
//! A kernel that has all experts of a round stores their weights directly. Otherwise each block of
//! experts stores negative log weights in the output, and a second pass normalizes each row.

use crate::array::store_rows;
use crate::simd::{
    Isa, LANES, Rate, Vector, as_scalars, as_scalars_mut, ensure_length, kernel, reduce_min,
};

/// Replaces each negative log weight by exp(−η·(value − `log_shift`)).
#[inline(always)]
pub(super) fn exponentiate_weights<S: Isa>(
    values: &mut [Vector<S>],
    log_shift: Vector<S>,
    eta: f64,
) {
    let rate = Rate::new(eta);
    for value in values {
        *value = (*value - log_shift).exp_neg_scaled(rate).0;
    }
}

/// Normalizes `weights`, which have one vector of rounds per expert, and stores them in `output`,
/// of shape (rounds, experts).
#[inline(never)]
pub(super) fn store_normalized_weights<S: Isa>(weights: &mut [Vector<S>], output: &mut [f64]) {
    kernel!({
        let mut sum = Vector::zero();
        for &weight in &*weights {
            sum += weight;
        }
        let scale = 1.0 / sum;
        for weight in &mut *weights {
            *weight *= scale;
        }
        store_rows(weights, output);
    });
}

/// Stores `log_shift` − ln(weight)/η in the columns from `first_column` on, with one row per lane.
#[inline(never)]
pub(super) fn store_neg_log_weights<S: Isa>(
    weights: &[Vector<S>],
    log_shift: &Vector<S>,
    eta: f64,
    rows: &mut [&mut [f64]],
    first_column: usize,
) {
    kernel!({
        for (column, weight) in (first_column..).zip(weights) {
            let neg_log_weights = (*log_shift - weight.ln() / eta).lanes();
            for (row, value) in rows.iter_mut().zip(neg_log_weights) {
                row[column] = value;
            }
        }
    });
}

/// Stores one vector of experts in `row`, without the padding lanes.
#[inline(always)]
pub(super) fn store_expert_vector<S: Isa>(values: Vector<S>, row: &mut [f64], vector_index: usize) {
    let end = row.len().min((vector_index + 1) * LANES);
    values.store(&mut row[vector_index * LANES..end]);
}

/// Turns each row of negative log weights into normalized weights. `rows` has shape
/// (rounds, `expert_count`), and each row has a finite entry.
#[inline(never)]
pub(super) fn normalize_weight_rows<S: Isa>(
    rows: &mut [f64],
    expert_count: usize,
    eta: f64,
    scratch: &mut Vec<Vector<S>>,
) {
    kernel!({
        let values = ensure_length(scratch, expert_count.div_ceil(LANES));
        for row in rows.chunks_exact_mut(expert_count) {
            values[values.len() - 1] = f64::INFINITY.into();
            as_scalars_mut(values)[..expert_count].copy_from_slice(row);
            exponentiate_weights(values, reduce_min(values).reduce_min().into(), eta);
            let mut sum = Vector::zero();
            for &weight in &*values {
                sum += weight;
            }
            let scale = 1.0 / sum.sum();
            for (output, weight) in row.iter_mut().zip(as_scalars(values)) {
                *output = weight * scale;
            }
        }
    });
}

//! The operations of `ForecastLayout::ClassesInLanes`.

use crate::array::ArrayView;
use crate::simd::{Isa, LANES, Mask, Vector, as_scalars, as_scalars_mut, dot, kernel};

/// One row of vectors per forecast. The padding lanes at the end of a row hold zero.
#[derive(Clone, Copy)]
pub(crate) struct ClassRows {
    pub class_count: usize,
}

impl ClassRows {
    /// Returns the number of vectors in a row.
    #[inline(always)]
    pub fn get_vectors_per_row(self) -> usize {
        self.class_count.div_ceil(LANES)
    }

    /// Returns the valid lanes of a row's last vector.
    #[inline(always)]
    pub fn get_tail_mask<S: Isa>(self) -> Mask<S> {
        Mask::first((self.class_count - 1) % LANES + 1)
    }

    #[inline(never)]
    pub(super) fn load_round<S: Isa>(
        self,
        view: &ArrayView,
        round: usize,
        first_expert: usize,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            let (view, row_length, tail_mask) =
                (view.view_round(round), self.get_vectors_per_row(), self.get_tail_mask());
            for (expert, row) in (first_expert..).zip(output.chunks_exact_mut(row_length)) {
                view.load_experts(expert, 0, row);
                row[row_length - 1] = tail_mask.select(row[row_length - 1], 0.0);
            }
        });
    }

    #[inline(always)]
    pub(super) fn find_missing<S: Isa>(self, group: &[Vector<S>]) -> Mask<S> {
        let mut is_missing = Mask::splat(false);
        for (expert, row) in group.chunks_exact(self.get_vectors_per_row()).enumerate() {
            if as_scalars(row)[..self.class_count].iter().all(|entry| entry.is_nan()) {
                is_missing = is_missing | Mask::only(expert);
            }
        }
        is_missing
    }

    #[inline(always)]
    pub(super) fn fill_masked<S: Isa>(self, group: &mut [Vector<S>], is_kept: Mask<S>, value: f64) {
        let is_kept = [is_kept.select(1.0, 0.0)];
        for (row, &is_kept) in
            group.chunks_exact_mut(self.get_vectors_per_row()).zip(as_scalars(&is_kept))
        {
            if is_kept == 0.0 {
                as_scalars_mut(row)[..self.class_count].fill(value);
            }
        }
    }

    #[inline(never)]
    pub(super) fn compute_weighted_mean<S: Isa>(
        self,
        forecasts: &[Vector<S>],
        weights: &[Vector<S>],
        weight_sum: f64,
        max_value: f64,
        output: &mut [f64],
    ) {
        kernel!({
            let (row_length, scale) = (self.get_vectors_per_row(), 1.0 / weight_sum);
            let weights = &as_scalars(weights)[..forecasts.len() / row_length];
            let (full_blocks, remainder) = output.as_chunks_mut::<{ 4 * LANES }>();
            for (block_index, output) in full_blocks.iter_mut().enumerate() {
                write_sums::<S, 4>(
                    &forecasts[4 * block_index..],
                    row_length,
                    weights,
                    scale,
                    max_value,
                    output,
                );
            }
            let forecasts = &forecasts[4 * full_blocks.len()..];
            match remainder.len().div_ceil(LANES) {
                0 => {}
                1 => {
                    write_sums::<S, 1>(forecasts, row_length, weights, scale, max_value, remainder);
                }
                2 => {
                    write_sums::<S, 2>(forecasts, row_length, weights, scale, max_value, remainder);
                }
                3 => {
                    write_sums::<S, 3>(forecasts, row_length, weights, scale, max_value, remainder);
                }
                _ => {
                    write_sums::<S, 4>(forecasts, row_length, weights, scale, max_value, remainder);
                }
            }
        });
    }

    #[inline(never)]
    pub(super) fn compute_dot_products<S: Isa>(
        self,
        forecasts: &[Vector<S>],
        predictions: &[Vector<S>],
        gradients: &[Vector<S>],
        prediction_index: usize,
        nonzero_entry: Option<usize>,
        output: &mut [Vector<S>],
    ) -> f64 {
        kernel!({
            let row_length = self.get_vectors_per_row();
            let (predictions, gradients) = (
                &predictions[prediction_index * row_length..][..row_length],
                &gradients[prediction_index * row_length..][..row_length],
            );
            for (group, output) in forecasts.chunks(LANES * row_length).zip(output) {
                *output = Vector::zero();
                for (lane, row) in group.chunks_exact(row_length).enumerate() {
                    *output = Mask::first(lane)
                        .select(*output, compute_dot_product(row, gradients, nonzero_entry));
                }
            }
            compute_dot_product(predictions, gradients, nonzero_entry)
        })
    }
}

/// Writes the weighted sums of the first N vectors of the rows, times `scale` and capped.
#[inline(always)]
fn write_sums<S: Isa, const N: usize>(
    forecasts: &[Vector<S>],
    row_length: usize,
    weights: &[f64],
    scale: f64,
    max_value: f64,
    output: &mut [f64],
) {
    let mut sums = [Vector::zero(); N];
    for (expert, &weight) in weights.iter().enumerate() {
        for (sum, vector) in sums.iter_mut().zip(&forecasts[expert * row_length..][..N]) {
            *sum = vector.mul_add(weight, *sum);
        }
    }
    for (vector_index, &sum) in sums.iter().enumerate() {
        let end = output.len().min((vector_index + 1) * LANES);
        (sum * scale).min(max_value).store(&mut output[vector_index * LANES..end]);
    }
}

#[inline(always)]
fn compute_dot_product<S: Isa>(
    row: &[Vector<S>],
    gradients: &[Vector<S>],
    nonzero_entry: Option<usize>,
) -> f64 {
    if let Some(entry_index) = nonzero_entry {
        as_scalars(row)[entry_index] * as_scalars(gradients)[entry_index]
    } else {
        dot(row, gradients).sum()
    }
}

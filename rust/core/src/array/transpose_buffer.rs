//! Row-major copies of rounds from a column-major array, such as the columns of a data frame.

use std::ops::Range;

use super::{ArrayView, Dtype, store::store_strided_rows, store_rows};
use crate::simd::{Isa, LANES, SimdLevel, Vector, dispatch, ensure_length, kernel};

/// The approximate entries in a buffer. It holds at least `LANES` rounds.
const BUFFER_ENTRIES: usize = 1 << 14;
/// Larger rounds are read in place.
const MAX_ENTRIES_PER_ROUND: usize = 1 << 22;
/// Vectors that are transposed together, so that they stay in the L1 cache.
const TRANSPOSE_TILE_VECTORS: usize = 128;

/// A row-major copy of consecutive rounds. Reading them in place would take one load per element.
pub(crate) struct TransposeBuffer {
    /// The maximum number of rounds per call of `transpose_rounds`.
    pub round_capacity: usize,
    values: Vec<f64>,
    simd_level: SimdLevel,
}

impl TransposeBuffer {
    /// Returns a buffer if `view` is column-major and benefits from one.
    pub fn try_new(view: &ArrayView, simd_level: SimdLevel) -> Option<Self> {
        let (round_count, round_size) = (view.shape[0], view.shape[1] * view.shape[2]);
        let is_column_major =
            matches!((view.dtype, view.strides[0]), (Dtype::F64, 8) | (Dtype::F32, 4));
        let round_capacity = (BUFFER_ENTRIES / round_size).max(1).next_multiple_of(LANES);
        (is_column_major
            && round_count >= LANES
            && (2..=MAX_ENTRIES_PER_ROUND).contains(&round_size))
        .then(|| Self { round_capacity, values: Vec::new(), simd_level })
    }

    /// Returns a view with the shape and indices of `view`, in which only `rounds` can be read.
    pub fn transpose_rounds(&mut self, view: &ArrayView, rounds: Range<usize>) -> ArrayView<'_> {
        let round_size = view.shape[1] * view.shape[2];
        // The padding allows full-vector loads of the last round.
        self.values.resize(rounds.len() * round_size + LANES, 0.0);
        let (first_round, rows) = (rounds.start, &mut self.values[..rounds.len() * round_size]);
        dispatch!(self.simd_level, S => write_rows::<S>(view, first_round, rows));
        let origin = (first_round * round_size * size_of::<f64>()).wrapping_neg();
        ArrayView { origin, ..ArrayView::from_slice(&self.values, view.shape) }
    }
}

/// Fills `rows` with the rounds from `first_round` on.
#[inline(never)]
fn write_rows<S: Isa>(view: &ArrayView, first_round: usize, rows: &mut [f64]) {
    let (round_size, columns) = (view.shape[1] * view.shape[2], &mut Vec::<Vector<S>>::new());
    kernel!({
        let ([_, expert_count, forecast_width], tile_experts) =
            (view.shape, TRANSPOSE_TILE_VECTORS.div_ceil(view.shape[2]));
        for (block_index, rows) in rows.chunks_mut(LANES * round_size).enumerate() {
            for first_expert in (0..expert_count).step_by(tile_experts) {
                let columns = ensure_length(
                    columns,
                    tile_experts.min(expert_count - first_expert) * forecast_width,
                );
                view.load_rounds(
                    first_round + block_index * LANES,
                    rows.len() / round_size,
                    first_expert,
                    columns,
                );
                if columns.len() == round_size {
                    store_rows(columns, rows);
                } else {
                    store_strided_rows(
                        columns,
                        &mut rows[first_expert * forecast_width..],
                        round_size,
                    );
                }
            }
        }
    });
}

//! Copies of selected rows of a table column, for one learner or for one learner per lane.

use super::{ArrayView, Dtype, Element};
use crate::simd::{Isa, LANES, Vector, kernel, transpose};

/// Indices of rows, and whether each is one more than its predecessor.
#[derive(Clone, Copy, Default)]
pub(crate) struct RowSelection<'a> {
    indices: &'a [i64],
    is_contiguous: bool,
}

impl<'a> RowSelection<'a> {
    pub fn new(indices: &'a [i64]) -> Self {
        // The loop has no early exit, so that it vectorizes.
        let gaps = indices.array_windows().fold(0, |gaps, [a, b]| gaps | (b - a - 1));
        Self { indices, is_contiguous: gaps == 0 }
    }

    /// Returns the row after the last one if the rows are contiguous.
    pub fn get_next_contiguous_row(&self) -> Option<usize> {
        self.indices.last().filter(|_| self.is_contiguous).map(|&row| row as usize + 1)
    }
}

impl ArrayView<'_> {
    /// Copies the first expert's forecast in each of `rows` to rows `output_stride` apart. A tight
    /// loop down one column keeps the most cache misses in flight.
    pub(crate) fn gather_rows(&self, rows: RowSelection, output: &mut [f64], output_stride: usize) {
        for entry in 0..self.shape[2] {
            let pairs = output[entry..].iter_mut().step_by(output_stride).zip(rows.indices);
            if matches!(self.dtype, Dtype::F64) {
                pairs.for_each(|(output, &row)| {
                    *output =
                        f64::read_scalar(&self.bytes[self.get_offset([row as usize, 0, entry])..]);
                });
            } else {
                pairs.for_each(|(output, &row)| *output = self.get([row as usize, 0, entry]));
            }
        }
    }

    /// As `gather_rows` for point forecasts, with each selection in its own lane. All selections have
    /// the same length.
    #[inline(never)]
    pub(crate) fn gather_lanes<S: Isa>(
        &self,
        selections: &[RowSelection; LANES],
        output: &mut [f64],
        output_stride: usize,
    ) {
        let is_contiguous = selections.iter().all(|rows| rows.is_contiguous);
        let copied_count = match (self.dtype, self.strides[0]) {
            (Dtype::F64, 8) if is_contiguous => {
                self.transpose_lanes::<S, f64>(selections, output, output_stride)
            }
            (Dtype::F32, 4) if is_contiguous => {
                self.transpose_lanes::<S, f32>(selections, output, output_stride)
            }
            _ => 0,
        };
        if copied_count < selections[0].indices.len() {
            for (lane, rows) in selections.iter().enumerate() {
                let rest = RowSelection { indices: &rows.indices[copied_count..], ..*rows };
                self.gather_rows(
                    rest,
                    &mut output[copied_count * output_stride + lane..],
                    output_stride,
                );
            }
        }
    }

    /// Copies contiguous rows in squares of eight by eight, and returns the number of rows copied.
    #[inline(always)]
    fn transpose_lanes<S: Isa, T: Element>(
        &self,
        selections: &[RowSelection; LANES],
        output: &mut [f64],
        output_stride: usize,
    ) -> usize {
        let row_count = selections[0].indices.len();
        if row_count < LANES {
            return 0;
        }
        let sources = selections.map(|rows| {
            &self.bytes[self.get_offset([rows.indices[0] as usize, 0, 0])..]
                [..row_count * size_of::<T>()]
        });
        kernel!({
            for first_row in (0..row_count).step_by(LANES) {
                // The last square overlaps its predecessor.
                let first_row = first_row.min(row_count - LANES);
                let mut square = [Vector::<S>::zero(); LANES];
                for (vector, source) in square.iter_mut().zip(&sources) {
                    *vector = T::read_vector(&source[first_row * size_of::<T>()..]);
                }
                for (index, vector) in transpose(square).iter().enumerate() {
                    output[(first_row + index) * output_stride..][..LANES]
                        .copy_from_slice(&vector.lanes());
                }
            }
            row_count
        })
    }
}

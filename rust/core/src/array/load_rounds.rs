//! Loads of consecutive rounds, with rounds in the lanes.

use super::gather::{MAX_PACKED_WIDTH, StridedRange};
use super::{ArrayView, Dtype, Element};
use crate::simd::{Isa, LANES, Vector, as_scalars_mut, kernel, prefetch};

impl ArrayView<'_> {
    /// Fills `output`, of shape (experts, forecast width), with the experts from `first_expert` on.
    /// Lane i holds round `first_round` + i, and lanes from `round_count` on repeat a round.
    #[inline(never)]
    pub(crate) fn load_rounds<S: Isa>(
        &self,
        first_round: usize,
        round_count: usize,
        first_expert: usize,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            let ([round_stride, expert_stride, entry_stride], width) =
                (self.strides, self.shape[2]);
            let start = self.get_offset([first_round, first_expert, 0]);
            match (self.dtype, round_stride) {
                _ if round_count < S::LANES => {}
                (Dtype::F64, 8) => return self.load_column_major::<S, f64>(start, output),
                (Dtype::F32, 4) => return self.load_column_major::<S, f32>(start, output),
                (Dtype::I64, 8) => return self.load_column_major::<S, i64>(start, output),
                _ => {}
            }
            // If one stride spans the experts and their entries, treat them as one axis.
            let entries = match width {
                1 => StridedRange { stride: expert_stride, count: output.len() },
                _ if expert_stride == entry_stride * width as isize => {
                    StridedRange { stride: entry_stride, count: output.len() }
                }
                _ => StridedRange { stride: entry_stride, count: width },
            };
            let has_full_rows =
                round_count == S::LANES && entries.count == output.len() && round_stride >= 0;
            let is_loaded = match (self.dtype, entries.stride) {
                _ if !has_full_rows => false,
                (Dtype::F64, 8) => self.load_row_major::<S, f64>(start, output),
                (Dtype::F32, 4) => self.load_row_major::<S, f32>(start, output),
                (Dtype::U8, 1) => {
                    self.load_transposed::<S, u8>(start, round_stride as usize, output)
                }
                _ => false,
            };
            if is_loaded {
                return;
            }
            for (expert, group) in (first_expert..).zip(output.chunks_exact_mut(entries.count)) {
                for subvector_index in 0..S::SUBVECTOR_COUNT {
                    let skipped_count = (subvector_index * LANES).min(round_count - 1);
                    let lanes = StridedRange {
                        stride: round_stride,
                        count: LANES.min(round_count - skipped_count),
                    };
                    let start = self.get_offset([first_round + skipped_count, expert, 0]);
                    let output = &mut as_scalars_mut(group)[subvector_index * LANES..];
                    self.gather_any::<S::Narrow>(start, lanes, entries, output, S::LANES);
                }
            }
        });
    }

    /// Loads `output.len()` contiguous elements per round. Returns whether that was possible.
    #[inline(always)]
    fn load_row_major<S: Isa, T: Element>(&self, start: usize, output: &mut [Vector<S>]) -> bool {
        let (round_stride, entry_count) = (self.strides[0] as usize, output.len());
        if entry_count <= MAX_PACKED_WIDTH && round_stride == entry_count * size_of::<T>() {
            self.load_packed::<S, T>(start, entry_count, output) > 0
        } else {
            self.load_transposed::<S, T>(start, round_stride, output)
        }
    }

    /// In column-major order the rounds of each entry are already contiguous.
    #[inline(always)]
    fn load_column_major<S: Isa, T: Element>(&self, start: usize, output: &mut [Vector<S>]) {
        let (subvector_size, [_, expert_stride, entry_stride]) =
            (LANES * size_of::<T>(), self.strides);
        let vector_size = S::SUBVECTOR_COUNT * subvector_size;
        for (expert, group) in output.chunks_exact_mut(self.shape[2]).enumerate() {
            let expert_start = start.wrapping_add_signed(expert_stride * expert as isize);
            for (entry, vector) in group.iter_mut().enumerate() {
                let entry_start = expert_start.wrapping_add_signed(entry_stride * entry as isize);
                let bytes = &self.bytes[entry_start..][..vector_size];
                *vector = Vector::from_subvectors(
                    #[inline(always)]
                    |index| {
                        let bytes = &bytes[index * subvector_size..];
                        prefetch(bytes.as_ptr().wrapping_add(2 * vector_size));
                        T::read_vector(bytes)
                    },
                );
            }
        }
    }
}

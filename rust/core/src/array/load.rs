//! Loads of one round, with experts in the lanes.
//!
//! `start` is the byte offset of the first element, and `expert_count` counts the experts from
//! there to the end of the round.

use super::gather::{MAX_PACKED_WIDTH, StridedRange};
use super::{ArrayView, Dtype, Element};
use crate::simd::{
    AccumulatorSlot, Isa, LANES, Vector, as_scalars_mut, kernel, unrolled, visit_with_accumulators,
};

impl ArrayView<'_> {
    /// Returns whether the experts are contiguous float64 or float32, as `visit_points` requires.
    #[inline(always)]
    pub(crate) fn has_contiguous_experts(&self) -> bool {
        matches!((self.dtype, self.strides[1]), (Dtype::F64, 8) | (Dtype::F32, 4))
    }

    /// Visits the `vector_count` vectors that `load_experts` would write for a full round of point
    /// forecasts, in the order of `visit_with_accumulators`.
    #[inline(always)]
    pub(crate) fn visit_points<S: Isa>(
        &self,
        round: usize,
        vector_count: usize,
        visit: impl FnMut(AccumulatorSlot, Vector<S>),
    ) {
        let start = self.get_offset([round, 0, 0]);
        match self.dtype {
            Dtype::F32 => self.visit_contiguous::<S, f32>(start, vector_count, visit),
            _ => self.visit_contiguous::<S, f64>(start, vector_count, visit),
        }
    }

    #[inline(always)]
    fn visit_contiguous<S: Isa, T: Element>(
        &self,
        start: usize,
        vector_count: usize,
        mut visit: impl FnMut(AccumulatorSlot, Vector<S>),
    ) {
        let (full_count, vector_size) = (vector_count - 1, LANES * size_of::<T>());
        let bytes = &self.bytes[start..][..full_count * vector_size];
        let last_vector = self.load_partial_vector::<S, T>(
            start + full_count * vector_size,
            self.shape[1] - full_count * LANES,
        );
        visit_with_accumulators(
            vector_count,
            #[inline(always)]
            |slot| {
                if slot.is_last {
                    return visit(slot, last_vector);
                }
                let range = slot.index * vector_size..(slot.index + 1) * vector_size;
                // SAFETY: the index of each slot except the last is below `full_count`.
                visit(slot, T::read_vector(unsafe { bytes.get_unchecked(range) }));
            },
        );
    }

    /// Fills `output`, of shape (groups, forecast width), with the experts from `first_expert` on.
    /// Padding lanes repeat an expert, so they need no special validation.
    #[inline(always)]
    pub(crate) fn load_experts<S: Isa>(
        &self,
        round: usize,
        first_expert: usize,
        output: &mut [Vector<S>],
    ) {
        let (start, expert_count) =
            (self.get_offset([round, first_expert, 0]), self.shape[1] - first_expert);
        if self.shape[2] == 1 && matches!(self.dtype, Dtype::F64) && self.strides[1] == 8 {
            self.load_contiguous::<S, f64>(start, expert_count, output);
        } else {
            self.load_groups(start, expert_count, output);
        }
    }

    /// Visits the groups that `load_experts` would write to `buffer`. If `may_skip_buffer`, short
    /// contiguous forecasts stay in registers and are not written.
    #[inline(always)]
    pub(crate) fn visit_groups<S: Isa>(
        &self,
        round: usize,
        first_expert: usize,
        buffer: &mut [Vector<S>],
        width: usize,
        may_skip_buffer: bool,
        mut visit: impl FnMut(usize, &mut [Vector<S>]),
    ) {
        let (start, expert_count) =
            (self.get_offset([round, first_expert, 0]), self.shape[1] - first_expert);
        let full_count = (expert_count / LANES).min(buffer.len() / width);
        let visited_count = match self.dtype {
            _ if !may_skip_buffer || self.get_dense_stride().is_none() => 0,
            Dtype::F64 => self.visit_packed::<S, f64>(
                start,
                full_count,
                width,
                #[inline(always)]
                |index, group| visit(index, group),
            ),
            Dtype::F32 => self.visit_packed::<S, f32>(
                start,
                full_count,
                width,
                #[inline(always)]
                |index, group| visit(index, group),
            ),
            _ => 0,
        };
        let remaining = &mut buffer[visited_count * width..];
        if !remaining.is_empty() {
            self.load_experts(round, first_expert + visited_count * LANES, remaining);
        }
        for (index, group) in (visited_count..).zip(remaining.chunks_exact_mut(width)) {
            visit(index, group);
        }
    }

    /// Loads contiguous point forecasts.
    #[inline(always)]
    fn load_contiguous<S: Isa, T: Element>(
        &self,
        start: usize,
        expert_count: usize,
        output: &mut [Vector<S>],
    ) {
        let (full_count, vector_size) =
            ((expert_count / LANES).min(output.len()), LANES * size_of::<T>());
        let bytes = &self.bytes[start..][..full_count * vector_size];
        for (vector, bytes) in output.iter_mut().zip(bytes.chunks_exact(vector_size)) {
            *vector = T::read_vector(bytes);
        }
        if let Some(last_vector) = output.get_mut(full_count) {
            *last_vector = self.load_partial_vector::<S, T>(
                start + full_count * vector_size,
                expert_count % LANES,
            );
        }
    }

    /// Loads point forecasts with a positive expert stride, such as one level of quantile
    /// forecasts.
    #[inline(always)]
    fn load_strided<S: Isa, T: Element>(
        &self,
        start: usize,
        expert_count: usize,
        output: &mut [Vector<S>],
    ) {
        let (expert_stride, element_size) = (self.strides[1] as usize, size_of::<T>());
        let last_offset = (expert_count - 1) * expert_stride;
        let (bytes, mut next_offset) = (&self.bytes[start..][..last_offset + element_size], 0);
        for vector in output {
            let mut values = [0.0; LANES];
            for value in &mut values {
                let offset = next_offset.min(last_offset);
                // SAFETY: `offset` is at most `last_offset`, whose element ends `bytes`.
                *value =
                    T::read_scalar(unsafe { bytes.get_unchecked(offset..offset + element_size) });
                next_offset += expert_stride;
            }
            *vector = Vector::new(values);
        }
    }

    /// The general case of `load_experts`.
    #[inline(never)]
    fn load_groups<S: Isa>(&self, start: usize, expert_count: usize, output: &mut [Vector<S>]) {
        kernel!({
            let ([_, expert_stride, entry_stride], width) = (self.strides, self.shape[2]);
            let is_dense = expert_stride == entry_stride * width as isize;
            match (self.dtype, width, expert_stride) {
                (Dtype::F32, 1, 4) => self.load_contiguous::<S, f32>(start, expert_count, output),
                (Dtype::I64, 1, 8) => self.load_contiguous::<S, i64>(start, expert_count, output),
                (Dtype::U8, 1, 1) => self.load_contiguous::<S, u8>(start, expert_count, output),
                (Dtype::F64, 1, 1..) => self.load_strided::<S, f64>(start, expert_count, output),
                (Dtype::F32, 1, 1..) => self.load_strided::<S, f32>(start, expert_count, output),
                (Dtype::F64, ..) if is_dense && entry_stride == 8 => {
                    self.load_dense::<S, f64>(start, expert_count, output);
                }
                (Dtype::F32, ..) if is_dense && entry_stride == 4 => {
                    self.load_dense::<S, f32>(start, expert_count, output);
                }
                _ => {
                    let entries = StridedRange { stride: entry_stride, count: width };
                    for (index, group) in
                        as_scalars_mut(output).chunks_exact_mut(width * LANES).enumerate()
                    {
                        let (start, lanes) = self.locate_group(start, expert_count, index);
                        self.gather_any::<S::Narrow>(start, lanes, entries, group, LANES);
                    }
                }
            }
        });
    }

    /// Loads forecasts that are contiguous in row-major order.
    #[inline(always)]
    fn load_dense<S: Isa, T: Element>(
        &self,
        start: usize,
        expert_count: usize,
        output: &mut [Vector<S>],
    ) {
        let width = self.shape[2];
        let full_count = (expert_count / LANES).min(output.len() / width);
        let full_groups = &mut output[..full_count * width];
        let mut loaded_count = 0;
        if width <= MAX_PACKED_WIDTH {
            loaded_count = self.load_packed::<S, T>(start, width, full_groups);
        } else {
            let expert_stride = width * size_of::<T>();
            for group in full_groups.chunks_exact_mut(width) {
                let group_start = start + loaded_count * LANES * expert_stride;
                if !self.load_transposed::<S, T>(group_start, expert_stride, group) {
                    break;
                }
                loaded_count += 1;
            }
        }
        // With few experts, the partial group is most of the round, so its gather is inlined.
        let output = as_scalars_mut(output);
        unrolled!(width, {
            let entries = StridedRange { stride: size_of::<T>() as isize, count: width };
            for (index, group) in
                output.chunks_exact_mut(width * LANES).enumerate().skip(loaded_count)
            {
                let (start, lanes) = self.locate_group(start, expert_count, index);
                self.gather_typed::<S, T>(start, lanes, entries, group, LANES);
            }
        });
    }

    /// Returns the byte offset and the experts of the group at `group_index`.
    #[inline(always)]
    fn locate_group(
        &self,
        start: usize,
        expert_count: usize,
        group_index: usize,
    ) -> (usize, StridedRange) {
        let (stride, first_expert) = (self.strides[1], group_index * LANES);
        let lanes = StridedRange { stride, count: LANES.min(expert_count - first_expert) };
        (start.wrapping_add_signed(stride * first_expert as isize), lanes)
    }
}

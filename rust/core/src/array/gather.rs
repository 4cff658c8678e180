//! Loads that the two lane layouts share: transposes of contiguous memory, and strided gathers.
//!
//! Offsets and strides are in bytes unless stated otherwise.

use super::{ArrayView, Dtype, Element};
use crate::simd::{Isa, LANES, Mask, Vector, as_narrow_mut, kernel, transpose, unzip};

/// The largest width at which one load per entry and a deinterleave beat an 8×8 transpose.
pub(super) const MAX_PACKED_WIDTH: usize = 6;

/// `count` ≥ 1 evenly spaced elements.
#[derive(Clone, Copy)]
pub(super) struct StridedRange {
    pub stride: isize,
    pub count: usize,
}

impl StridedRange {
    /// Returns the offset of the element at `index`, or of the last one if `index` is beyond it.
    #[inline(always)]
    fn get_clamped_offset(self, index: usize) -> isize {
        self.stride * index.min(self.count - 1) as isize
    }
}

/// Deinterleaves `bytes`, of shape (`group_count`, `S::LANES`, `WIDTH`), and visits each group.
#[inline(always)]
fn deinterleave_groups<S: Isa, T: Element, const WIDTH: usize>(
    bytes: &[u8],
    group_count: usize,
    mut visit: impl FnMut(usize, &mut [Vector<S>]),
) {
    let vector_size = LANES * size_of::<T>();
    let group_size = S::SUBVECTOR_COUNT * WIDTH * vector_size;
    for (group_index, bytes) in
        bytes[..group_count * group_size].chunks_exact(group_size).enumerate()
    {
        let mut group = [Vector::zero(); WIDTH];
        for subvector_index in 0..S::SUBVECTOR_COUNT {
            let mut vectors = [Vector::<S::Narrow>::zero(); WIDTH];
            for (index, vector) in vectors.iter_mut().enumerate() {
                *vector = T::read_vector(&bytes[(subvector_index * WIDTH + index) * vector_size..]);
            }
            for (entry, vector) in unzip(vectors).iter().enumerate() {
                as_narrow_mut(&mut group)[entry * S::SUBVECTOR_COUNT + subvector_index] = *vector;
            }
        }
        visit(group_index, &mut group);
    }
}

#[inline(always)]
fn deinterleave_into<S: Isa, T: Element, const WIDTH: usize>(
    bytes: &[u8],
    output: &mut [Vector<S>],
) -> usize {
    let groups = output.as_chunks_mut::<WIDTH>().0;
    deinterleave_groups::<S, T, WIDTH>(
        bytes,
        groups.len(),
        #[inline(always)]
        |group_index, group| {
            for (output, &vector) in groups[group_index].iter_mut().zip(&*group) {
                *output = vector;
            }
        },
    );
    groups.len()
}

impl ArrayView<'_> {
    /// Visits `group_count` contiguous groups of `width` entries. Returns the number visited, which
    /// is 0 unless `width` is in 2..=`MAX_PACKED_WIDTH`.
    #[inline(always)]
    pub(super) fn visit_packed<S: Isa, T: Element>(
        &self,
        start: usize,
        group_count: usize,
        width: usize,
        visit: impl FnMut(usize, &mut [Vector<S>]),
    ) -> usize {
        let bytes = &self.bytes[start..];
        match width {
            2 => deinterleave_groups::<S, T, 2>(bytes, group_count, visit),
            3 => deinterleave_groups::<S, T, 3>(bytes, group_count, visit),
            4 => deinterleave_groups::<S, T, 4>(bytes, group_count, visit),
            5 => deinterleave_groups::<S, T, 5>(bytes, group_count, visit),
            6 => deinterleave_groups::<S, T, 6>(bytes, group_count, visit),
            _ => return 0,
        }
        group_count
    }

    /// Like `visit_packed`, but fills `output` with the groups.
    #[inline(always)]
    pub(super) fn load_packed<S: Isa, T: Element>(
        &self,
        start: usize,
        width: usize,
        output: &mut [Vector<S>],
    ) -> usize {
        let bytes = &self.bytes[start..];
        match width {
            2 => deinterleave_into::<S, T, 2>(bytes, output),
            3 => deinterleave_into::<S, T, 3>(bytes, output),
            4 => deinterleave_into::<S, T, 4>(bytes, output),
            5 => deinterleave_into::<S, T, 5>(bytes, output),
            6 => deinterleave_into::<S, T, 6>(bytes, output),
            _ => 0,
        }
    }

    /// Loads one row of `output.len()` contiguous elements into each lane. Returns false, and loads
    /// nothing, if a full-vector load would pass the end of the array.
    #[inline(always)]
    pub(super) fn load_transposed<S: Isa, T: Element>(
        &self,
        start: usize,
        row_stride: usize,
        output: &mut [Vector<S>],
    ) -> bool {
        let (element_size, entry_count) = (size_of::<T>(), output.len());
        let span = (S::LANES - 1) * row_stride + entry_count.max(LANES) * element_size;
        let Some(bytes) = self.bytes.get(start..start + span) else { return false };
        let output = as_narrow_mut(output);
        for subvector_index in 0..S::SUBVECTOR_COUNT {
            for first_entry in (0..entry_count).step_by(LANES) {
                // The last block overlaps the previous one, so that it is full too.
                let first_entry = first_entry.min(entry_count.saturating_sub(LANES));
                let mut rows = [Vector::<S::Narrow>::zero(); LANES];
                for (lane, row) in rows.iter_mut().enumerate() {
                    let offset =
                        (subvector_index * LANES + lane) * row_stride + first_entry * element_size;
                    let range = offset..offset + LANES * element_size;
                    // SAFETY: the row index is below `S::LANES`, so the block ends within `span`.
                    *row = T::read_vector(unsafe { bytes.get_unchecked(range) });
                }
                let columns = transpose(rows);
                let output = &mut output[first_entry * S::SUBVECTOR_COUNT..];
                if let Some(block) = output.get_mut(..LANES * S::SUBVECTOR_COUNT) {
                    for (entry, &column) in columns.iter().enumerate() {
                        block[entry * S::SUBVECTOR_COUNT + subvector_index] = column;
                    }
                } else {
                    for (entry, &column) in columns.iter().enumerate() {
                        if let Some(output) =
                            output.get_mut(entry * S::SUBVECTOR_COUNT + subvector_index)
                        {
                            *output = column;
                        }
                    }
                }
            }
        }
        true
    }

    /// Sets `output[entry * output_stride + lane]` to the element at `start + lane * lanes.stride +
    /// entry * entries.stride`, for the lanes of a narrow vector. Padding lanes repeat a valid
    /// lane. This is the general case, compiled once per instruction set.
    #[inline(never)]
    pub(super) fn gather_any<S: Isa>(
        &self,
        start: usize,
        lanes: StridedRange,
        entries: StridedRange,
        output: &mut [f64],
        output_stride: usize,
    ) {
        kernel!({
            match self.dtype {
                Dtype::F64 => {
                    self.gather_typed::<S, f64>(start, lanes, entries, output, output_stride);
                }
                Dtype::F32 => {
                    self.gather_typed::<S, f32>(start, lanes, entries, output, output_stride);
                }
                Dtype::I64 => {
                    self.gather_typed::<S, i64>(start, lanes, entries, output, output_stride);
                }
                Dtype::U8 | Dtype::Other(_) => {
                    self.gather_scalars(start, lanes, entries, output, output_stride);
                }
            }
        });
    }

    #[inline(never)]
    fn gather_scalars(
        &self,
        start: usize,
        lanes: StridedRange,
        entries: StridedRange,
        output: &mut [f64],
        output_stride: usize,
    ) {
        for entry in 0..entries.count {
            let start = start.wrapping_add_signed(entries.stride * entry as isize);
            for (lane, output) in output[entry * output_stride..][..LANES].iter_mut().enumerate() {
                *output =
                    self.read_element(start.wrapping_add_signed(lanes.get_clamped_offset(lane)));
            }
        }
    }

    /// `gather_any` for a known element type. It prefers full-vector loads and shuffles, which are
    /// faster than hardware gathers.
    #[inline(always)]
    pub(super) fn gather_typed<S: Isa, T: Element>(
        &self,
        start: usize,
        lanes: StridedRange,
        entries: StridedRange,
        output: &mut [f64],
        output_stride: usize,
    ) {
        let element_size = size_of::<T>();
        let vector_size = LANES * element_size;
        if lanes.stride == element_size as isize {
            for entry in 0..entries.count {
                let offset = start.wrapping_add_signed(entries.stride * entry as isize);
                self.load_partial_vector::<S, T>(offset, lanes.count)
                    .store(&mut output[entry * output_stride..][..LANES]);
            }
            return;
        }
        // A partial last block reads beyond its entries, within the array, and discards the excess.
        let last_lane_start = start.wrapping_add_signed(lanes.get_clamped_offset(LANES - 1));
        let readable_count = self.bytes[start.max(last_lane_start)..].len() / vector_size * LANES;
        let has_contiguous_entries = entries.stride == element_size as isize && entries.count > 1;
        let transposed_count =
            if has_contiguous_entries { entries.count.min(readable_count) } else { 0 };
        for entry in transposed_count..entries.count {
            let entry_start = start.wrapping_add_signed(entries.stride * entry as isize);
            let mut values = [0.0; LANES];
            for (lane, value) in values.iter_mut().enumerate() {
                let offset = entry_start.wrapping_add_signed(lanes.get_clamped_offset(lane));
                *value = T::read_scalar(&self.bytes[offset..]);
            }
            Vector::<S>::new(values).store(&mut output[entry * output_stride..][..LANES]);
        }
        for first_entry in (0..transposed_count).step_by(LANES) {
            let mut rows = [Vector::<S>::zero(); LANES];
            for (lane, row) in rows.iter_mut().enumerate() {
                let offset = start.wrapping_add_signed(lanes.get_clamped_offset(lane))
                    + first_entry * element_size;
                // SAFETY: each lane starts between `start` and `last_lane_start`, and
                // `readable_count` counts only full blocks after the larger of the two.
                *row = T::read_vector(unsafe {
                    self.bytes.get_unchecked(offset..offset + vector_size)
                });
            }
            let (columns, output) = (transpose(rows), &mut output[first_entry * output_stride..]);
            for (index, column) in columns.iter().enumerate() {
                if first_entry + index < entries.count {
                    column.store(&mut output[index * output_stride..][..LANES]);
                }
            }
        }
    }

    /// Loads `lane_count` contiguous elements. Padding lanes repeat the first.
    #[inline(always)]
    pub(super) fn load_partial_vector<S: Isa, T: Element>(
        &self,
        offset: usize,
        lane_count: usize,
    ) -> Vector<S> {
        if let Some(bytes) = self.bytes.get(offset..offset + LANES * size_of::<T>()) {
            let values = T::read_vector(bytes);
            return if lane_count == LANES {
                values
            } else {
                Mask::first(lane_count).select(values, values.first())
            };
        }
        let first_value = T::read_scalar(&self.bytes[offset..]);
        let mut values = Vector::splat(first_value);
        for lane in 1..lane_count {
            let value = T::read_scalar(&self.bytes[offset + lane * size_of::<T>()..]);
            values = Mask::first(lane).select(values, value);
        }
        Mask::first(lane_count).select(values, first_value)
    }
}

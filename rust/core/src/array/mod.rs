//! Reading the caller's arrays in place, for any dtype, strides and alignment.

mod gather;
mod gather_rows;
mod layout;
mod load;
mod load_rounds;
mod prefetch;
mod store;
#[cfg(test)]
mod tests;
mod transpose_buffer;

pub(crate) use gather_rows::RowSelection;
pub(crate) use layout::{ClassRows, ForecastLayout};
pub(crate) use prefetch::{Prefetcher, StreamPrefetcher};
pub(crate) use store::store_rows;
pub(crate) use transpose_buffer::TransposeBuffer;

use crate::simd::{Isa, LANES, Vector};

/// Vectors of forecasts that are processed together, so that they stay in the L1 cache.
pub(crate) const TILE_VECTORS: usize = 256;

#[derive(Clone, Copy)]
pub enum Dtype {
    F64,
    F32,
    I64,
    /// Also used for booleans.
    U8,
    /// Any other type, with a function that converts the element at the start of a slice.
    Other(fn(&[u8]) -> f64),
}

/// A strided array with three axes. For forecasts they are (rounds, experts, forecast width).
#[derive(Clone, Copy)]
pub struct ArrayView<'a> {
    /// The memory range that contains all elements.
    pub bytes: &'a [u8],
    /// The offset of element (0, 0, 0) in `bytes`.
    pub origin: usize,
    pub dtype: Dtype,
    pub shape: [usize; 3],
    /// In bytes.
    pub strides: [isize; 3],
}

impl<'a> ArrayView<'a> {
    /// Returns a row-major view of `values`.
    pub fn from_slice(values: &'a [f64], shape: [usize; 3]) -> Self {
        let bytes = as_bytes(values);
        let strides = [shape[1] * shape[2], shape[2], 1].map(|stride| 8 * stride as isize);
        Self { bytes, origin: 0, dtype: Dtype::F64, shape, strides }
    }

    /// Restricts the last axis to `entry_count` indices from `first_entry` on.
    pub(crate) fn slice_entries(mut self, first_entry: usize, entry_count: usize) -> Self {
        self.origin = self.get_offset([0, 0, first_entry]);
        self.shape[2] = entry_count;
        self
    }

    /// Restricts the middle axis to `expert_count` indices from `first_expert` on.
    pub(crate) fn slice_experts(mut self, first_expert: usize, expert_count: usize) -> Self {
        self.origin = self.get_offset([0, first_expert, 0]);
        self.shape[1] = expert_count;
        self
    }

    pub(crate) fn swap_first_axes(mut self) -> Self {
        self.shape.swap(0, 1);
        self.strides.swap(0, 1);
        self
    }

    /// Returns one round as a view of shape (experts, forecast width, 1).
    #[inline(always)]
    pub(crate) fn view_round(self, round: usize) -> Self {
        let ([_, expert_count, forecast_width], [_, expert_stride, entry_stride]) =
            (self.shape, self.strides);
        Self {
            origin: self.get_offset([round, 0, 0]),
            shape: [expert_count, forecast_width, 1],
            strides: [expert_stride, entry_stride, 0],
            ..self
        }
    }

    #[inline(always)]
    fn get_offset(&self, [round, expert, entry]: [usize; 3]) -> usize {
        let [round_stride, expert_stride, entry_stride] = self.strides;
        self.origin.wrapping_add_signed(
            round_stride * round as isize
                + expert_stride * expert as isize
                + entry_stride * entry as isize,
        )
    }

    #[inline(always)]
    fn read_element(&self, offset: usize) -> f64 {
        let bytes = &self.bytes[offset..];
        match self.dtype {
            Dtype::F64 => f64::read_scalar(bytes),
            Dtype::F32 => f32::read_scalar(bytes),
            Dtype::I64 => i64::read_scalar(bytes),
            Dtype::U8 => u8::read_scalar(bytes),
            Dtype::Other(read_function) => read_function(bytes),
        }
    }

    #[inline(always)]
    pub fn get(&self, index: [usize; 3]) -> f64 {
        self.read_element(self.get_offset(index))
    }

    /// Returns whether the expert stride is smaller than the round stride, or rounds are broadcast.
    pub(crate) fn is_row_major(&self) -> bool {
        let [round_stride, expert_stride, _] = self.strides.map(isize::unsigned_abs);
        expert_stride < round_stride || round_stride == 0
    }

    /// Returns whether a round is contiguous, given elements of `element_size` bytes.
    #[inline(always)]
    fn is_dense(&self, element_size: isize) -> bool {
        let ([_, expert_count, forecast_width], [_, expert_stride, entry_stride]) =
            (self.shape, self.strides);
        (forecast_width == 1 || entry_stride == element_size)
            && (expert_count == 1 || expert_stride == element_size * forecast_width as isize)
    }

    /// Returns the element size if a round is contiguous and has float32 or 8-byte elements.
    #[inline(always)]
    fn get_dense_stride(&self) -> Option<isize> {
        let element_size = if matches!(self.dtype, Dtype::F32) { 4 } else { 8 };
        self.is_dense(element_size).then_some(element_size)
    }

    /// Returns the bytes of a round if its elements, of `element_size` bytes, are contiguous.
    #[inline(always)]
    fn get_dense_round(&self, round: usize, element_size: usize) -> Option<&'a [u8]> {
        let byte_count = element_size * self.shape[1] * self.shape[2];
        self.is_dense(element_size as isize)
            .then(|| &self.bytes[self.get_offset([round, 0, 0])..][..byte_count])
    }

    /// Returns the vectors of a contiguous float64 round whose length is a multiple of `LANES`.
    #[inline(always)]
    pub(crate) fn get_round_vectors(&self, round: usize) -> Option<&'a [[f64; LANES]]> {
        let bytes = self.get_dense_round(round, 8).filter(|_| matches!(self.dtype, Dtype::F64))?;
        bytemuck::try_cast_slice(bytes).ok()
    }

    /// Appends the (experts, forecast width) elements of a round to `output`, in row-major order.
    pub fn copy_round(&self, round: usize, output: &mut Vec<f64>) {
        let [_, expert_count, forecast_width] = self.shape;
        match self.dtype {
            Dtype::F64 if let Some(bytes) = self.get_dense_round(round, 8) => {
                output.extend(bytes.as_chunks().0.iter().map(|&bytes| f64::from_ne_bytes(bytes)));
            }
            Dtype::F32 if let Some(bytes) = self.get_dense_round(round, 4) => {
                output.extend(
                    bytes.as_chunks().0.iter().map(|&bytes| f64::from(f32::from_ne_bytes(bytes))),
                );
            }
            _ => {
                for expert in 0..expert_count {
                    output
                        .extend((0..forecast_width).map(|entry| self.get([round, expert, entry])));
                }
            }
        }
    }

    /// Returns whether `copy_round` would append exactly the bits of `values`.
    pub fn equals_round(&self, round: usize, values: &[f64]) -> bool {
        let [_, expert_count, forecast_width] = self.shape;
        if values.len() != expert_count * forecast_width {
            return false;
        }
        match self.dtype {
            Dtype::F64 if let Some(bytes) = self.get_dense_round(round, 8) => {
                bytes == as_bytes(values)
            }
            Dtype::F32 if let Some(bytes) = self.get_dense_round(round, 4) => {
                // The loop has no early exit, so that it vectorizes.
                let pairs = bytes.as_chunks().0.iter().zip(values);
                let differing_bits = pairs.fold(0, |bits, (&bytes, value)| {
                    bits | (f64::from(f32::from_ne_bytes(bytes)).to_bits() ^ value.to_bits())
                });
                differing_bits == 0
            }
            _ => (0..expert_count).all(|expert| {
                (0..forecast_width).all(|entry| {
                    self.get([round, expert, entry]).to_bits()
                        == values[expert * forecast_width + entry].to_bits()
                })
            }),
        }
    }
}

fn as_bytes(values: &[f64]) -> &[u8] {
    // SAFETY: the bytes of an initialized f64 are initialized, and u8 needs no alignment.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

/// An element type that has a vector load.
trait Element {
    fn read_scalar(bytes: &[u8]) -> f64;

    fn read_vector<S: Isa>(bytes: &[u8]) -> Vector<S>;
}

macro_rules! elements {
    ($($element:ty => $convert:ident),*) => {$(
        impl Element for $element {
            #[inline(always)]
            #[allow(clippy::cast_lossless, reason = "the cast is lossy for i64")]
            fn read_scalar(bytes: &[u8]) -> f64 {
                Self::from_ne_bytes(*bytes.first_chunk().unwrap()) as f64
            }

            #[inline(always)]
            fn read_vector<S: Isa>(bytes: &[u8]) -> Vector<S> {
                assert!(bytes.len() >= size_of::<[Self; LANES]>());
                // SAFETY: the length was checked, the read is unaligned, and all bits are valid.
                Vector::$convert(unsafe { bytes.as_ptr().cast::<[Self; LANES]>().read_unaligned() })
            }
        }
    )*};
}
elements!(f64 => new, f32 => from_f32, i64 => from_i64, u8 => from_u8);

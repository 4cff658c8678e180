//! Software prefetching.

use super::ArrayView;
use crate::simd::{Isa, LANES, prefetch};

/// Prefetches consecutive memory in small steps, so that loads overlap with computation.
#[derive(Clone, Copy)]
pub(crate) struct Prefetcher {
    address: *const u8,
    /// The bytes in one step: the input of one narrow vector, or 0 if idle.
    stride: usize,
}

impl Prefetcher {
    /// A prefetcher that never advances.
    pub const IDLE: Self = Self { address: "idle".as_ptr(), stride: 0 };

    /// Returns a prefetcher for the memory after `output`. A store that misses the cache delays all
    /// later stores.
    #[inline(always)]
    pub fn create_for_output(output: &[f64]) -> Self {
        Self { address: output.as_ptr_range().end.cast(), stride: LANES * size_of::<f64>() }
    }

    /// Prefetches the input of one vector, and advances.
    #[inline(always)]
    pub fn prefetch_next<S: Isa>(&mut self) {
        for _ in 0..S::SUBVECTOR_COUNT {
            prefetch(self.address);
            self.address = self.address.wrapping_add(self.stride);
        }
    }

    #[inline(always)]
    pub fn skip(self, step_count: usize) -> Self {
        Self { address: self.address.wrapping_add(step_count * self.stride), ..self }
    }

    /// Prefetches the memory `step_index` steps ahead, without advancing.
    #[inline(always)]
    pub fn prefetch_at(self, step_index: usize) {
        prefetch(self.skip(step_index).address);
    }

    #[inline(always)]
    pub fn prefetch_vectors<S: Isa>(&mut self, vector_count: usize) {
        for _ in 0..vector_count * usize::from(self.stride > 0) {
            self.prefetch_next::<S>();
        }
    }
}

/// Prefetches many arrays at an equal rate, a few cache lines per step. The CPU's own prefetcher
/// tracks too few streams, and idles while the kernel computes.
#[derive(Default)]
pub(crate) struct StreamPrefetcher {
    /// The next address of each stream, and its bytes per `LANES` steps.
    streams: Vec<(usize, usize)>,
    next_index: usize,
}

impl StreamPrefetcher {
    pub fn clear(&mut self) {
        self.streams.clear();
        self.next_index = 0;
    }

    /// Adds a stream that advances by one round of `view` per step, from `first_round` on.
    pub fn add_stream(&mut self, view: &ArrayView, first_round: usize) {
        if let stride @ 1..=8 = view.strides[0] {
            let address =
                view.bytes.as_ptr().addr().wrapping_add(view.get_offset([first_round, 0, 0]));
            self.streams.push((address, LANES * stride as usize));
        }
    }

    #[inline(always)]
    pub fn prefetch_step(&mut self) {
        let (start, stream_count) = (self.next_index, self.streams.len());
        let end = stream_count.min(start + stream_count.div_ceil(LANES));
        for (address, stride) in &mut self.streams[start..end] {
            prefetch(std::ptr::without_provenance(*address));
            *address = address.wrapping_add(*stride);
        }
        self.next_index = if end == stream_count { 0 } else { end };
    }
}

impl ArrayView<'_> {
    /// Returns a prefetcher that starts at the element `index`. It is idle unless a round is
    /// contiguous.
    #[inline(always)]
    pub(crate) fn create_prefetcher(&self, index: [usize; 3]) -> Prefetcher {
        let (offset, element_size) = self
            .get_dense_stride()
            .map_or((0, 0), |element_size| (self.get_offset(index), element_size as usize));
        Prefetcher {
            address: self.bytes.as_ptr().wrapping_add(offset),
            stride: LANES * element_size,
        }
    }
}

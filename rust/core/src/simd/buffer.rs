//! Slices and buffers of vectors: reinterpretation, resizing and prefetching.

use super::{Isa, Vector};

#[inline(always)]
pub(crate) fn as_scalars<S: Isa>(vectors: &[Vector<S>]) -> &[f64] {
    const { assert!(size_of::<Vector<S>>() == S::LANES * size_of::<f64>()) };
    // SAFETY: a `Vector` consists of `S::LANES` f64 (asserted above) and is at least as aligned.
    unsafe { std::slice::from_raw_parts(vectors.as_ptr().cast(), vectors.len() * S::LANES) }
}

#[inline(always)]
pub(crate) fn as_scalars_mut<S: Isa>(vectors: &mut [Vector<S>]) -> &mut [f64] {
    const { assert!(size_of::<Vector<S>>() == S::LANES * size_of::<f64>()) };
    // SAFETY: as in `as_scalars`, and any f64 values form a valid `Vector`.
    unsafe { std::slice::from_raw_parts_mut(vectors.as_mut_ptr().cast(), vectors.len() * S::LANES) }
}

/// Reinterprets vectors as their subvectors.
#[inline(always)]
pub(crate) fn as_narrow_mut<S: Isa>(vectors: &mut [Vector<S>]) -> &mut [Vector<S::Narrow>] {
    const {
        assert!(size_of::<Vector<S>>() == S::SUBVECTOR_COUNT * size_of::<Vector<S::Narrow>>());
    }
    // SAFETY: a vector is an array of subvectors, and a narrow vector is an array of one.
    unsafe {
        std::slice::from_raw_parts_mut(
            vectors.as_mut_ptr().cast(),
            vectors.len() * S::SUBVECTOR_COUNT,
        )
    }
}

#[inline(always)]
pub(crate) fn as_narrow<S: Isa>(vectors: &[Vector<S>]) -> &[Vector<S::Narrow>] {
    // SAFETY: as in `as_narrow_mut`.
    unsafe {
        std::slice::from_raw_parts(vectors.as_ptr().cast(), vectors.len() * S::SUBVECTOR_COUNT)
    }
}

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}

/// Sets `buffer` to `length` copies of `value`. Unlike `Vec::resize`, the loop is inlined and so
/// uses the CPU features of the kernel.
#[inline(always)]
pub(crate) fn reset_buffer<T: Copy>(buffer: &mut Vec<T>, length: usize, value: T) {
    buffer.truncate(length);
    for entry in buffer.iter_mut() {
        *entry = value;
    }
    if buffer.len() < length {
        buffer.resize(length, value);
    }
}

/// Returns the first `length` vectors of `buffer`, after growing it if necessary.
#[inline(always)]
pub(crate) fn ensure_length<S: Isa>(
    buffer: &mut Vec<Vector<S>>,
    length: usize,
) -> &mut [Vector<S>] {
    if buffer.len() < length {
        buffer.resize(length, Vector::zero());
    }
    &mut buffer[..length]
}

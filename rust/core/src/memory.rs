//! Allocation checks. A failed `Vec` allocation aborts the process, so callers check a size that
//! grows with the input before they allocate it.

use crate::error::{Error, Result};

/// Smaller requests are not checked, so small calls pay nothing.
const MIN_CHECKED_BYTE_COUNT: usize = 32 << 20;

/// Returns `Error::OutOfMemory` if the allocator cannot provide `byte_count` bytes now.
#[inline]
pub fn ensure_available(byte_count: usize) -> Result<()> {
    if byte_count < MIN_CHECKED_BYTE_COUNT { Ok(()) } else { probe_allocator(byte_count) }
}

#[cold]
fn probe_allocator(byte_count: usize) -> Result<()> {
    let mut probe = Vec::<u8>::new();
    probe.try_reserve_exact(byte_count).map_err(|_| Error::OutOfMemory { byte_count })?;
    // The optimizer would remove an unused allocation and assume that it succeeded.
    std::hint::black_box(probe.as_mut_ptr());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ensure_available_rejects_only_unallocatable_sizes() {
        assert_eq!(ensure_available(0), Ok(()));
        assert_eq!(ensure_available(MIN_CHECKED_BYTE_COUNT), Ok(()));
        for byte_count in [1 << 62, usize::MAX] {
            assert_eq!(
                *ensure_available(byte_count).unwrap_err(),
                Error::OutOfMemory { byte_count }
            );
        }
    }
}

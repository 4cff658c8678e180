//! Structs of named vectors that are stored in a flat state buffer.

use crate::simd::{Isa, LaneAxis, Mask, Vector, kernel};

#[derive(Clone, Copy)]
pub(crate) struct Field {
    /// The last part of the array's name in a state file.
    pub name: &'static str,
    /// The value in a new learner, and for an expert that has not joined.
    pub initial_value: f64,
}

/// A struct that [`define_fields!`] declared.
///
/// # Safety
///
/// `Self` must have the layout of `[Vector<S>; Self::FIELDS.len()]`.
pub(crate) unsafe trait FieldSet<S: Isa>: Copy + Send + Sync {
    const FIELDS: &'static [Field];
    const COUNT: usize = Self::FIELDS.len();

    #[inline(always)]
    fn as_vectors(&self) -> &[Vector<S>] {
        // SAFETY: the trait guarantees the layout.
        unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), Self::COUNT) }
    }

    #[inline(always)]
    fn as_vectors_mut(&mut self) -> &mut [Vector<S>] {
        // SAFETY: the trait guarantees the layout, and any vectors are valid fields.
        unsafe { std::slice::from_raw_parts_mut(std::ptr::from_mut(self).cast(), Self::COUNT) }
    }

    /// Views the start of `vectors` as `count` structs.
    #[inline(always)]
    fn view_all(vectors: &[Vector<S>], count: usize) -> &[Self] {
        let vectors = &vectors[..count * Self::COUNT];
        // SAFETY: the trait guarantees the layout, and the length was just checked.
        unsafe { std::slice::from_raw_parts(vectors.as_ptr().cast(), count) }
    }

    #[inline(always)]
    fn view_all_mut(vectors: &mut [Vector<S>], count: usize) -> &mut [Self] {
        let vectors = &mut vectors[..count * Self::COUNT];
        // SAFETY: as in `view_all`; the borrow is unique.
        unsafe { std::slice::from_raw_parts_mut(vectors.as_mut_ptr().cast(), count) }
    }

    #[inline(always)]
    fn view(vectors: &[Vector<S>]) -> &Self {
        &Self::view_all(vectors, 1)[0]
    }

    #[inline(always)]
    fn view_mut(vectors: &mut [Vector<S>]) -> &mut Self {
        &mut Self::view_all_mut(vectors, 1)[0]
    }

    /// Returns a copy with `LaneAxis::broadcast` applied to each field.
    #[inline(always)]
    fn broadcast<A: LaneAxis>(mut self) -> Self {
        for value in self.as_vectors_mut() {
            *value = A::broadcast(*value);
        }
        self
    }
}

/// Declares a struct of vectors from `name = initial value` pairs. The names are saved.
macro_rules! define_fields {
    (
        $(#[$attribute:meta])*
        struct $name:ident { $($(#[$field_attribute:meta])* $field:ident = $value:expr),* $(,)? }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub(crate) struct $name<S: $crate::simd::Isa> {
            $($(#[$field_attribute])* pub $field: $crate::simd::Vector<S>,)*
            _alignment: [$crate::simd::Vector<S>; 0],
        }

        // SAFETY: the struct is `repr(C)` and holds one vector for each entry of `FIELDS`.
        unsafe impl<S: $crate::simd::Isa> $crate::state::FieldSet<S> for $name<S> {
            const FIELDS: &'static [$crate::state::Field] =
                &[$($crate::state::Field { name: stringify!($field), initial_value: $value }),*];
        }
    };
}
pub(crate) use define_fields;

define_fields! {
    struct NoFields {}
}

/// Copies `saved` back into `state` in the lanes of `lanes`.
#[inline(never)]
pub(crate) fn restore_lanes<S: Isa>(state: &mut [Vector<S>], saved: &[Vector<S>], lanes: &Mask<S>) {
    kernel!({
        for (value, &saved) in state.iter_mut().zip(saved) {
            *value = lanes.select(saved, *value);
        }
    });
}

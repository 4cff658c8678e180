//! One boolean per lane of a vector.

use std::ops::{BitAnd, BitOr, Not};

use fearless_simd::{mask64x8, prelude::*};

use super::{Isa, LANES, Token, Vector, subvectors};

#[derive(Clone, Copy)]
pub(crate) struct Mask<S: Isa>(pub(super) S::Subvectors<mask64x8<S::Token>>);

impl<S: Isa> Mask<S> {
    #[inline(always)]
    fn get_raw(self, i: usize) -> mask64x8<S::Token> {
        self.0.as_ref()[i]
    }

    /// Returns a mask that is true in the first `count` lanes.
    #[inline(always)]
    pub fn first(count: usize) -> Self {
        let index = Vector::new([0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
        Vector::from_subvectors(
            #[inline(always)]
            |i| index + (i * LANES) as f64,
        )
        .lt(count as isize as f64)
    }

    /// Returns a mask that is true in `lane` only.
    #[inline(always)]
    pub fn only(lane: usize) -> Self {
        Self::first(lane + 1) & !Self::first(lane)
    }

    #[inline(always)]
    pub fn and_subvector(self, subvector_index: usize, other: Mask<S::Narrow>) -> Self {
        Self(subvectors!(i => {
            if i == subvector_index { self.get_raw(i) & other.get_raw(0) } else { self.get_raw(i) }
        }))
    }

    #[inline(always)]
    pub fn splat(value: bool) -> Self {
        Self(subvectors!(_ => mask64x8::splat(S::Token::get_token(), value)))
    }

    #[inline(always)]
    pub fn select(
        self,
        if_true: impl Into<Vector<S>>,
        if_false: impl Into<Vector<S>>,
    ) -> Vector<S> {
        let (if_true, if_false) = (if_true.into(), if_false.into());
        Vector(subvectors!(i => self.get_raw(i).select(if_true.get_raw(i), if_false.get_raw(i))))
    }

    #[inline(always)]
    pub fn any(self) -> bool {
        let mut any = self.get_raw(0);
        for i in 1..S::SUBVECTOR_COUNT {
            any |= self.get_raw(i);
        }
        any.any_true()
    }

    #[inline(always)]
    pub fn all(self) -> bool {
        let mut all = self.get_raw(0);
        for i in 1..S::SUBVECTOR_COUNT {
            all &= self.get_raw(i);
        }
        all.all_true()
    }

    /// Bit i of `bits` is lane i.
    #[inline(always)]
    pub fn from_bits(bits: u64) -> Self {
        Self(subvectors!(i => mask64x8::from_bitmask(S::Token::get_token(), bits >> (i * LANES))))
    }

    #[inline(always)]
    pub fn to_bits(self) -> u64 {
        let mut bits = 0;
        for i in 0..S::SUBVECTOR_COUNT {
            bits |= self.get_raw(i).to_bitmask() << (i * LANES);
        }
        bits
    }

    /// Returns the index of the first true lane.
    #[inline(always)]
    pub fn first_true(self) -> Option<usize> {
        if self.any() { Some(self.to_bits().trailing_zeros() as usize) } else { None }
    }
}

impl<S: Isa> BitAnd for Mask<S> {
    type Output = Self;
    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Self(subvectors!(i => self.get_raw(i) & other.get_raw(i)))
    }
}

impl<S: Isa> BitOr for Mask<S> {
    type Output = Self;
    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(subvectors!(i => self.get_raw(i) | other.get_raw(i)))
    }
}

impl<S: Isa> Not for Mask<S> {
    type Output = Self;
    #[inline(always)]
    fn not(self) -> Self {
        Self(subvectors!(i => !self.get_raw(i)))
    }
}

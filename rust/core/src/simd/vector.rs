//! Vectors of float64. A subvector has eight lanes on every CPU, in as many registers as it needs.

use std::ops::{Add, AddAssign, Div, Mul, MulAssign, Neg, Sub};

use fearless_simd::{f32x8, f64x8, i64x8, prelude::*, u64x8};

use super::{Isa, LANES, Mask, Token, as_scalars, subvectors};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Vector<S: Isa>(pub(super) S::Subvectors<f64x8<S::Token>>);

impl<S: Isa> From<f64> for Vector<S> {
    #[inline(always)]
    fn from(x: f64) -> Self {
        Self::splat(x)
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident),*) => {$(
        impl<S: Isa, R: Into<Vector<S>>> $trait<R> for Vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: R) -> Self {
                let other = other.into();
                Self(subvectors!(i => self.get_raw(i).$method(other.get_raw(i))))
            }
        }
        impl<S: Isa> $trait<Vector<S>> for f64 {
            type Output = Vector<S>;
            #[inline(always)]
            fn $method(self, other: Vector<S>) -> Vector<S> {
                Vector::splat(self).$method(other)
            }
        }
    )*};
}
arithmetic!(Add add, Sub sub, Mul mul, Div div);

impl<S: Isa, R: Into<Vector<S>>> AddAssign<R> for Vector<S> {
    #[inline(always)]
    fn add_assign(&mut self, other: R) {
        *self = *self + other;
    }
}

impl<S: Isa, R: Into<Vector<S>>> MulAssign<R> for Vector<S> {
    #[inline(always)]
    fn mul_assign(&mut self, other: R) {
        *self = *self * other;
    }
}

impl<S: Isa> Neg for Vector<S> {
    type Output = Self;
    #[inline(always)]
    fn neg(self) -> Self {
        Self(subvectors!(i => -self.get_raw(i)))
    }
}

macro_rules! forward {
    ($($name:ident $inner:ident -> $wrap:ident),*) => {$(
        #[inline(always)]
        pub fn $name(self, other: impl Into<Self>) -> $wrap<S> {
            let other = other.into();
            $wrap(subvectors!(i => self.get_raw(i).$inner(other.get_raw(i))))
        }
    )*};
}

macro_rules! reduce {
    ($($name:ident $vertical:ident $horizontal:ident),*) => {$(
        #[inline(always)]
        pub fn $name(self) -> f64 {
            let mut combined = self.get_raw(0);
            for i in 1..S::SUBVECTOR_COUNT {
                combined = combined.$vertical(self.get_raw(i));
            }
            combined.$horizontal()
        }
    )*};
}

impl<S: Isa> Vector<S> {
    // `max` and `min` return NaN on every CPU for a NaN argument. A NaN `self` is unspecified.
    forward!(max max -> Vector, min min -> Vector, eq simd_eq -> Mask);
    forward!(lt simd_lt -> Mask, le simd_le -> Mask, gt simd_gt -> Mask, ge simd_ge -> Mask);

    #[inline(always)]
    pub(super) fn get_raw(self, i: usize) -> f64x8<S::Token> {
        self.0.as_ref()[i]
    }

    #[inline(always)]
    pub fn get_subvector(self, i: usize) -> Vector<S::Narrow> {
        Vector(S::Narrow::build_subvectors(
            #[inline(always)]
            |_| self.get_raw(i),
        ))
    }

    #[inline(always)]
    pub fn from_subvectors(mut build_subvector: impl FnMut(usize) -> Vector<S::Narrow>) -> Self {
        Self(subvectors!(i => build_subvector(i).get_raw(0)))
    }

    #[inline(always)]
    pub fn splat(x: f64) -> Self {
        Self(subvectors!(_ => f64x8::splat(S::Token::get_token(), x)))
    }

    #[inline(always)]
    pub fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    pub fn new(lanes: [f64; LANES]) -> Self {
        Self::from_raw(f64x8::simd_from(S::Token::get_token(), lanes))
    }

    #[inline(always)]
    pub fn from_f32(lanes: [f32; LANES]) -> Self {
        let (low, high) = f32x8::simd_from(S::Token::get_token(), lanes).widen();
        Self::from_raw(low.combine(high))
    }

    #[inline(always)]
    pub fn from_i64(lanes: [i64; LANES]) -> Self {
        Self::from_raw(i64x8::simd_from(S::Token::get_token(), lanes).to_float())
    }

    #[inline(always)]
    pub fn from_u8(lanes: [u8; LANES]) -> Self {
        Self::new(lanes.map(f64::from))
    }

    #[inline(always)]
    pub(super) fn from_raw(subvector: f64x8<S::Token>) -> Self {
        const { assert!(S::SUBVECTOR_COUNT == 1) };
        Self(subvectors!(_ => subvector))
    }

    #[inline(always)]
    pub fn lanes(self) -> [f64; LANES] {
        const { assert!(S::SUBVECTOR_COUNT == 1) };
        *self.get_raw(0)
    }

    #[inline(always)]
    pub fn first(self) -> f64 {
        self.get_raw(0)[0]
    }

    #[inline(always)]
    pub fn last(self) -> f64 {
        self.get_raw(S::SUBVECTOR_COUNT - 1)[LANES - 1]
    }

    /// Writes the first `output.len()` lanes.
    #[inline(always)]
    pub fn store(self, output: &mut [f64]) {
        if output.len() == S::LANES {
            for (i, output) in output.as_chunks_mut().0.iter_mut().enumerate() {
                *output = *self.get_raw(i);
            }
        } else {
            let lanes = [self];
            match output {
                [a, b] => [*a, *b] = *as_scalars(&lanes).first_chunk().unwrap(),
                [a, b, c, d] => [*a, *b, *c, *d] = *as_scalars(&lanes).first_chunk().unwrap(),
                _ => output.copy_from_slice(&as_scalars(&lanes)[..output.len()]),
            }
        }
    }

    /// Returns `self * a + b`, fused if the CPU has FMA.
    #[inline(always)]
    pub fn mul_add(self, a: impl Into<Self>, b: impl Into<Self>) -> Self {
        let (a, b) = (a.into(), b.into());
        Self(subvectors!(i => self.get_raw(i).mul_add(a.get_raw(i), b.get_raw(i))))
    }

    /// Like `mul_add`, for a sum that nearly cancels. Without FMA, the factors are split so that
    /// the leading part of the product is exact.
    #[inline(always)]
    pub(super) fn exact_mul_add(self, a: f64, b: Self) -> Self {
        #[cfg(target_arch = "x86_64")]
        if S::Token::get_token().level().as_avx2().is_none() {
            const HIGH_BITS_MASK: u64 = u64::MAX << 27;
            let high = self.map_bits(
                #[inline(always)]
                |bits| bits & HIGH_BITS_MASK,
            );
            let a_high = f64::from_bits(a.to_bits() & HIGH_BITS_MASK);
            return (high * a_high + b) + (high * (a - a_high) + (self - high) * a);
        }
        self.mul_add(a, b)
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        Self(subvectors!(i => self.get_raw(i).abs()))
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        Self(subvectors!(i => self.get_raw(i).sqrt()))
    }

    #[inline(always)]
    pub fn floor(self) -> Self {
        Self(subvectors!(i => self.get_raw(i).floor()))
    }

    /// Clamps to [`low`, `high`]. NaN is preserved.
    #[inline(always)]
    pub fn clamp(self, low: impl Into<Self>, high: impl Into<Self>) -> Self {
        high.into().min(low.into().max(self))
    }

    #[inline(always)]
    pub fn is_nan(self) -> Mask<S> {
        Mask(subvectors!(i => self.get_raw(i).is_nan()))
    }

    #[inline(always)]
    pub fn is_finite(self) -> Mask<S> {
        self.abs().lt(f64::INFINITY)
    }

    reduce!(sum add reduce_sum, reduce_min min reduce_min, reduce_max max reduce_max);

    /// Returns in each lane the sum of the preceding lanes. No bit of it depends on later lanes.
    #[inline(always)]
    pub fn compute_exclusive_prefix_sum(self, Opaque(zero): Opaque<S>) -> Self {
        let mut carry = zero;
        Self(subvectors!(i => {
            let mut prefix = zero.slide::<7>(self.get_raw(i));
            prefix += zero.slide::<7>(prefix);
            prefix += zero.slide::<6>(prefix);
            prefix += zero.slide::<4>(prefix);
            let last_sum = (prefix + self.get_raw(i))[LANES - 1];
            let sum = f64x8::splat(S::Token::get_token(), last_sum);
            (prefix, carry) = if i == 0 { (prefix, sum) } else { (prefix + carry, sum + carry) };
            prefix
        }))
    }

    /// Returns in each lane the product of the preceding lanes of the same subvector.
    #[inline(always)]
    pub fn compute_exclusive_prefix_product(self, Opaque(one): Opaque<S>) -> Self {
        Self(subvectors!(i => {
            let mut prefix = one.slide::<7>(self.get_raw(i));
            prefix *= one.slide::<7>(prefix);
            prefix *= one.slide::<6>(prefix);
            prefix * one.slide::<4>(prefix)
        }))
    }

    #[inline(always)]
    pub fn opaque(x: f64) -> Opaque<S> {
        Opaque(f64x8::splat(S::Token::get_token(), std::hint::black_box(x)))
    }

    /// Returns the float whose bit pattern is midway between those of two non-negative floats.
    #[inline(always)]
    pub fn compute_bit_midpoint(self, other: Self) -> Self {
        self.with_bits(
            other,
            #[inline(always)]
            |a, b| (a + b) >> 1,
        )
    }

    /// Returns whether a subvector fits in one register, which leaves registers for lookup tables
    /// and accumulators.
    #[inline(always)]
    pub fn is_one_register() -> bool {
        #[cfg(target_arch = "x86_64")]
        S::Token::get_token().level().as_avx512().is_some()
    }

    /// Returns the entry of `table` at the lowest four bits of each lane of `index`.
    #[inline(always)]
    pub(super) fn lookup(table: &[u64; 16], index: u64x8<S::Token>) -> u64x8<S::Token> {
        let (token, (low, high)) = (S::Token::get_token(), table.split_at(LANES));
        Self::permute([u64x8::from_slice(token, low), u64x8::from_slice(token, high)], index)
    }

    /// Returns the lane of the two vectors at the lowest four bits of each lane of `index`.
    #[inline(always)]
    pub(super) fn permute(
        [low, high]: [u64x8<S::Token>; 2],
        index: u64x8<S::Token>,
    ) -> u64x8<S::Token> {
        let token = S::Token::get_token();
        #[cfg(target_arch = "x86_64")]
        if let Some(avx512) = token.level().as_avx512() {
            fearless_simd::kernel!(
                #[inline(always)]
                fn permute_avx512(
                    avx512_token: Avx512,
                    vectors: [[u64; LANES]; 3],
                ) -> [u64; LANES] {
                    let [low, index, high] = vectors;
                    let permuted = std::arch::x86_64::_mm512_permutex2var_epi64(
                        u64x8::simd_from(avx512_token, low).into(),
                        u64x8::simd_from(avx512_token, index).into(),
                        u64x8::simd_from(avx512_token, high).into(),
                    );
                    *u64x8::simd_from(avx512_token, permuted)
                }
            );
            return u64x8::simd_from(token, permute_avx512(avx512, [*low, *index, *high]));
        }
        u64x8::from_fn(token, |lane| {
            [low, high][index[lane] as usize / LANES % 2][index[lane] as usize % LANES]
        })
    }

    /// Applies `transform` to the bit patterns of the lanes.
    #[inline(always)]
    pub fn map_bits(self, transform: impl Fn(u64x8<S::Token>) -> u64x8<S::Token>) -> Self {
        Self(subvectors!(i => transform(self.get_raw(i).bitcast()).bitcast()))
    }

    #[inline(always)]
    fn with_bits(
        self,
        other: Self,
        transform: impl Fn(u64x8<S::Token>, u64x8<S::Token>) -> u64x8<S::Token>,
    ) -> Self {
        Self(subvectors!(i => {
            transform(self.get_raw(i).bitcast(), other.get_raw(i).bitcast()).bitcast()
        }))
    }
}

/// A constant that is hidden from LLVM, which would otherwise shift it in with `vexpandpd`. That
/// instruction is very slow on AMD CPUs.
#[derive(Clone, Copy)]
pub(crate) struct Opaque<S: Isa>(f64x8<S::Token>);

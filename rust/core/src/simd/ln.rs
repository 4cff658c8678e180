//! Vector logarithms, within 4 ULP.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2};

use super::math::{EXPONENT_BIAS, TWO_52, evaluate_polynomial};
use super::{Isa, Mask, Vector};

/// Chebyshev fit of (2·atanh(s)/s − 2)/s² in s², on |s| ≤ (√2 − 1)/(√2 + 1).
const LN_COEFFICIENTS: [f64; 7] = [
    0.666_666_666_666_667,
    0.399_999_999_998_988_9,
    0.285_714_286_262_538_36,
    0.222_222_110_893_794_96,
    0.181_828_924_325_368_7,
    0.153_316_117_220_550_08,
    0.146_178_071_534_173_25,
];
/// The table variant expands around the nearest of these values, whose bit patterns are evenly
/// spaced.
const CENTERS: [f64; 16] = [
    0.71875, 0.75, 0.78125, 0.8125, 0.84375, 0.875, 0.90625, 0.9375, 0.96875, 1.0, 1.0625, 1.125,
    1.1875, 1.25, 1.3125, 1.375,
];
/// −ln of the rounded reciprocal of each center.
const LN_CENTERS: [f64; 16] = [
    -0.330_241_686_870_576_8,
    -0.287_682_072_451_780_85,
    -0.246_860_077_931_525_8,
    -0.207_639_364_778_244_55,
    -0.169_899_036_795_397_42,
    -0.133_531_392_624_522_57,
    -0.098_440_072_813_252_51,
    -0.064_538_521_137_571_16,
    -0.031_748_698_314_580_27,
    0.0,
    0.060_624_621_816_434_854,
    0.117_783_035_656_383_51,
    0.171_850_256_926_659_28,
    0.223_143_551_314_209_7,
    0.271_933_715_483_641_8,
    0.318_453_731_118_534_6,
];
/// Chebyshev fit of ln(1 + r)/r on |r| ≤ 1/32, the range that remains after the table lookup.
const TABLE_LN_COEFFICIENTS: [f64; 9] = [
    1.0,
    -0.499_999_999_999_999_44,
    0.333_333_333_333_366_3,
    -0.250_000_000_019_403_53,
    0.199_999_999_656_219_5,
    -0.166_666_561_385_045_5,
    0.142_857_985_096_002_87,
    -0.125_183_334_069_531_8,
    0.110_600_924_232_839_68,
];

/// ln x = `exponent`·ln 2 + `ln_center` + `residual`·`factor`. If `exponent` is zero, `residual` is
/// `inverse_center`·x − 1.
#[derive(Clone, Copy)]
struct LnTerms<S: Isa> {
    exponent: Vector<S>,
    ln_center: Option<Vector<S>>,
    inverse_center: Vector<S>,
    residual: Vector<S>,
    factor: Vector<S>,
}

impl<S: Isa> LnTerms<S> {
    /// Requires a positive normal x.
    #[inline(always)]
    fn decompose(x: Vector<S>) -> Self {
        const TABLES: [[u64; 16]; 2] = {
            let (mut tables, mut j) = ([[0; 16]; 2], 0);
            while j < 16 {
                tables[0][j] = (1.0 / CENTERS[j]).to_bits();
                tables[1][j] = LN_CENTERS[j].to_bits();
                j += 1;
            }
            tables
        };
        // x = 2^exponent·mantissa, with the mantissa between its minimum and twice that.
        let min_mantissa_bits =
            if Vector::<S>::is_one_register() { 0.703_125 } else { FRAC_1_SQRT_2 }.to_bits();
        let shifted = x.map_bits(
            #[inline(always)]
            |bits| bits + (1.0_f64.to_bits() - min_mantissa_bits),
        );
        let exponent = shifted.map_bits(
            #[inline(always)]
            |bits| (bits >> 52) | TWO_52.to_bits(),
        ) - (TWO_52 + EXPONENT_BIAS);
        let mantissa = shifted.map_bits(
            #[inline(always)]
            |bits| (bits & ((1_u64 << 52) - 1)) + min_mantissa_bits,
        );
        if !Vector::<S>::is_one_register() {
            let (residual, inverse_sum) = (mantissa - 1.0, 1.0 / (mantissa + 1.0));
            let z = (residual * inverse_sum) * (residual * inverse_sum);
            let factor = evaluate_polynomial(z, &LN_COEFFICIENTS).mul_add(z, 2.0) * inverse_sum;
            return Self {
                exponent,
                ln_center: None,
                inverse_center: 1.0.into(),
                residual,
                factor,
            };
        }
        let inverse_center = shifted.map_bits(
            #[inline(always)]
            |bits| Vector::<S>::lookup(&TABLES[0], bits >> 48),
        );
        let ln_center = shifted.map_bits(
            #[inline(always)]
            |bits| Vector::<S>::lookup(&TABLES[1], bits >> 48),
        );
        let residual = mantissa.mul_add(inverse_center, -1.0);
        Self {
            exponent,
            ln_center: Some(ln_center),
            inverse_center,
            residual,
            factor: evaluate_polynomial(residual, &TABLE_LN_COEFFICIENTS),
        }
    }

    /// Recomputes the residual from `minus_one`, a value of x − 1 that is more accurate than x.
    #[inline(always)]
    fn refine_residual(mut self, minus_one: Vector<S>) -> Self {
        let residual = if self.ln_center.is_some() {
            minus_one.mul_add(self.inverse_center, self.inverse_center - 1.0)
        } else {
            minus_one
        };
        self.residual = self.exponent.eq(0.0).select(residual, self.residual);
        self
    }

    #[inline(always)]
    fn compute_offset(self) -> Vector<S> {
        if let Some(ln_center) = self.ln_center {
            self.exponent.mul_add(LN_2, ln_center)
        } else {
            self.exponent * LN_2
        }
    }

    #[inline(always)]
    fn compute_value(self) -> Vector<S> {
        self.residual.mul_add(self.factor, self.compute_offset())
    }
}

impl<S: Isa> Vector<S> {
    /// Returns ln x for a positive normal x.
    #[inline(always)]
    pub fn ln_positive(self) -> Self {
        LnTerms::decompose(self).compute_value()
    }

    /// Returns ln x for a positive normal x, using `minus_one`, an accurate value of x − 1.
    #[inline(always)]
    pub fn ln_normal(self, minus_one: Self) -> Self {
        LnTerms::decompose(self).refine_residual(minus_one).compute_value()
    }

    /// Returns −ln p for a positive normal p. Lanes in `is_near_one`, where p must be within 0.01
    /// of 1, use `complement`, an accurate value of 1 − p.
    #[inline(always)]
    pub fn neg_ln(self, is_near_one: Mask<S>, complement: Self) -> Self {
        let ln = LnTerms::decompose(self);
        is_near_one.select(complement, -ln.residual).mul_add(ln.factor, -ln.compute_offset())
    }

    #[inline(always)]
    fn ln_with_special_cases(self, minus_one: Option<Self>) -> Self {
        let is_subnormal = self.lt(f64::MIN_POSITIVE);
        let mut ln = LnTerms::decompose(is_subnormal.select(self * TWO_52, self));
        if let Some(minus_one) = minus_one {
            ln = ln.refine_residual(minus_one);
        }
        ln.exponent = is_subnormal.select(ln.exponent - 52.0, ln.exponent);
        let special_value =
            self.eq(0.0).select(f64::NEG_INFINITY, self.lt(0.0).select(f64::NAN, self));
        (self.gt(0.0) & self.lt(f64::INFINITY)).select(ln.compute_value(), special_value)
    }

    /// Like `ln_normal`, for any x.
    #[inline(always)]
    pub fn ln_given(self, minus_one: Self) -> Self {
        self.ln_with_special_cases(Some(minus_one))
    }

    #[inline(always)]
    pub fn ln(self) -> Self {
        self.ln_with_special_cases(None)
    }

    #[inline(always)]
    pub fn ln_1p(self) -> Self {
        (self + 1.0).ln_given(self)
    }
}

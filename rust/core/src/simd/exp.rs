//! Vector exponentials. Results below about 1e-308 are flushed to zero, which keeps subnormals out
//! of hot loops.

use std::f64::consts::{LN_2, LOG2_E, SQRT_2};

use super::math::{EXPONENT_BIAS, TWO_52, evaluate_polynomial};
use super::{Isa, Vector};

/// Chebyshev fit of (eʳ − 1 − r)/r² on |r| ≤ ln(2)/2.
const EXP_COEFFICIENTS: [f64; 10] = [
    0.500_000_000_000_000_1,
    0.166_666_666_666_666_69,
    0.041_666_666_666_623_824,
    0.008_333_333_333_330_039,
    0.001_388_888_891_736_708_1,
    0.000_198_412_698_631_715_57,
    2.480_152_105_786_820_4e-5,
    2.755_726_827_690_569_6e-6,
    2.762_020_159_103_154_7e-7,
    2.510_047_250_569_499_6e-8,
];
/// The same fit on |r| ≤ ln(2)/32, the range that remains after a lookup of 2^(j/16).
const TABLE_EXP_COEFFICIENTS: [f64; 5] = [
    0.5,
    0.166_666_666_652_962_23,
    0.041_666_666_664_953_62,
    0.008_333_449_934_107_185,
    0.001_388_903_463_966_586_4,
];
const ROOTS_OF_TWO: [f64; 16] = [
    1.0,
    1.044_273_782_427_413_8,
    1.090_507_732_665_257_7,
    1.138_788_634_756_691_6,
    1.189_207_115_002_721,
    1.241_857_812_073_484,
    1.296_839_554_651_009_6,
    1.354_255_546_936_892_7,
    SQRT_2,
    1.476_826_145_939_499_3,
    1.542_210_825_407_940_7,
    1.610_490_331_949_254_3,
    1.681_792_830_507_429,
    1.756_252_160_373_299_5,
    1.834_008_086_409_342_4,
    1.915_206_561_397_147_4,
];
/// The rounding error of `LOG2_E`.
const LOG2_E_LOW: f64 = 2.035_527_374_093_103_3e-17;
/// At and below this argument the exponent field, and therefore the result, is zero.
const MIN_EXP_ARGUMENT: f64 = -EXPONENT_BIAS * LN_2;
/// At this argument the exponent field is all ones and the mantissa is zero, which is infinity.
const MAX_EXP_ARGUMENT: f64 = (EXPONENT_BIAS + 1.0) * LN_2;

/// Converts a fit of (eʳ − 1 − r)/r² to a fit of (eʳ − 1)/f in f = r/`unit`.
const fn rescale_coefficients<const N: usize>(coefficients: &[f64], unit: f64) -> [f64; N] {
    let (mut rescaled, mut power, mut i) = ([unit; N], unit, 1);
    while i < N {
        power *= unit;
        rescaled[i] = coefficients[i - 1] * power;
        i += 1;
    }
    rescaled
}

/// An exponential as scale·(1 + remainder·polynomial), where `remainder` is the exponent minus its
/// rounded value.
#[derive(Clone, Copy)]
struct ExpFactors<S: Isa> {
    scale: Vector<S>,
    remainder: Vector<S>,
    polynomial: Vector<S>,
}

impl<S: Isa> ExpFactors<S> {
    /// Factors 2^(x·(rate + `rate_low`)), which must be in the range of f64. `scale` is a power of
    /// two or, if a lookup table fits in registers, a rounded power of 2^(1/16).
    #[inline(always)]
    fn new(x: Vector<S>, rate: f64, rate_low: Option<f64>) -> Self {
        Self::with_table_option(x, rate, rate_low, Vector::<S>::is_one_register())
    }

    #[inline(always)]
    fn with_table_option(x: Vector<S>, rate: f64, rate_low: Option<f64>, uses_table: bool) -> Self {
        // The table index remains in the shifted bits, so it is subtracted from each entry.
        const TABLE: [u64; 16] = {
            let (mut table, mut j) = ([0; 16], 0);
            while j < 16 {
                table[j] =
                    (ROOTS_OF_TWO[j].to_bits() - 1.0_f64.to_bits()).wrapping_sub((j as u64) << 48);
                j += 1;
            }
            table
        };
        let steps_per_octave = if uses_table { 16.0 } else { 1.0 };
        // Adding this constant leaves the biased exponent, in table steps, in the low bits.
        let rounding_constant = 1.5 * TWO_52 + EXPONENT_BIAS * steps_per_octave;
        let rounded = x.mul_add(rate * steps_per_octave, rounding_constant);
        let mut remainder = x.exact_mul_add(rate * steps_per_octave, rounding_constant - rounded);
        if let Some(rate_low) = rate_low {
            remainder = x.mul_add(rate_low * steps_per_octave, remainder);
        }
        let scale = rounded.map_bits(
            #[inline(always)]
            |bits| {
                if uses_table {
                    Vector::<S>::lookup(&TABLE, bits) + (bits << 48)
                } else {
                    bits << 52
                }
            },
        );
        let polynomial = if uses_table {
            evaluate_polynomial(
                remainder,
                &const { rescale_coefficients::<6>(&TABLE_EXP_COEFFICIENTS, LN_2 / 16.0) },
            )
        } else {
            evaluate_polynomial(
                remainder,
                &const { rescale_coefficients::<11>(&EXP_COEFFICIENTS, LN_2) },
            )
        };
        Self { scale, remainder, polynomial }
    }

    #[inline(always)]
    fn compute_value_and_complement(self) -> (Vector<S>, Vector<S>) {
        let scaled_remainder = self.scale * self.remainder;
        (
            scaled_remainder.mul_add(self.polynomial, self.scale),
            (-scaled_remainder).mul_add(self.polynomial, 1.0 - self.scale),
        )
    }
}

/// Precomputed constants of exp(−η·x), for an η in [1e-300, 1e300].
#[derive(Clone, Copy)]
pub(crate) struct Rate {
    neg_eta_log2_e: f64,
    /// At and above this x the result is zero.
    max_argument: f64,
}

impl Rate {
    #[inline(always)]
    pub fn new(eta: f64) -> Self {
        Self { neg_eta_log2_e: -eta * LOG2_E, max_argument: -MIN_EXP_ARGUMENT / eta }
    }
}

impl<S: Isa> Vector<S> {
    /// Returns eˣ within 4 ULP.
    #[inline(always)]
    pub fn exp(self) -> Self {
        let ExpFactors { scale, remainder, polynomial } = ExpFactors::new(
            self.clamp(MIN_EXP_ARGUMENT, MAX_EXP_ARGUMENT),
            LOG2_E,
            Some(LOG2_E_LOW),
        );
        scale * remainder.mul_add(polynomial, 1.0)
    }

    /// Returns eˣ − 1 within 4 ULP for x ≤ 709, and otherwise infinity. It uses no table, since the
    /// subtraction would amplify the rounding error of an entry.
    #[inline(always)]
    pub fn exp_m1(self) -> Self {
        let ExpFactors { scale, remainder, polynomial } = ExpFactors::with_table_option(
            Self::splat(MIN_EXP_ARGUMENT).max(self),
            LOG2_E,
            Some(LOG2_E_LOW),
            false,
        );
        self.gt(709.0).select(f64::INFINITY, scale.mul_add(remainder * polynomial, scale - 1.0))
    }

    /// Returns eˣ for x ≤ 709, within 4 ULP of the exact result for an argument within 1 ULP of x.
    #[inline(always)]
    pub fn exp_bounded(self) -> Self {
        self.exp_and_complement().0
    }

    /// Returns `exp_bounded`, and 1 − eˣ with a relative error of at most 1e-14.
    #[inline(always)]
    pub fn exp_and_complement(self) -> (Self, Self) {
        ExpFactors::new(Self::splat(MIN_EXP_ARGUMENT).max(self), LOG2_E, None)
            .compute_value_and_complement()
    }

    /// Returns `exp_and_complement` of −η·x.
    #[inline(always)]
    pub fn exp_neg_scaled(self, rate: Rate) -> (Self, Self) {
        ExpFactors::new(Self::splat(rate.max_argument).min(self), rate.neg_eta_log2_e, None)
            .compute_value_and_complement()
    }
}

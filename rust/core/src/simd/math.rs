//! Helpers that `exp` and `ln` share, and functions that are built from both.

use super::{Isa, Vector};

pub(super) const TWO_52: f64 = 4_503_599_627_370_496.0;
pub(super) const EXPONENT_BIAS: f64 = 1023.0;

/// Evaluates a polynomial, lowest degree first. Two interleaved Horner chains halve the latency.
#[inline(always)]
pub(crate) fn evaluate_polynomial<S: Isa, const N: usize>(
    x: Vector<S>,
    coefficients: &[f64; N],
) -> Vector<S> {
    let (mut high, mut low, square) =
        (Vector::splat(coefficients[N - 1]), Vector::splat(coefficients[N - 2]), x * x);
    for &coefficient in coefficients[..N - 2].iter().rev() {
        (high, low) = (low, high.mul_add(square, coefficient));
    }
    high.mul_add(x, low)
}

impl<S: Isa> Vector<S> {
    /// Returns ln(eˣ + eʸ).
    #[inline(always)]
    pub fn ln_add_exp(self, other: Self) -> Self {
        let (high, low) = (self.max(other), self.min(other));
        high.is_finite().select(high + (low - high).exp_bounded().ln_1p(), high)
    }

    /// Returns xᵖ for x ≥ 0 and p > 0. A small multiple of ½ needs no logarithm.
    #[inline(always)]
    pub fn pow(self, p: f64) -> Self {
        if p == 2.0 {
            return self * self;
        } else if p == 0.5 {
            return self.sqrt();
        }
        let twice_p = (2.0 * p) as u32;
        if f64::from(twice_p) != 2.0 * p || twice_p > 64 {
            return (self.ln() * p).exp();
        }
        let mut result = if twice_p & 1 == 1 { self.sqrt() } else { Self::splat(1.0) };
        let (mut base, mut exponent) = (self, twice_p >> 1);
        while exponent > 0 {
            if exponent & 1 == 1 {
                result *= base;
            }
            base *= base;
            exponent >>= 1;
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use crate::simd::{Isa, Rate, SimdLevel, Vector, dispatch};

    fn assert_within_4_ulp<S: Isa>(
        actual_function: fn(Vector<S>) -> Vector<S>,
        expected_function: fn(f64) -> f64,
        inputs: &[f64],
    ) {
        for &x in inputs {
            let (actual, expected) =
                (actual_function(Vector::splat(x)).first(), expected_function(x));
            let ulps = (actual.to_bits() as i64).abs_diff(expected.to_bits() as i64);
            assert!(
                ulps <= 4 || actual == expected || (actual.is_nan() && expected.is_nan()),
                "{x}: got {actual}, expected {expected}"
            );
        }
    }

    fn assert_bounded_exp_is_accurate<S: Isa>(exponents: &[f64]) {
        for &x in exponents.iter().filter(|&&x| x < 708.0 && x.abs() > 1e-300) {
            let (value, complement) = Vector::<S>::splat(x).exp_and_complement();
            let (reciprocal, _) = Vector::<S>::splat(x).exp_neg_scaled(Rate::new(1.0));
            let tolerance = (4.0 + x.abs().min(708.0)) * f64::EPSILON;
            assert!((value.first() - x.exp()).abs() <= tolerance * x.exp(), "{x}");
            assert!((complement.first() / x.exp_m1() + 1.0).abs() <= tolerance.max(1e-14), "{x}");
            assert!(
                x < -708.0 || (reciprocal.first() * x.exp() - 1.0).abs() <= 2.0 * tolerance,
                "{x}"
            );
        }
    }

    #[test]
    fn elementary_functions_match_libm_at_every_level() {
        let magnitudes: Vec<f64> =
            (-74_400..70_900).step_by(7).map(|i| (f64::from(i) / 100.0).exp()).collect();
        let mut inputs: Vec<f64> = (-4000..4000).map(|i| f64::from(i) / 1013.0).collect();
        inputs.extend(magnitudes.iter().flat_map(|&x| [x, -x, 1.0 + x, 1.0 - x]));
        inputs.extend([f64::INFINITY, f64::NEG_INFINITY, f64::NAN]);
        let mut exponents = inputs.clone();
        exponents.retain(|x| !(708.0..746.0).contains(&x.abs()));
        // `ln_1p` scales its argument down, which loses bits of a subnormal.
        let mut normal_inputs = inputs.clone();
        normal_inputs.retain(|x| !(x * 0.25).is_subnormal() && !x.is_subnormal());
        for level in SimdLevel::list_available() {
            dispatch!(level, S => {
                assert_within_4_ulp::<S>(Vector::exp, f64::exp, &exponents);
                assert_within_4_ulp::<S>(Vector::exp_m1, f64::exp_m1, &exponents);
                assert_bounded_exp_is_accurate::<S>(&exponents);
                assert_within_4_ulp::<S>(Vector::ln, f64::ln, &inputs);
                assert_within_4_ulp::<S>(Vector::ln_1p, f64::ln_1p, &normal_inputs);
                let bases = &inputs[..8000];
                assert_within_4_ulp::<S>(|x| x.abs().pow(2.5), |x| x.abs().powf(2.5), bases);
            });
        }
    }

    #[test]
    fn transpose_and_prefix_sum_match_expected_lanes() {
        for level in SimdLevel::list_available() {
            dispatch!(level, S => {
                let rows: [Vector<S>; 8] =
                    from_fn(|i| Vector::new(from_fn(|j| (8 * i + j) as f64)));
                let column = crate::simd::transpose(rows)[3].lanes();
                assert_eq!(column, [3.0, 11.0, 19.0, 27.0, 35.0, 43.0, 51.0, 59.0]);
                let sums = rows[0].compute_exclusive_prefix_sum(Vector::opaque(0.0));
                assert_eq!(sums.lanes(), [0.0, 0.0, 1.0, 3.0, 6.0, 10.0, 15.0, 21.0]);
            });
        }
    }
}

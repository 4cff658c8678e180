//! The standard normal distribution.

use super::{Isa, Vector, evaluate_polynomial};

/// The tail probability beyond this score is 1e-19.
pub(crate) const MAX_NORMAL_SCORE: f64 = 9.0;

/// 1/√(2π).
const MAX_DENSITY: f64 = 0.398_942_280_401_432_7;

/// Chebyshev fit of Φ(−a)·exp(a²/2) in t = (a − 4)/(a + 4), for 0 ≤ a ≤ `MAX_NORMAL_SCORE`.
const TAIL_COEFFICIENTS: [f64; 17] = [
    0.094_410_641_301_969_08,
    -0.170_397_721_548_455_03,
    0.124_379_255_339_210_25,
    -0.071_707_407_337_906_37,
    0.030_864_804_109_428_233,
    -0.008_492_095_469_437_683,
    0.000_507_562_018_294_757_2,
    0.000_638_813_519_532_820_1,
    -0.000_187_184_097_908_247_44,
    -4.555_129_216_301_413e-5,
    2.865_309_113_497_833_6e-5,
    4.618_260_543_741_301e-6,
    -4.346_890_737_082_017e-6,
    -8.525_120_093_215_767e-7,
    7.420_005_420_154_243e-7,
    3.804_672_003_709_98e-7,
    5.721_537_161_483_953e-8,
];

impl<S: Isa> Vector<S> {
    /// Returns Φ(−a) and the density φ(a), for 0 ≤ a ≤ `MAX_NORMAL_SCORE`.
    #[inline(always)]
    pub fn compute_normal_tail(self) -> (Self, Self) {
        let exponential = (self * self * -0.5).exp_bounded();
        let ratio = evaluate_polynomial((self - 4.0) / (self + 4.0), &TAIL_COEFFICIENTS);
        (exponential * ratio, exponential * MAX_DENSITY)
    }

    /// Returns Φ⁻¹(p), limited to ±`MAX_NORMAL_SCORE`, by bisection.
    #[inline(always)]
    pub fn compute_normal_score(self) -> Self {
        let (tail, mut score, mut step) = (self.min(1.0 - self), Self::zero(), MAX_NORMAL_SCORE);
        for _ in 0..f64::MANTISSA_DIGITS + 3 {
            step *= 0.5;
            score = (score + step).compute_normal_tail().0.ge(tail).select(score + step, score);
        }
        self.lt(0.5).select(-score, score)
    }
}

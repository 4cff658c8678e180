//! u(x) = (1 − e⁻ˣ)ᵞ·x, which turns log loss into focal loss.

use super::GeneratorFormula;
use crate::simd::{Isa, Vector};

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Focal {
    gamma: f64,
}

impl Focal {
    /// Returns ln u and its first two derivatives with respect to ln x, for a positive normal x.
    #[inline(always)]
    fn compute_ln_derivatives<S: Isa>(&self, x: Vector<S>, ln_x: Vector<S>) -> [Vector<S>; 3] {
        let (exp_neg_x, complement) = (-x).exp_and_complement();
        let ratio = x / complement;
        let correction = ratio * exp_neg_x * self.gamma;
        [
            complement.ln_normal(-exp_neg_x).mul_add(self.gamma, ln_x),
            correction + 1.0,
            correction * (1.0 - ratio),
        ]
    }
}

impl GeneratorFormula for Focal {
    #[inline(always)]
    fn compute_value<S: Isa>(&self, x: Vector<S>) -> Vector<S> {
        (-x).exp_and_complement().1.pow(self.gamma) * x
    }

    #[inline(always)]
    fn compute_ln_value<S: Isa>(&self, x: Vector<S>) -> (Vector<S>, Vector<S>) {
        let [z, elasticity, _] =
            self.compute_ln_derivatives(x.clamp(f64::MIN_POSITIVE, 1e300), x.ln());
        (z, elasticity)
    }

    /// Uses Halley's method in ln x, with a Newton step far from the root. In ln x, ln u is concave
    /// and below both of its asymptotes, so the iteration converges from any starting point.
    #[inline(always)]
    fn compute_ln_inverse<S: Isa>(&self, z: Vector<S>, guess: Vector<S>) -> (Vector<S>, Vector<S>) {
        let min_ln_x = (z * (1.0 / (self.gamma + 1.0))).max(z);
        let is_in_range = min_ln_x.abs().lt(700.0);
        let mut is_active = is_in_range;
        let ln_guess = if guess.gt(0.0).any() { guess.ln() } else { f64::NAN.into() };
        let is_valid_guess = is_in_range & ln_guess.ge(min_ln_x) & ln_guess.lt(700.0);
        let (mut ln_x, mut x, mut elasticity) =
            (is_valid_guess.select(ln_guess, min_ln_x), guess, Vector::splat(1.0));
        if !is_valid_guess.all() {
            x = is_valid_guess.select(guess, ln_x.exp());
        }
        for _ in 0..100 {
            let [ln_u, first_derivative, second_derivative] = self.compute_ln_derivatives(x, ln_x);
            let (square, correction) =
                (first_derivative * first_derivative, (z - ln_u) * second_derivative * 0.5);
            let step = (z - ln_u) * first_derivative
                / correction.abs().lt(0.25 * square).select(square + correction, square);
            elasticity =
                is_active.select(second_derivative.mul_add(step, first_derivative), elasticity);
            // The final step is short enough for a Taylor series to replace the exponential.
            let relative_change = step.mul_add(1.0 / 6.0, 0.5).mul_add(step * step, step);
            (ln_x, x) =
                ((ln_x + step).max(min_ln_x), is_active.select(x.mul_add(relative_change, x), x));
            is_active = is_active & step.abs().gt(1e-5);
            if !is_active.any() {
                break;
            }
            x = is_active.select(ln_x.exp(), x);
        }
        (x, elasticity)
    }
}

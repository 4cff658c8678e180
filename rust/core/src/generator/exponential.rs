//! u(x) = (eᵃˣ − 1)/a.

use super::GeneratorFormula;
use crate::simd::{Isa, Vector};

#[derive(Clone, Debug, serde::Deserialize)]
#[serde(from = "ExponentialParameters")]
pub struct Exponential {
    a: f64,
    ln_a: f64,
}

#[derive(serde::Deserialize)]
struct ExponentialParameters {
    a: f64,
}

impl From<ExponentialParameters> for Exponential {
    fn from(ExponentialParameters { a }: ExponentialParameters) -> Self {
        Self { a, ln_a: a.ln() }
    }
}

impl GeneratorFormula for Exponential {
    #[inline(always)]
    fn compute_value<S: Isa>(&self, x: Vector<S>) -> Vector<S> {
        (x * self.a).exp_m1() * (1.0 / self.a)
    }

    #[inline(always)]
    fn compute_inverse<S: Isa>(&self, y: Vector<S>) -> Vector<S> {
        (y * self.a).ln_1p() * (1.0 / self.a)
    }

    #[inline(always)]
    fn compute_derivative<S: Isa>(&self, x: Vector<S>) -> Vector<S> {
        (x * self.a).exp()
    }

    #[inline(always)]
    fn compute_ln_value<S: Isa>(&self, x: Vector<S>) -> (Vector<S>, Vector<S>) {
        let ax = x * self.a;
        let complement = (-ax).exp_and_complement().1;
        (ax + (complement * (1.0 / self.a)).ln(), ax / complement)
    }

    #[inline(always)]
    fn compute_ln_inverse<S: Isa>(
        &self,
        z: Vector<S>,
        _guess: Vector<S>,
    ) -> (Vector<S>, Vector<S>) {
        let t = z + self.ln_a;
        let exp_neg_abs = (-t.abs()).exp_bounded();
        let ax = Vector::zero().max(t) + (exp_neg_abs + 1.0).ln_normal(exp_neg_abs);
        (ax * (1.0 / self.a), ax * (exp_neg_abs + 1.0) / t.gt(0.0).select(1.0, exp_neg_abs))
    }
}

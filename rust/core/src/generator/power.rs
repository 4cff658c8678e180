//! u(x) = xᵖ. The ordinary sum is p = 1.

use super::GeneratorFormula;
use crate::simd::{Isa, Vector};

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Power {
    pub(super) p: f64,
}

impl GeneratorFormula for Power {
    #[inline(always)]
    fn compute_value<S: Isa>(&self, x: Vector<S>) -> Vector<S> {
        x.pow(self.p)
    }

    #[inline(always)]
    fn compute_inverse<S: Isa>(&self, y: Vector<S>) -> Vector<S> {
        y.pow(1.0 / self.p)
    }

    #[inline(always)]
    fn compute_derivative<S: Isa>(&self, x: Vector<S>) -> Vector<S> {
        let p = self.p;
        if p >= 1.0 { p * x.pow(p - 1.0) } else { p / x.pow(1.0 - p) }
    }

    #[inline(always)]
    fn compute_ln_value<S: Isa>(&self, x: Vector<S>) -> (Vector<S>, Vector<S>) {
        (x.ln() * self.p, self.p.into())
    }

    #[inline(always)]
    fn compute_ln_inverse<S: Isa>(
        &self,
        z: Vector<S>,
        _guess: Vector<S>,
    ) -> (Vector<S>, Vector<S>) {
        ((z * (1.0 / self.p)).exp(), self.p.into())
    }

    fn get_power(&self) -> Option<f64> {
        Some(self.p)
    }
}

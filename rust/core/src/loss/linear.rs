//! Linear loss, 1 − p.

use super::class::{ClassLoss, ProbabilitySums, write_thresholded_masses};
use crate::generator::Dual;
use crate::simd::{Isa, Vector};
use crate::substitution::Budgets;

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Linear;

impl ClassLoss for Linear {
    const NONSMOOTH_THRESHOLD: f64 = f64::INFINITY;
    const IS_LOCAL: bool = true;

    #[inline(always)]
    fn compute_loss<S: Isa>(&self, p: Vector<S>, sums: &ProbabilitySums<S>) -> Vector<S> {
        sums.compute_complement(p)
    }

    #[inline(always)]
    fn compute_derivative<S: Isa>(
        _entry: Vector<S>,
        indicator: Vector<S>,
        _p: Vector<S>,
        _sums: &ProbabilitySums<S>,
    ) -> Vector<S> {
        -indicator
    }

    /// The root satisfies Σ(1 − b)₊ = 1. Beyond the vertex, the term of the second smallest budget
    /// becomes negative.
    #[inline(always)]
    fn compute_infeasibility<S: Isa>(budgets: &Budgets<S>) -> Dual<S> {
        let Budgets { smallest, second_smallest, reduction, .. } = *budgets;
        let (mut mass_sum, mut derivative_sum) = (Vector::zero(), Vector::zero());
        budgets.visit_others(
            #[inline(always)]
            |other| {
                mass_sum += (1.0 - other.value).max(0.0);
                derivative_sum += other.value.lt(1.0).select(other.derivative, 0.0);
            },
        );
        Dual::new(
            reduction.sum(mass_sum) + (1.0 - second_smallest.value) - smallest.value,
            -(reduction.sum(derivative_sum) + second_smallest.derivative + smallest.derivative),
        )
    }

    #[inline(always)]
    fn write_minimizer<S: Isa>(budgets: &Budgets<S>, output: &mut [Vector<S>]) {
        write_thresholded_masses(Vector::splat(1.0), budgets, output);
    }
}

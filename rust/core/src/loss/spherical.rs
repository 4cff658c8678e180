//! Spherical loss, 1 − p/‖p‖.

use super::class::{ClassLoss, ProbabilitySums, write_thresholded_masses};
use crate::generator::Dual;
use crate::simd::{Isa, Vector};
use crate::substitution::{Budgets, compute_dual_sqrt};

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Spherical;

impl ClassLoss for Spherical {
    #[inline(always)]
    fn compute_loss<S: Isa>(&self, p: Vector<S>, sums: &ProbabilitySums<S>) -> Vector<S> {
        let norm = sums.square_sum.sqrt();
        // The standard formula suffers cancellation near a vertex, where p rounds to the norm.
        let loss_near_vertex = sums.minor_square_sum
            / norm.mul_add((sums.square_sum - sums.minor_square_sum).sqrt(), sums.square_sum);
        p.gt(0.5).select(loss_near_vertex, p.mul_add(-1.0 / norm, 1.0))
    }

    #[inline(always)]
    fn compute_derivative<S: Isa>(
        entry: Vector<S>,
        indicator: Vector<S>,
        p: Vector<S>,
        sums: &ProbabilitySums<S>,
    ) -> Vector<S> {
        (entry * (p / sums.square_sum) - indicator) * (1.0 / sums.square_sum.sqrt())
    }

    /// The root satisfies ‖(1 − b)₊‖ = 1. Returns the norm of the other classes minus the maximum
    /// that the smallest budget allows. Beyond the vertex, the term of the second smallest budget
    /// becomes negative.
    #[inline(always)]
    fn compute_infeasibility<S: Isa>(budgets: &Budgets<S>) -> Dual<S> {
        let Budgets { smallest, second_smallest, reduction, .. } = *budgets;
        let (mut square_sum, mut derivative_sum) = (Vector::zero(), Vector::zero());
        budgets.visit_others(
            #[inline(always)]
            |other| {
                let p = (1.0 - other.value).max(0.0);
                square_sum = p.mul_add(p, square_sum);
                derivative_sum += p.gt(0.0).select(p * other.derivative, 0.0);
            },
        );
        let p = 1.0 - second_smallest.value;
        let norm = p.mul_add(p, reduction.sum(square_sum)).sqrt();
        let derivative =
            p.mul_add(second_smallest.derivative, reduction.sum(derivative_sum)) / norm;
        let b = smallest.value.min(1.0);
        let max_norm =
            compute_dual_sqrt(Dual::new(b * (2.0 - b), 2.0 * (1.0 - b) * smallest.derivative));
        let has_second_mass = p.gt(0.0);
        Dual::new(
            has_second_mass.select(norm, p) - max_norm.value,
            -has_second_mass.select(derivative, second_smallest.derivative) - max_norm.derivative,
        )
    }

    #[inline(always)]
    fn write_minimizer<S: Isa>(budgets: &Budgets<S>, output: &mut [Vector<S>]) {
        write_thresholded_masses(Vector::splat(1.0), budgets, output);
    }
}

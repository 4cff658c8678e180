//! Brier loss, ‖p − e‖², summed over all classes.

use std::f64::consts::SQRT_2;

use super::class::{ClassLoss, ProbabilitySums, write_thresholded_masses};
use crate::generator::Dual;
use crate::simd::{Isa, Reduction, Vector, find_simplex_threshold};
use crate::substitution::{Budgets, compute_dual_sqrt};

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Brier;

/// Returns the s with Σ(s − b)₊ = 2. The term of the second smallest budget is included even if it
/// is negative, which extends the search smoothly beyond the vertex.
#[inline(always)]
fn compute_threshold<S: Isa>(budgets: &Budgets<S>) -> Vector<S> {
    let Budgets { smallest, second_smallest, reduction, warm_start, .. } = *budgets;
    let target = smallest.value + second_smallest.value + 2.0;
    // With many classes, starting from the previous threshold saves most of the iterations.
    let guess = if reduction.specialize::<S>() == Reduction::Horizontal {
        smallest.value + warm_start.get()
    } else {
        f64::NAN.into()
    };
    let threshold = find_simplex_threshold(
        target,
        2.0,
        guess,
        reduction,
        #[inline(always)]
        |active_set| {
            budgets.visit_others(
                #[inline(always)]
                |other| active_set.add(other.value),
            );
        },
    );
    warm_start.set(threshold - smallest.value);
    threshold
}

impl ClassLoss for Brier {
    const IS_SHIFT_INVARIANT: bool = true;

    #[inline(always)]
    fn compute_loss<S: Isa>(&self, p: Vector<S>, sums: &ProbabilitySums<S>) -> Vector<S> {
        // The standard formula suffers cancellation near a vertex.
        let loss_near_vertex = sums.minor_sum.mul_add(sums.minor_sum, sums.minor_square_sum);
        p.gt(0.5).select(loss_near_vertex, p.mul_add(-2.0, sums.square_sum + 1.0))
    }

    #[inline(always)]
    fn compute_derivative<S: Isa>(
        entry: Vector<S>,
        indicator: Vector<S>,
        _p: Vector<S>,
        _sums: &ProbabilitySums<S>,
    ) -> Vector<S> {
        2.0 * (entry - indicator)
    }

    /// Returns the minimizer's distance from the vertex of the smallest budget, minus the distance
    /// that this budget allows.
    #[inline(always)]
    fn compute_infeasibility<S: Isa>(budgets: &Budgets<S>) -> Dual<S> {
        let Budgets { smallest, second_smallest, reduction, .. } = *budgets;
        let threshold = compute_threshold(budgets);
        let (mut minor_sum, mut square_sum, mut derivative_sum) =
            (Vector::zero(), Vector::zero(), Vector::zero());
        budgets.visit_others(
            #[inline(always)]
            |other| {
                let p = ((threshold - other.value) * 0.5).max(0.0);
                minor_sum += p;
                square_sum = p.mul_add(p, square_sum);
                derivative_sum +=
                    p.gt(0.0).select(p * (smallest.derivative - other.derivative), 0.0);
            },
        );
        let (p, derivative_gap) = (
            (threshold - second_smallest.value) * 0.5,
            smallest.derivative - second_smallest.derivative,
        );
        let minor_sum = reduction.sum(minor_sum) + p;
        let distance = (minor_sum * minor_sum + p.mul_add(p, reduction.sum(square_sum))).sqrt();
        let derivative =
            p.mul_add(derivative_gap, reduction.sum(derivative_sum)) / (2.0 * distance);
        let (has_second_mass, max_distance) = (p.gt(0.0), compute_dual_sqrt(smallest));
        Dual::new(
            has_second_mass.select(distance, p * SQRT_2) - max_distance.value,
            has_second_mass.select(derivative, derivative_gap * (SQRT_2 / 4.0))
                - max_distance.derivative,
        )
    }

    #[inline(always)]
    fn write_minimizer<S: Isa>(budgets: &Budgets<S>, output: &mut [Vector<S>]) {
        write_thresholded_masses(
            compute_threshold(budgets).min(budgets.smallest.value + 2.0),
            budgets,
            output,
        );
    }
}

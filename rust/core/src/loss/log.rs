//! Log loss, −ln p.

use super::class::{ClassLoss, ProbabilitySums, normalize_probabilities, select_by_index};
use crate::generator::Dual;
use crate::simd::{Isa, Mask, Vector};
use crate::substitution::{Budgets, MAX_BUDGET};

#[derive(Clone, Copy, Debug, serde::Deserialize)]
pub struct Log {
    /// Smaller probabilities are raised to this value.
    pub floor: f64,
}

impl Log {
    /// Like [`Loss::validate_and_normalize`](super::Loss), for one forecast group.
    #[inline(always)]
    pub(crate) fn validate_and_normalize<S: Isa>(self, group: &mut [Vector<S>]) -> Mask<S> {
        normalize_probabilities(group, self.floor, None)
    }

    #[inline(always)]
    pub(crate) fn compute_cost<S: Isa>(self, group: &[Vector<S>], outcome: Vector<S>) -> Vector<S> {
        self.compute_loss(select_by_index(group, outcome), &ProbabilitySums::from_group(group))
    }
}

impl ClassLoss for Log {
    const IS_SHIFT_INVARIANT: bool = true;
    const IS_BOUNDED: bool = false;
    const IS_LOCAL: bool = true;

    fn get_floor(&self) -> f64 {
        self.floor
    }

    fn as_log_loss(&self) -> Option<Log> {
        Some(*self)
    }

    #[inline(always)]
    fn compute_loss<S: Isa>(&self, p: Vector<S>, sums: &ProbabilitySums<S>) -> Vector<S> {
        // Above this floor every probability is a normal float.
        if self.floor > 1e-300 {
            p.neg_ln(p.gt(0.99), sums.minor_sum)
        } else {
            0.0 - p.ln_given(-sums.minor_sum)
        }
    }

    #[inline(always)]
    fn compute_derivative<S: Isa>(
        _entry: Vector<S>,
        indicator: Vector<S>,
        p: Vector<S>,
        _sums: &ProbabilitySums<S>,
    ) -> Vector<S> {
        // The cap keeps the square of the derivative finite.
        indicator * (-1.0 / p.max(1e-100))
    }

    /// Returns ln Σₖ₌₁ exp(−bₖ) − ln(1 − exp(−b₀)), which compares the probability that the other
    /// classes require with what the first leaves. Unlike ln Σ exp(−b), it is well conditioned when
    /// the first probability is near 1.
    #[inline(always)]
    fn compute_infeasibility<S: Isa>(budgets: &Budgets<S>) -> Dual<S> {
        let Budgets { smallest, second_smallest, reduction, .. } = *budgets;
        let (mut mass_sum, mut derivative_sum) = (Vector::zero(), Vector::zero());
        budgets.visit_others(
            #[inline(always)]
            |other| {
                let term = (second_smallest.value - other.value).exp_bounded();
                mass_sum += term;
                derivative_sum = term
                    .gt(0.0)
                    .select(term.mul_add(other.derivative, derivative_sum), derivative_sum);
            },
        );
        let (mass_sum, derivative_sum) = (
            reduction.sum(mass_sum) + 1.0,
            reduction.sum(derivative_sum) + second_smallest.derivative,
        );
        let (min_probability, complement) = (-smallest.value).exp_and_complement();
        let inverse_complement = 1.0 / complement;
        Dual::new(
            (mass_sum * inverse_complement).ln() - second_smallest.value,
            -(derivative_sum / mass_sum
                + smallest.derivative * min_probability * inverse_complement),
        )
    }

    #[inline(always)]
    fn write_minimizer<S: Isa>(budgets: &Budgets<S>, output: &mut [Vector<S>]) {
        let smallest = budgets.smallest.value;
        budgets.write_mapped(
            output,
            #[inline(always)]
            |budget| {
                let mass = (smallest - budget).exp_bounded();
                // A finite budget must not become an infinite loss by underflow.
                budget.lt(MAX_BUDGET).select(mass.max(1e-307), mass)
            },
        );
    }
}

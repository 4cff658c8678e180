//! The budgets as a function of s, and the bracketed Newton search for the root.

use std::cell::Cell;

use super::budgets::{BudgetStorage, Budgets};
use super::{
    IntervalBounds, MAX_BUDGET, Minimax, SubstitutionMethod, SubstitutionProblem,
    SubstitutionSolver,
};
use crate::generator::{Dual, Generator};

use crate::simd::{Isa, Mask, Reduction, Vector};

/// A relative Newton step of this size leaves an error of about its square.
const STEP_TOLERANCE: f64 = 2e-8;
/// Where the derivative is discontinuous, the error can be as large as the step.
const NONSMOOTH_TOLERANCE: f64 = 1e-13;

/// An upper bound on any class loss of the uniform prediction. A much larger shift would absorb the
/// differences between the budgets in rounding.
const MAX_CLASS_BUDGET_SHIFT: f64 = 16.0;

/// The budgets b as functions of s.
///
/// For the ratio method, u(b) = c·u(ψ) with c = s^`order`, so that b is nearly s·ψ. For the
/// difference method, u(b) − u(ψ) is equal in all rows, and s is the smallest budget.
pub(super) struct BudgetCurve<'a, S: Isa> {
    generator: &'a dyn Generator<S>,
    method: SubstitutionMethod,
    reduction: Reduction,
    /// Whether the budgets are linear in s, so that `rows` alone determines them.
    is_linear: bool,
    pub order: Vector<S>,
    /// Initially the s at which the budgets equal ψ, and after the search the root.
    s: Vector<S>,
    /// An s at which the budgets are known to be feasible.
    max_s: Vector<S>,
    /// Unless `is_linear`, the search overwrites these with the budgets at the root.
    rows: &'a mut [Vector<S>],
    warm_start: Cell<Vector<S>>,
    ln_offsets: &'a [Dual<S>],
    ln_targets: &'a mut [Dual<S>],
    budgets: &'a mut [Dual<S>],
}

impl<'a, S: Isa> BudgetCurve<'a, S> {
    #[inline(always)]
    pub fn new(
        solver: &'a mut SubstitutionSolver<S>,
        row_count: usize,
        problem: &SubstitutionProblem<'a, S>,
        method: SubstitutionMethod,
    ) -> Self {
        let SubstitutionSolver { rows, ln_offsets, ln_targets, budgets, .. } = solver;
        let (generator, rows) = (problem.generator, &mut rows[..row_count]);
        let is_linear =
            generator.get_power().is_some_and(|p| method == SubstitutionMethod::Ratio || p == 1.0);
        let s = if method == SubstitutionMethod::Ratio { Vector::splat(1.0) } else { rows[0] };
        let mut order = Vector::splat(1.0);
        if is_linear && method == SubstitutionMethod::Difference {
            for row in rows.iter_mut() {
                *row = *row - s.min(MAX_BUDGET);
            }
        } else if !is_linear {
            for buffer in [&mut *ln_offsets, ln_targets, budgets] {
                buffer.resize(row_count, Dual::new(0.0, 0.0));
            }
            generator.ln_apply(rows, ln_offsets);
            let Dual { value: min_ln_cost, derivative: elasticity } = ln_offsets[0];
            order = (elasticity.gt(0.0) & elasticity.is_finite()).select(elasticity, 1.0);
            for ((ln_offset, budget), &row) in
                ln_offsets.iter_mut().zip(budgets.iter_mut()).zip(&*rows)
            {
                let mut derivative = row.gt(0.0).select(row * order / ln_offset.derivative, 0.0);
                if method == SubstitutionMethod::Difference {
                    let is_larger = ln_offset.value.gt(min_ln_cost);
                    let (cost_ratio, complement) =
                        (min_ln_cost - ln_offset.value).exp_and_complement();
                    ln_offset.value =
                        is_larger.select(ln_offset.value + complement.ln(), f64::NEG_INFINITY);
                    derivative = is_larger.select(derivative * cost_ratio, derivative);
                }
                *budget = Dual::new(row, derivative);
            }
        }
        let has_bounded_shift =
            method == SubstitutionMethod::Difference && !problem.game.is_interval();
        let max_s = if has_bounded_shift {
            (s + MAX_CLASS_BUDGET_SHIFT).min(f64::MAX)
        } else {
            f64::MAX.into()
        };
        Self {
            generator,
            method,
            reduction: problem.reduction.specialize::<S>(),
            is_linear,
            order,
            s,
            max_s,
            rows,
            warm_start: Cell::new(f64::NAN.into()),
            ln_offsets,
            ln_targets,
            budgets,
        }
    }

    /// Returns the budgets at `s`. Unless `is_linear`, `s` must be that of the last `move_to`.
    #[inline(always)]
    fn get_budgets(&self, s: Vector<S>) -> Budgets<'_, S> {
        let storage = match (self.is_linear, self.method) {
            (false, _) => BudgetStorage::Explicit(self.budgets),
            (true, SubstitutionMethod::Ratio) => BudgetStorage::Scaled(self.rows, s),
            (true, _) => BudgetStorage::Shifted(self.rows, s),
        };
        Budgets::new(storage, self.reduction, &self.warm_start)
    }

    /// Returns the budgets at the root, after `find_root`.
    #[inline(always)]
    pub fn get_root_budgets(&self) -> Budgets<'_, S> {
        let mut budgets = if self.is_linear {
            self.get_budgets(self.s)
        } else {
            Budgets::new(
                BudgetStorage::Scaled(self.rows, 1.0.into()),
                self.reduction,
                &self.warm_start,
            )
        };
        for budget in [&mut budgets.smallest, &mut budgets.second_smallest] {
            budget.value = budget.value.min(MAX_BUDGET);
        }
        budgets
    }

    /// Updates the nonlinear budgets from `previous_s` to `s`.
    #[inline(always)]
    fn move_to(&mut self, s: Vector<S>, previous_s: Vector<S>) {
        // Linear extrapolation provides the initial guesses for `ln_invert`.
        let step = s / previous_s - 1.0;
        let step = step.abs().lt(0.5).select(step, 0.0);
        for budget in self.budgets.iter_mut() {
            budget.value = budget.derivative.mul_add(step, budget.value);
        }
        if self.method == SubstitutionMethod::Ratio {
            let ln_c = s.ln() * self.order;
            for (ln_offset, ln_target) in self.ln_offsets.iter().zip(self.ln_targets.iter_mut()) {
                *ln_target = Dual::new(ln_offset.value + ln_c, self.order);
            }
            self.generator.ln_invert(self.ln_targets, self.budgets);
        } else {
            self.generator.ln_apply(&[s], self.ln_targets);
            let min_ln_cost = self.ln_targets[0];
            for (ln_offset, ln_target) in
                self.ln_offsets.iter().zip(self.ln_targets.iter_mut()).skip(1)
            {
                let ln_sum = ln_offset.value.ln_add_exp(min_ln_cost.value);
                *ln_target = Dual::new(
                    ln_sum,
                    min_ln_cost.derivative * (min_ln_cost.value - ln_sum).exp_bounded(),
                );
            }
            self.budgets[0] = Dual::new(s, s);
            self.generator.ln_invert(&self.ln_targets[1..], &mut self.budgets[1..]);
        }
    }
}

/// Returns the root, found by Newton's method with a bisection fallback. Each lane in `is_active`
/// has its own stopping test, so its result does not depend on the other lanes.
#[inline(always)]
pub(super) fn find_root<S: Isa>(
    curve: &mut BudgetCurve<S>,
    minimax: &dyn Minimax<S>,
    bounds: &IntervalBounds,
    mut is_active: Mask<S>,
) -> Vector<S> {
    const MIN_S: f64 = 1e-305;
    let (mut s, mut low, mut high) = (curve.s, Vector::zero(), curve.max_s);
    let tolerance = curve
        .get_budgets(s)
        .smallest
        .value
        .lt(minimax.get_nonsmooth_threshold())
        .select(NONSMOOTH_TOLERANCE, STEP_TOLERANCE);
    let (mut previous_step_size, mut previous_s) = (Vector::splat(f64::INFINITY), s);
    // Bisection of the bit patterns needs at most 64 iterations. The rest are for Newton steps.
    for iteration in 0..200 {
        if !is_active.any() {
            break;
        }
        if iteration > 0 && !curve.is_linear {
            curve.move_to(s, previous_s);
        }
        let infeasibility = minimax.compute_infeasibility(&curve.get_budgets(s), bounds);
        let is_infeasible = infeasibility.value.gt(0.0);
        (low, high) = (is_infeasible.select(s, low), is_infeasible.select(high, s));
        let step = infeasibility
            .value
            .eq(0.0)
            .select(0.0, -infeasibility.value / infeasibility.derivative);
        let has_converged = step.abs().le(tolerance);
        let (mut next_s, mut is_done) = (s.mul_add(step, s), has_converged);
        if (is_active & !has_converged).any() {
            let is_large_decrease = step.lt(-0.5);
            if (is_large_decrease & is_active).any() {
                next_s = is_large_decrease.select((s * step.exp_bounded()).max(MIN_S), next_s);
            }
            let is_contracting =
                step.abs().lt(0.5 * previous_step_size) | Mask::splat(iteration < 8);
            let is_accepted = has_converged | (is_contracting & next_s.gt(low) & next_s.lt(high));
            if (is_active & !is_accepted).any() {
                // A relative step cannot leave s = 0, so restart at 1e-3.
                next_s = is_accepted.select(
                    next_s,
                    (is_infeasible & s.eq(0.0)).select(1e-3, low.compute_bit_midpoint(high)),
                );
                let is_bracket_closed = !is_accepted & (next_s.le(low) | high.le(MIN_S));
                (next_s, is_done) = (
                    is_bracket_closed.select(high.le(MIN_S).select(0.0, high), next_s),
                    is_done | is_bracket_closed,
                );
            }
            previous_step_size = is_accepted.select(step.abs(), f64::INFINITY);
        }
        let has_finished = is_active & is_done;
        curve.s = has_finished.select(has_converged.select(next_s, s), curve.s);
        if !curve.is_linear && has_finished.any() {
            // The final step is short enough for linear extrapolation.
            for (row, budget) in curve.rows.iter_mut().zip(&*curve.budgets) {
                let can_extrapolate =
                    has_converged & budget.value.lt(MAX_BUDGET) & budget.derivative.is_finite();
                *row = has_finished.select(
                    can_extrapolate
                        .select(budget.derivative.mul_add(step, budget.value), budget.value),
                    *row,
                );
            }
        }
        (previous_s, s, is_active) = (s, is_active.select(next_s, s), is_active & !is_done);
    }
    s
}

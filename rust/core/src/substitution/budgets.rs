//! The loss budgets that the root search passes to a loss.

use std::cell::Cell;

use super::MAX_BUDGET;
use crate::generator::Dual;
use crate::simd::{Isa, Reduction, Vector};

#[derive(Clone, Copy)]
pub(super) enum BudgetStorage<'a, S: Isa> {
    /// Each budget is its row times s, computed on access.
    Scaled(&'a [Vector<S>], Vector<S>),
    /// Each budget is its row plus s, computed on access.
    Shifted(&'a [Vector<S>], Vector<S>),
    Explicit(&'a [Dual<S>]),
}

/// One budget per outcome, the two smallest first, with derivatives with respect to ln s.
pub(crate) struct Budgets<'a, S: Isa> {
    storage: BudgetStorage<'a, S>,
    pub smallest: Dual<S>,
    pub second_smallest: Dual<S>,
    /// The lane layout of the other budgets.
    pub reduction: Reduction,
    /// A value that the loss may carry from one iteration to the next. It is NaN at the start.
    pub warm_start: &'a Cell<Vector<S>>,
}

impl<S: Isa> BudgetStorage<'_, S> {
    #[inline(always)]
    fn visit_range(self, start: usize, end: usize, mut visit: impl FnMut(Dual<S>)) {
        match self {
            Self::Scaled(rows, s) => {
                for &row in &rows[start..end.min(rows.len())] {
                    visit(Dual::new(row * s, row * s));
                }
            }
            Self::Shifted(rows, s) => {
                for &row in &rows[start..end.min(rows.len())] {
                    visit(Dual::new(row + s, s));
                }
            }
            Self::Explicit(budgets) => {
                for &budget in &budgets[start..end.min(budgets.len())] {
                    visit(budget);
                }
            }
        }
    }
}

impl<'a, S: Isa> Budgets<'a, S> {
    #[inline(always)]
    pub(super) fn new(
        storage: BudgetStorage<'a, S>,
        reduction: Reduction,
        warm_start: &'a Cell<Vector<S>>,
    ) -> Self {
        let [mut smallest, mut second_smallest] = [Dual::new(0.0, 0.0); 2];
        storage.visit_range(
            0,
            2,
            #[inline(always)]
            |budget| (smallest, second_smallest) = (second_smallest, budget),
        );
        Self { storage, smallest, second_smallest, reduction, warm_start }
    }

    /// Visits all budgets except the two smallest.
    #[inline(always)]
    pub fn visit_others(&self, visit: impl FnMut(Dual<S>)) {
        self.storage.visit_range(2, usize::MAX, visit);
    }

    /// Writes `transform` of each budget, after capping the budget at `MAX_BUDGET`.
    #[inline(always)]
    pub fn write_mapped(
        &self,
        output: &mut [Vector<S>],
        transform: impl Fn(Vector<S>) -> Vector<S>,
    ) {
        let mut output = output.iter_mut();
        self.storage.visit_range(
            0,
            usize::MAX,
            #[inline(always)]
            |budget| {
                if let Some(output) = output.next() {
                    // An infinite row times an s of zero is NaN, which must count as unlimited.
                    *output =
                        transform(budget.value.lt(MAX_BUDGET).select(budget.value, MAX_BUDGET));
                }
            },
        );
    }
}

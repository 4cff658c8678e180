//! The interface through which a loss takes part in the substitution.

use super::Budgets;
use crate::generator::Dual;
use crate::simd::{Isa, Vector};

/// The smallest and largest outcome of an interval game. Other games ignore it.
pub(crate) type IntervalBounds = [f64; 2];

/// A loss whose substitution is determined by finitely many outcomes, called columns.
pub(crate) trait Game<S: Isa>: Send + Sync {
    fn count_columns(&self, forecast_width: usize) -> usize;

    /// Returns whether the columns are the two bounds of an interval and the prediction is a point.
    fn is_interval(&self) -> bool {
        false
    }

    /// Returns the configured bounds, or `None` if the forecasts of each round determine them.
    fn get_bounds(&self) -> Option<IntervalBounds> {
        Some([0.0; 2])
    }

    /// Writes the loss of each forecast group in every column, with shape (groups, columns).
    fn write_loss_table(
        &self,
        forecasts: &[Vector<S>],
        forecast_width: usize,
        bounds: IntervalBounds,
        output: &mut [Vector<S>],
    );

    fn get_solver(&self) -> Solver<'_, S>;
}

/// How a game maps a pseudo-prediction to a prediction.
pub(crate) enum Solver<'a, S: Isa> {
    /// By the root search of `SubstitutionSolver`.
    Search(&'a dyn Minimax<S>),
    /// In closed form.
    Direct(&'a dyn DirectSolver),
}

pub(crate) trait DirectSolver {
    /// Writes the prediction for `psi`, which has one entry per column.
    fn substitute(&self, psi: &[f64], prediction: &mut [f64]);
}

/// The formulas that the root search requires of a loss.
pub(crate) trait Minimax<S: Isa> {
    /// Returns a value that is positive if no prediction satisfies all budgets, and zero if one
    /// satisfies them with no slack.
    fn compute_infeasibility(&self, budgets: &Budgets<S>, bounds: &IntervalBounds) -> Dual<S>;

    /// Writes that prediction as unnormalized masses on the columns, in the order of `budgets`.
    fn write_minimizer(&self, budgets: &Budgets<S>, output: &mut [Vector<S>]);

    /// Returns whether the minimizer is unchanged when a constant is added to all budgets.
    fn is_shift_invariant(&self) -> bool {
        false
    }

    /// While the smallest budget is below this value, the derivative of the infeasibility may
    /// change so abruptly that a short Newton step does not imply convergence.
    fn get_nonsmooth_threshold(&self) -> f64 {
        0.0
    }

    /// Returns whether the other losses stay bounded as the loss of one outcome approaches zero.
    fn is_bounded(&self) -> bool {
        true
    }
}

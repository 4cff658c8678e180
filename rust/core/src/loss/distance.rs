//! Square and absolute loss. The columns of their game are the two bounds of an interval.

use super::OutcomeDomain;
use super::point::{PointLossFormula, compute_sign};
use crate::generator::Dual;
use crate::simd::{Isa, Vector, kernel};
use crate::substitution::{Budgets, Game, IntervalBounds, Minimax, Solver, compute_dual_sqrt};

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Distance<const IS_SQUARED: bool> {
    /// The range of the outcomes. If `None`, the forecasts of each round bound the game.
    bounds: Option<IntervalBounds>,
}

impl<const IS_SQUARED: bool> Distance<IS_SQUARED> {
    /// Returns the maximum distance from an outcome that `budget` allows.
    #[inline(always)]
    fn compute_radius<S: Isa>(budget: Dual<S>) -> Dual<S> {
        if IS_SQUARED { compute_dual_sqrt(budget) } else { budget }
    }
}

impl<const IS_SQUARED: bool> PointLossFormula for Distance<IS_SQUARED> {
    #[inline(always)]
    fn compute_loss<S: Isa>(_: Vector<S>, forecast: Vector<S>, outcome: Vector<S>) -> Vector<S> {
        if IS_SQUARED {
            (forecast - outcome) * (forecast - outcome)
        } else {
            (forecast - outcome).abs()
        }
    }

    #[inline(always)]
    fn compute_derivative<S: Isa>(
        _: Vector<S>,
        forecast: Vector<S>,
        outcome: Vector<S>,
    ) -> Vector<S> {
        if IS_SQUARED { 2.0 * (forecast - outcome) } else { compute_sign(forecast - outcome) }
    }

    fn get_outcome_domain(&self) -> OutcomeDomain {
        self.bounds.map_or(OutcomeDomain::REAL, |[low, high]| OutcomeDomain::Interval(low, high))
    }

    fn get_game<S: Isa>(&self) -> Option<&dyn Game<S>> {
        Some(self)
    }
}

impl<S: Isa, const IS_SQUARED: bool> Game<S> for Distance<IS_SQUARED> {
    fn count_columns(&self, _forecast_width: usize) -> usize {
        2
    }

    fn is_interval(&self) -> bool {
        true
    }

    fn get_bounds(&self) -> Option<IntervalBounds> {
        self.bounds
    }

    fn write_loss_table(
        &self,
        forecasts: &[Vector<S>],
        _forecast_width: usize,
        bounds: IntervalBounds,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            for (&forecast, losses) in forecasts.iter().zip(output.as_chunks_mut().0) {
                *losses = [
                    Self::compute_loss(Vector::zero(), forecast, bounds[0].into()),
                    Self::compute_loss(Vector::zero(), forecast, bounds[1].into()),
                ];
            }
        });
    }

    fn get_solver(&self) -> Solver<'_, S> {
        Solver::Search(self)
    }
}

impl<S: Isa, const IS_SQUARED: bool> Minimax<S> for Distance<IS_SQUARED> {
    /// The budgets are feasible if the two radii cover the interval.
    fn compute_infeasibility(&self, budgets: &Budgets<S>, bounds: &IntervalBounds) -> Dual<S> {
        kernel!({
            let (small_radius, large_radius) = (
                Self::compute_radius(budgets.smallest),
                Self::compute_radius(budgets.second_smallest),
            );
            Dual::new(
                bounds[1] - bounds[0] - small_radius.value - large_radius.value,
                -(small_radius.derivative + large_radius.derivative),
            )
        })
    }

    /// The mass of each bound is the radius of the other bound.
    fn write_minimizer(&self, budgets: &Budgets<S>, output: &mut [Vector<S>]) {
        kernel!({
            output[0] = Self::compute_radius(budgets.second_smallest).value.max(f64::MIN_POSITIVE);
            output[1] = Self::compute_radius(budgets.smallest).value;
        });
    }
}

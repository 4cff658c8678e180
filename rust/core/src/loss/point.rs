//! The interface of a loss on point forecasts, and its adapter to `Loss`.

use std::sync::Arc;

use super::{ForecastKind, Loss, OutcomeDomain};
use crate::simd::{Isa, Vector, kernel};
use crate::substitution::Game;

/// The formulas of a loss on one number. Both `compute` functions must be `#[inline(always)]`.
pub(crate) trait PointLossFormula: Send + Sync + Sized + 'static {
    fn compute_loss<S: Isa>(
        parameter: Vector<S>,
        forecast: Vector<S>,
        outcome: Vector<S>,
    ) -> Vector<S>;

    /// Returns the derivative of the loss with respect to `forecast`.
    fn compute_derivative<S: Isa>(
        parameter: Vector<S>,
        forecast: Vector<S>,
        outcome: Vector<S>,
    ) -> Vector<S>;

    /// Returns the `parameter` of the formulas, or `None` if a forecast has several entries.
    #[inline(always)]
    fn get_parameter(&self) -> Option<f64> {
        Some(0.0)
    }

    fn get_outcome_domain(&self) -> OutcomeDomain {
        OutcomeDomain::REAL
    }

    fn get_game<S: Isa>(&self) -> Option<&dyn Game<S>> {
        None
    }

    fn into_loss<S: Isa>(self) -> Arc<dyn Loss<S>> {
        Arc::new(PointAdapter(self))
    }
}

pub(super) struct PointAdapter<F>(pub F);

/// Returns 1, -1 or 0, and 0 for NaN.
#[inline(always)]
pub(super) fn compute_sign<S: Isa>(x: Vector<S>) -> Vector<S> {
    x.gt(0.0).select(1.0, x.lt(0.0).select(-1.0, 0.0))
}

impl<F: PointLossFormula> PointAdapter<F> {
    #[inline(always)]
    fn splat_parameter<S: Isa>(&self) -> Vector<S> {
        self.0.get_parameter().unwrap_or(f64::NAN).into()
    }
}

impl<S: Isa, F: PointLossFormula> Loss<S> for PointAdapter<F> {
    fn get_kind(&self) -> ForecastKind {
        ForecastKind::Point
    }

    fn supports_width(&self, forecast_width: usize) -> bool {
        forecast_width == 1
    }

    fn get_outcome_domain(&self, _forecast_width: usize) -> OutcomeDomain {
        self.0.get_outcome_domain()
    }

    fn score_forecasts(
        &self,
        forecasts: &[Vector<S>],
        _forecast_width: usize,
        outcome: &Vector<S>,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            let (parameter, outcome) = (self.splat_parameter(), *outcome);
            for (&forecast, loss) in forecasts.iter().zip(output) {
                *loss = F::compute_loss(parameter, forecast, outcome);
            }
        });
    }

    fn score_observations(
        &self,
        forecasts: &[Vector<S>],
        _forecast_width: usize,
        outcomes: &[Vector<S>],
        output: &mut [Vector<S>],
    ) {
        kernel!({
            let parameter = self.splat_parameter();
            for ((&forecast, &outcome), loss) in forecasts.iter().zip(outcomes).zip(output) {
                *loss = F::compute_loss(parameter, forecast, outcome);
            }
        });
    }

    fn compute_gradient(
        &self,
        group: &[Vector<S>],
        _forecast_width: usize,
        outcome: &Vector<S>,
        output: &mut [Vector<S>],
    ) {
        kernel!({ output[0] = F::compute_derivative(self.splat_parameter(), group[0], *outcome) });
    }

    fn get_game(&self) -> Option<&dyn Game<S>> {
        self.0.get_game()
    }
}

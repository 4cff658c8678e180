//! Pinball loss, (1[outcome < forecast] − τ)(forecast − outcome), averaged over the levels τ.

use std::sync::Arc;

use super::point::{PointAdapter, PointLossFormula};
use super::{ForecastKind, Loss};
use crate::simd::{Isa, Vector, kernel};

/// A point loss if it has one level, and otherwise a loss on quantiles.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct Pinball {
    pub levels: Vec<f64>,
    #[serde(default)]
    pub pool: QuantilePool,
}

/// How weights combine quantile forecasts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QuantilePool {
    /// The weighted mean at each level.
    #[default]
    Quantile,
    /// The quantiles of the weighted mixture of the distributions.
    Linear,
}

/// Returns the derivative with respect to `forecast`. The loss is this times `forecast - outcome`.
#[inline(always)]
pub(crate) fn compute_pinball_derivative<S: Isa>(
    level: f64,
    forecast: Vector<S>,
    outcome: Vector<S>,
) -> Vector<S> {
    outcome.lt(forecast).select(1.0 - level, -level)
}

impl PointLossFormula for Pinball {
    #[inline(always)]
    fn compute_loss<S: Isa>(
        level: Vector<S>,
        forecast: Vector<S>,
        outcome: Vector<S>,
    ) -> Vector<S> {
        // Adding 0 turns a loss of -0 into +0.
        Self::compute_derivative(level, forecast, outcome).mul_add(forecast - outcome, 0.0)
    }

    #[inline(always)]
    fn compute_derivative<S: Isa>(
        level: Vector<S>,
        forecast: Vector<S>,
        outcome: Vector<S>,
    ) -> Vector<S> {
        outcome.lt(forecast).select(1.0 - level, -level)
    }

    #[inline(always)]
    fn get_parameter(&self) -> Option<f64> {
        if let [level] = self.levels[..] { Some(level) } else { None }
    }

    fn into_loss<S: Isa>(self) -> Arc<dyn Loss<S>> {
        if self.levels.len() == 1 { Arc::new(PointAdapter(self)) } else { Arc::new(self) }
    }
}

impl<S: Isa> Loss<S> for Pinball {
    fn get_kind(&self) -> ForecastKind {
        ForecastKind::Quantiles
    }

    fn supports_width(&self, forecast_width: usize) -> bool {
        forecast_width == self.levels.len()
    }

    #[inline(always)]
    fn score_forecasts(
        &self,
        forecasts: &[Vector<S>],
        forecast_width: usize,
        outcome: &Vector<S>,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            let outcome = *outcome;
            for (group, loss) in forecasts.chunks_exact(forecast_width).zip(output) {
                let mut loss_sum = Vector::zero();
                for (&quantile, &level) in group.iter().zip(&self.levels) {
                    loss_sum = compute_pinball_derivative(level, quantile, outcome)
                        .mul_add(quantile - outcome, loss_sum);
                }
                *loss = loss_sum * (1.0 / forecast_width as f64);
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
        kernel!({
            let outcome = *outcome;
            for ((&quantile, &level), derivative) in group.iter().zip(&self.levels).zip(output) {
                *derivative = compute_pinball_derivative(level, quantile, outcome)
                    * (1.0 / group.len() as f64);
            }
        });
    }
}

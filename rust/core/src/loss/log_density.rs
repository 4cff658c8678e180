//! The log score of a density, given as its logarithm at the outcome.

use super::{ForecastKind, Loss};
use crate::simd::{Isa, Mask, Vector, kernel};

#[derive(Clone, Debug, serde::Deserialize)]
pub struct LogDensity;

impl<S: Isa> Loss<S> for LogDensity {
    fn get_kind(&self) -> ForecastKind {
        ForecastKind::LogDensity
    }

    fn supports_width(&self, forecast_width: usize) -> bool {
        forecast_width == 1
    }

    fn validate_and_normalize(
        &self,
        forecasts: &mut [Vector<S>],
        _forecast_width: usize,
    ) -> Mask<S> {
        kernel!({
            let mut is_valid = Mask::splat(true);
            for log_density in forecasts {
                is_valid = is_valid & log_density.lt(1e140);
            }
            is_valid
        })
    }

    fn describe_constraint(&self) -> &'static str {
        "a log density below 1e140"
    }

    fn score_forecasts(
        &self,
        forecasts: &[Vector<S>],
        _forecast_width: usize,
        _outcome: &Vector<S>,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            for (&log_density, loss) in forecasts.iter().zip(output) {
                *loss = 0.0 - log_density;
            }
        });
    }

    fn compute_gradient(
        &self,
        _group: &[Vector<S>],
        _forecast_width: usize,
        _outcome: &Vector<S>,
        output: &mut [Vector<S>],
    ) {
        kernel!({ output[0] = Vector::splat(-1.0) });
    }
}

//! The CRPS, ∫(F(z) − 1[y ≤ z])² dz, of a step CDF on a grid.
//!
//! It is a weighted sum of square losses on binary outcomes, one per grid cell. Each cell therefore
//! has its own two-outcome substitution, and Hölder's inequality combines their bounds.

use super::{ForecastKind, Loss};
use crate::simd::{Isa, Mask, Vector, kernel};
use crate::substitution::{DirectSolver, Game, IntervalBounds, Solver};

/// How much a CDF may decrease or leave [0, 1] through rounding, including that of float32.
const CDF_TOLERANCE: f64 = 1e-5;

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Crps {
    grid: Vec<f64>,
}

impl Crps {
    fn get_grid_span(&self) -> f64 {
        self.grid[self.grid.len() - 1] - self.grid[0]
    }
}

/// Returns the lengths of the parts of `cell` below and above `outcome`.
#[inline(always)]
fn split_cell<S: Isa>(cell: &[f64], outcome: Vector<S>) -> (Vector<S>, Vector<S>) {
    let clamped = outcome.clamp(cell[0], cell[1]);
    (clamped - cell[0], cell[1] - clamped)
}

impl<S: Isa> Loss<S> for Crps {
    fn get_kind(&self) -> ForecastKind {
        ForecastKind::Cdf
    }

    fn supports_width(&self, forecast_width: usize) -> bool {
        forecast_width == self.grid.len() && forecast_width >= 2
    }

    fn validate_and_normalize(
        &self,
        forecasts: &mut [Vector<S>],
        forecast_width: usize,
    ) -> Mask<S> {
        kernel!({
            let mut is_valid = Mask::splat(true);
            for group in forecasts.chunks_exact_mut(forecast_width) {
                let mut previous_cdf = Vector::zero();
                for cdf in group {
                    is_valid = is_valid
                        & cdf.ge(previous_cdf - CDF_TOLERANCE)
                        & cdf.le(1.0 + CDF_TOLERANCE);
                    previous_cdf = cdf.clamp(previous_cdf, 1.0);
                    *cdf = previous_cdf;
                }
            }
            is_valid
        })
    }

    fn describe_constraint(&self) -> &'static str {
        "a CDF, non-decreasing and within [0, 1]"
    }

    fn score_forecasts(
        &self,
        forecasts: &[Vector<S>],
        forecast_width: usize,
        outcome: &Vector<S>,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            let outcome = *outcome;
            let distance_to_grid =
                (outcome - outcome.clamp(self.grid[0], self.grid[forecast_width - 1])).abs();
            for (group, output) in forecasts.chunks_exact(forecast_width).zip(output) {
                let (mut loss_below, mut loss_above) = (distance_to_grid, Vector::zero());
                for (&cdf, cell) in group.iter().zip(self.grid.windows(2)) {
                    let (length_below, length_above) = split_cell(cell, outcome);
                    loss_below = (cdf * cdf).mul_add(length_below, loss_below);
                    loss_above = ((1.0 - cdf) * (1.0 - cdf)).mul_add(length_above, loss_above);
                }
                *output = loss_below + loss_above;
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
            output[group.len() - 1] = Vector::zero();
            for ((&cdf, cell), output) in group.iter().zip(self.grid.windows(2)).zip(output) {
                let (length_below, length_above) = split_cell(cell, outcome);
                *output = 2.0 * (cdf * length_below - (1.0 - cdf) * length_above);
            }
        });
    }

    fn get_game(&self) -> Option<&dyn Game<S>> {
        Some(self)
    }
}

impl<S: Isa> Game<S> for Crps {
    fn count_columns(&self, forecast_width: usize) -> usize {
        2 * forecast_width
    }

    fn write_loss_table(
        &self,
        forecasts: &[Vector<S>],
        _forecast_width: usize,
        _bounds: IntervalBounds,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            let span = self.get_grid_span();
            for (&cdf, output) in forecasts.iter().zip(output.as_chunks_mut().0) {
                *output = [cdf * cdf * span, (1.0 - cdf) * (1.0 - cdf) * span];
            }
        });
    }

    fn get_solver(&self) -> Solver<'_, S> {
        Solver::Direct(self)
    }
}

impl DirectSolver for Crps {
    fn substitute(&self, psi: &[f64], prediction: &mut [f64]) {
        let (scale, mut cdf) = (0.5 / self.get_grid_span(), 0.0);
        for ([psi_above, psi_below], output) in psi.as_chunks().0.iter().zip(prediction) {
            cdf = (0.5 + (psi_above - psi_below) * scale).max(cdf).min(1.0);
            *output = cdf;
        }
    }
}

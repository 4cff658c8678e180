//! Scores of forecasts that no rule combines: ensembles, normal distributions and intervals.
//!
//! Each view has shape (1, observations, width). A NaN input yields a NaN score.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::ExecutionOptions;
use crate::array::ArrayView;
use crate::error::{Error, Result};
use crate::loss::compute_pinball_derivative;
use crate::simd::{Isa, LANES, MAX_NORMAL_SCORE, Mask, Vector, dispatch, kernel, sort_lanes};

/// Vectors of each input that are loaded together.
const LOAD_TILE_VECTORS: usize = 32;

/// Writes the CRPS of normal distributions. `views` are the means, sigmas and outcomes.
pub fn compute_normal_crps(
    options: ExecutionOptions,
    views: &[ArrayView; 3],
    output: &mut [f64],
) -> Result<()> {
    dispatch!(options.simd_level, S => {
        options.fill_rows(output, 1, 4, |first_row, chunk| {
            score_chunk::<S>(&NormalCrps, views, first_row, chunk)
        })
    })
}

/// Writes the interval score at `alpha`. `views` are the lower bounds, upper bounds and outcomes.
pub fn compute_interval_score(
    options: ExecutionOptions,
    views: &[ArrayView; 3],
    alpha: f64,
    output: &mut [f64],
) -> Result<()> {
    dispatch!(options.simd_level, S => {
        options.fill_rows(output, 1, 3, |first_row, chunk| {
            score_chunk::<S>(&IntervalScore { alpha }, views, first_row, chunk)
        })
    })
}

/// A score of a forecast with two parameters.
trait ScoreFormula {
    /// The names of the two parameters and the outcome, for error messages.
    const INPUT_NAMES: [&str; 3];
    /// What the inputs must satisfy besides being finite, for error messages.
    const CONSTRAINT: &str;

    /// Returns the score, and the lanes that violate `CONSTRAINT`.
    fn compute_score<S: Isa>(&self, inputs: [Vector<S>; 3]) -> (Vector<S>, Mask<S>);
}

struct NormalCrps;

impl ScoreFormula for NormalCrps {
    const INPUT_NAMES: [&str; 3] = ["mu", "sigma", "outcome"];
    const CONSTRAINT: &str = "sigma must not be negative";

    #[inline(always)]
    fn compute_score<S: Isa>(
        &self,
        [mean, sigma, outcome]: [Vector<S>; 3],
    ) -> (Vector<S>, Mask<S>) {
        let abs_error = (outcome - mean).abs();
        let a = sigma.gt(0.0).select((abs_error / sigma).min(MAX_NORMAL_SCORE), MAX_NORMAL_SCORE);
        let (tail, density) = a.compute_normal_tail();
        let excess = (density - a * tail) * 2.0;
        (sigma.mul_add(excess - 0.5 * FRAC_2_SQRT_PI, abs_error), sigma.lt(0.0))
    }
}

/// 2/α times the sum of the pinball losses of the bounds, at the levels α/2 and 1 − α/2.
struct IntervalScore {
    alpha: f64,
}

impl ScoreFormula for IntervalScore {
    const INPUT_NAMES: [&str; 3] = ["lower", "upper", "outcome"];
    const CONSTRAINT: &str = "lower must not be above upper";

    #[inline(always)]
    fn compute_score<S: Isa>(
        &self,
        [lower, upper, outcome]: [Vector<S>; 3],
    ) -> (Vector<S>, Mask<S>) {
        let level = self.alpha / 2.0;
        let lower_loss = compute_pinball_derivative(level, lower, outcome) * (lower - outcome);
        let upper_loss =
            compute_pinball_derivative(1.0 - level, upper, outcome) * (upper - outcome);
        ((lower_loss + upper_loss) * (2.0 / self.alpha), lower.gt(upper))
    }
}

fn score_chunk<S: Isa>(
    formula: &impl ScoreFormula,
    views: &[ArrayView; 3],
    first_row: usize,
    output: &mut [f64],
) -> Result<()> {
    kernel!({
        let mut tiles = [[Vector::<S>::zero(); LOAD_TILE_VECTORS]; 3];
        for (tile_index, output) in output.chunks_mut(LOAD_TILE_VECTORS * LANES).enumerate() {
            let first_row = first_row + tile_index * LOAD_TILE_VECTORS * LANES;
            for (view, tile) in views.iter().zip(&mut tiles) {
                let tile = &mut tile[..output.len().div_ceil(LANES)];
                view.slice_experts(first_row, output.len()).load_experts(0, 0, tile);
            }
            for (index, output) in output.chunks_mut(LANES).enumerate() {
                let inputs = [tiles[0][index], tiles[1][index], tiles[2][index]];
                let (score, mut is_invalid) = formula.compute_score(inputs);
                for input in inputs {
                    is_invalid = is_invalid | is_infinite(input);
                }
                if let Some(lane) = is_invalid.first_true() {
                    return Err(build_input_error(
                        formula,
                        views,
                        first_row + index * LANES + lane,
                    ));
                }
                score.store(output);
            }
        }
        Ok(())
    })
}

#[cold]
fn build_input_error<F: ScoreFormula>(_: &F, views: &[ArrayView; 3], row: usize) -> Box<Error> {
    let values = views.map(|view| view.get([0, row, 0]));
    let has_infinity = values.iter().any(|value| value.is_infinite());
    let constraint = if has_infinity { "all values must be finite" } else { F::CONSTRAINT };
    let received = [0, 1, 2].map(|index| format!("{}={:?}", F::INPUT_NAMES[index], values[index]));
    Error::invalid_input(format!("{constraint}, got {}", received.join(", "))).with_round(row)
}

#[inline(always)]
fn is_infinite<S: Isa>(x: Vector<S>) -> Mask<S> {
    x.abs().eq(f64::INFINITY)
}

/// Writes the CRPS of each ensemble's empirical distribution: twice the mean pinball loss of its
/// sorted members, with the i-th of m at the level (i − ½)/m.
pub fn compute_ensemble_crps(
    options: ExecutionOptions,
    members: &ArrayView,
    outcomes: &ArrayView,
    output: &mut [f64],
) -> Result<()> {
    let member_count = members.shape[2];
    dispatch!(options.simd_level, S => {
        options.ensure_scratch(output.len(), member_count.saturating_mul(size_of::<Vector<S>>()))?;
        options.fill_rows(output, 1, 4 * member_count, |first_row, chunk| {
            score_ensemble_chunk::<S>(members, outcomes, first_row, chunk)
        })
    })
}

fn score_ensemble_chunk<S: Isa>(
    members: &ArrayView,
    outcomes: &ArrayView,
    first_row: usize,
    output: &mut [f64],
) -> Result<()> {
    kernel!({
        let (mut values, mut outcome) =
            (vec![Vector::<S>::zero(); members.shape[2]], [Vector::zero()]);
        let member_weight = 1.0 / values.len() as f64;
        for (step, output) in output.chunks_mut(LANES).enumerate() {
            let row = first_row + step * LANES;
            members.slice_experts(row, output.len()).load_experts(0, 0, &mut values);
            outcomes.slice_experts(row, output.len()).load_experts(0, 0, &mut outcome);
            let [outcome] = outcome;
            let (mut has_nan, mut has_infinity) = (Mask::splat(false), is_infinite(outcome));
            for &value in &values {
                (has_nan, has_infinity) =
                    (has_nan | value.is_nan(), has_infinity | is_infinite(value));
            }
            if let Some(lane) = has_infinity.first_true() {
                let reason = "members and outcome must be finite or NaN, got an infinite value";
                return Err(Error::invalid_input(reason).with_round(row + lane));
            }
            sort_lanes(&mut values);
            let mut loss_sum = Vector::zero();
            for (rank, &value) in values.iter().enumerate() {
                let level = (rank as f64 + 0.5) * member_weight;
                loss_sum = compute_pinball_derivative(level, value, outcome)
                    .mul_add(value - outcome, loss_sum);
            }
            has_nan.select(f64::NAN, loss_sum * (2.0 * member_weight)).store(output);
        }
        Ok(())
    })
}

//! Loss values and gradients on arrays, with observations in the lanes.

use super::ExecutionOptions;
use crate::array::{ArrayView, Prefetcher, store_rows};
use crate::error::{Error, Result};
use crate::generator::GeneratorSpec;
use crate::loss::{ForecastKind, LossSpec, Objective};
use crate::simd::{Isa, LANES, Mask, Vector, as_scalars, dispatch, kernel};

/// The most forecast groups in one block.
const MAX_BLOCK_GROUPS: usize = 32;
/// Vectors that are loaded and validated between two prefetch requests.
const LOAD_TILE_VECTORS: usize = 32;
/// Observations fill the lanes in either layout, so only long rows gain from staying rows.
const MIN_WIDTH_FOR_CLASS_LANES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ScoreOutput {
    /// Shape (observations,).
    Loss,
    /// Shape (observations, forecast width).
    Gradient,
}

/// Writes the loss or its gradient for each observation. `forecasts` has shape (1, observations,
/// forecast width) and `outcomes` (1, observations, 1). A missing forecast or outcome yields NaN.
pub fn score_observations(
    options: ExecutionOptions,
    loss: &LossSpec,
    forecasts: &ArrayView,
    outcomes: &ArrayView,
    output_kind: ScoreOutput,
    output: &mut [f64],
) -> Result<()> {
    let [_, observation_count, forecast_width] = forecasts.shape;
    let output_width = if output_kind == ScoreOutput::Gradient { forecast_width } else { 1 };
    dispatch!(options.simd_level, S => {
        let mut objective = Objective::<S>::new(loss, &GeneratorSpec::IDENTITY, forecast_width)?;
        if output_kind == ScoreOutput::Loss && forecast_width >= MIN_WIDTH_FOR_CLASS_LANES {
            objective = objective.with_lane_losses(std::slice::from_ref(loss))?;
        }
        let scratch_size = (forecast_width + output_width) * size_of::<Vector<S>>();
        options.ensure_scratch(observation_count, scratch_size)?;
        let scorer = Scorer { objective, forecasts, outcomes, output_kind, output_width };
        options.fill_rows(output, output_width, forecast_width, |first_row, chunk| {
            scorer.score_chunk(first_row, chunk)
        })
    })
}

struct Scorer<'a, S: Isa> {
    objective: Objective<S>,
    forecasts: &'a ArrayView<'a>,
    outcomes: &'a ArrayView<'a>,
    output_kind: ScoreOutput,
    output_width: usize,
}

impl<S: Isa> Scorer<'_, S> {
    fn score_chunk(&self, first_row: usize, output: &mut [f64]) -> Result<()> {
        kernel!({
            let Self { ref objective, output_width, .. } = *self;
            let block_groups = (64 / objective.forecast_width).clamp(1, MAX_BLOCK_GROUPS);
            let block_rows = block_groups * LANES;
            let max_row_count = block_rows.min(output.len() / output_width);
            let mut forecasts = vec![Vector::zero(); objective.layout.count_vectors(max_row_count)];
            let mut results = vec![Vector::zero(); block_groups * output_width];
            let mut outcomes = [Vector::zero(); MAX_BLOCK_GROUPS];
            let mut is_missing = [Mask::splat(false); MAX_BLOCK_GROUPS];
            let mut has_missing = false;
            for (block_index, output) in output.chunks_mut(block_rows * output_width).enumerate() {
                let (first_row, row_count) =
                    (first_row + block_index * block_rows, output.len() / output_width);
                let group_count = row_count.div_ceil(LANES);
                let forecasts = &mut forecasts[..objective.layout.count_vectors(row_count)];
                let (outcomes, results) =
                    (&mut outcomes[..group_count], &mut results[..group_count * output_width]);
                let view = self.forecasts.slice_experts(first_row, row_count);
                // Missing forecasts tend to occur in consecutive blocks, so skip the dense attempt.
                if has_missing || !self.load_dense(&view, forecasts) {
                    has_missing = self.load_masked(&view, first_row, forecasts, &mut is_missing)?;
                }
                self.outcomes.slice_experts(first_row, row_count).load_experts(0, 0, outcomes);
                self.evaluate_block(forecasts, outcomes, results);
                if !objective.domain.contains_all(outcomes) {
                    return Err(self.build_outcome_error(first_row, outcomes));
                }
                let mut prefetchers = [
                    self.outcomes.create_prefetcher([0, first_row + 2 * block_rows, 0]),
                    Prefetcher::create_for_output(output).skip(block_groups),
                ];
                store_block(results, outcomes, &is_missing, &mut prefetchers, output_width, output);
            }
            Ok(())
        })
    }

    /// Loads and normalizes a block. Returns false if a forecast is missing or invalid.
    #[inline(always)]
    fn load_dense(&self, view: &ArrayView, forecasts: &mut [Vector<S>]) -> bool {
        let Objective { loss, layout, forecast_width, .. } = &self.objective;
        let vectors_per_forecast = layout.get_vectors_per_forecast();
        let forecasts_per_tile = LOAD_TILE_VECTORS.div_ceil(vectors_per_forecast);
        let rows_per_tile =
            forecasts_per_tile * if layout.has_classes_in_lanes() { 1 } else { LANES };
        for (tile_index, tile) in
            forecasts.chunks_mut(forecasts_per_tile * vectors_per_forecast).enumerate()
        {
            layout.load_round(view, 0, tile_index * rows_per_tile, tile);
            view.create_prefetcher([0, tile_index * rows_per_tile, 0])
                .skip(4 * LOAD_TILE_VECTORS)
                .prefetch_vectors::<S>(tile.len().min(2 * LOAD_TILE_VECTORS));
            if !loss.validate_and_normalize(tile, *forecast_width).all() {
                return false;
            }
        }
        true
    }

    /// Loads and normalizes a block, with a valid placeholder for each missing forecast. Writes one
    /// mask per group to `is_missing`, and returns whether any forecast is missing.
    #[inline(never)]
    fn load_masked(
        &self,
        view: &ArrayView,
        first_row: usize,
        forecasts: &mut [Vector<S>],
        is_missing: &mut [Mask<S>],
    ) -> Result<bool> {
        kernel!({
            let Objective { ref loss, layout, forecast_width, kind, .. } = self.objective;
            let mut any_missing = Mask::splat(false);
            layout.load_round(view, 0, 0, forecasts);
            view.create_prefetcher([0, 0, 0])
                .skip(4 * LOAD_TILE_VECTORS)
                .prefetch_vectors::<S>(forecasts.len().min(2 * LOAD_TILE_VECTORS));
            for (group, is_missing) in
                forecasts.chunks_mut(layout.count_vectors(LANES)).zip(is_missing)
            {
                *is_missing = layout.find_missing(group);
                // One NaN quantile makes the forecast missing. One NaN probability is an error.
                if kind == ForecastKind::Quantiles {
                    for quantile in &*group {
                        *is_missing = *is_missing | quantile.is_nan();
                    }
                }
                layout.fill_masked(group, !*is_missing, 1.0 / forecast_width as f64);
                any_missing = any_missing | *is_missing;
            }
            if loss.validate_and_normalize(forecasts, forecast_width).all() {
                Ok(any_missing.any())
            } else {
                Err(self.build_forecast_error(view, first_row))
            }
        })
    }

    #[inline(always)]
    fn evaluate_block(
        &self,
        forecasts: &[Vector<S>],
        outcomes: &[Vector<S>],
        results: &mut [Vector<S>],
    ) {
        let (loss, width) = (&self.objective.loss, self.objective.forecast_width);
        if self.output_kind == ScoreOutput::Loss {
            return loss.score_observations(forecasts, width, outcomes, results);
        }
        for ((group, outcome), gradient) in
            forecasts.chunks_exact(width).zip(outcomes).zip(results.chunks_exact_mut(width))
        {
            loss.compute_gradient(group, width, outcome, gradient);
        }
    }

    /// Returns the error for the first invalid forecast of a block.
    #[cold]
    fn build_forecast_error(&self, view: &ArrayView, first_row: usize) -> Box<Error> {
        let Objective { forecast_width, kind, .. } = self.objective;
        for row in 0..view.shape[1] {
            let forecast: Vec<f64> =
                (0..forecast_width).map(|entry| view.get([0, row, entry])).collect();
            let nan_count = forecast.iter().filter(|entry| entry.is_nan()).count();
            let is_missing =
                nan_count == forecast_width || (nan_count > 0 && kind == ForecastKind::Quantiles);
            if !is_missing && self.objective.normalize_forecast(&forecast).is_none() {
                let reason = self.objective.describe_invalid_forecast(&forecast);
                return Error::invalid_input(reason).with_round(first_row + row);
            }
        }
        Error::invalid_input("the forecasts array was modified while it was being read")
    }

    /// Returns the error for the first invalid outcome of a block.
    #[cold]
    fn build_outcome_error(&self, first_row: usize, outcomes: &[Vector<S>]) -> Box<Error> {
        let (domain, outcomes) = (self.objective.domain, as_scalars(outcomes));
        let row = outcomes
            .iter()
            .position(|&outcome| !domain.contains_all::<S>(&[outcome.into()]))
            .unwrap_or(0);
        domain.build_outcome_error(outcomes[row]).with_round(first_row + row)
    }
}

/// Writes `results`, of shape (groups, `output_width`), as rows. Missing observations get NaN.
#[inline(always)]
fn store_block<S: Isa>(
    results: &mut [Vector<S>],
    outcomes: &[Vector<S>],
    is_missing: &[Mask<S>],
    prefetchers: &mut [Prefetcher; 2],
    output_width: usize,
    output: &mut [f64],
) {
    let inputs = outcomes.iter().zip(is_missing);
    if let (1, (full_vectors, [])) = (output_width, output.as_chunks_mut::<LANES>()) {
        for ((&result, lanes), (outcome, &is_missing)) in
            results.iter().zip(full_vectors).zip(inputs)
        {
            prefetchers[0].prefetch_next::<S>();
            prefetchers[1].prefetch_next::<S>();
            *lanes = outcome.is_nan().select(*outcome, is_missing.select(f64::NAN, result)).lanes();
        }
        return;
    }
    let groups =
        results.chunks_exact_mut(output_width).zip(output.chunks_mut(LANES * output_width));
    for ((group, rows), (outcome, &is_missing)) in groups.zip(inputs) {
        for result in group.iter_mut() {
            *result = (is_missing | outcome.is_nan()).select(f64::NAN, *result);
        }
        store_rows(group, rows);
    }
}

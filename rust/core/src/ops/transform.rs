//! Generators, the substitution and the mixture of log densities, applied to arrays.

use super::ExecutionOptions;
use crate::array::{ArrayView, Prefetcher, TILE_VECTORS, store_rows};
use crate::error::{Error, Result};
use crate::generator::{Generator, GeneratorSpec};
use crate::loss::{LossSpec, Objective};
use crate::simd::{
    Isa, LANES, Mask, Reduction, Vector, as_narrow_mut, as_scalars, as_scalars_mut, dispatch,
    kernel, ln_sum_exp,
};
use crate::substitution::{
    Minimax, Solver, SubstitutionMethod, SubstitutionProblem, SubstitutionSolver,
};

/// Vectors that are passed to a generator in one call.
const TRANSFORM_TILE_VECTORS: usize = 64;
/// An upper bound on the vectors that the substitution allocates per vector of `psi`.
const SCRATCH_VECTORS_PER_PSI_VECTOR: usize = 12;

/// A function that a generator u defines.
#[derive(Clone, Copy, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transform {
    Value,
    Inverse,
    /// The derivative u′.
    Slope,
}

/// Writes `transform` of each of `values` to `output`, of the same length. NaN is preserved.
pub fn apply_transform(
    options: ExecutionOptions,
    generator: &GeneratorSpec,
    transform: Transform,
    values: &[f64],
    output: &mut [f64],
) -> Result<()> {
    dispatch!(options.simd_level, S => {
        let generator = generator.build_generator::<S>();
        options.fill_rows(output, 1, 1, |first_row, chunk| {
            transform_chunk(&*generator, transform, &values[first_row..][..chunk.len()], chunk);
            Ok(())
        })
    })
}

fn transform_chunk<S: Isa>(
    generator: &dyn Generator<S>,
    transform: Transform,
    values: &[f64],
    output: &mut [f64],
) {
    let mut tile = [Vector::zero(); TRANSFORM_TILE_VECTORS];
    let tile_length = TRANSFORM_TILE_VECTORS * LANES;
    for (values, output) in values.chunks(tile_length).zip(output.chunks_mut(tile_length)) {
        let tile = &mut tile[..values.len().div_ceil(LANES)];
        as_scalars_mut(tile)[..values.len()].copy_from_slice(values);
        match transform {
            Transform::Value => generator.apply(tile),
            Transform::Inverse => generator.invert(tile),
            Transform::Slope => generator.differentiate(tile),
        }
        for ((output, &value), &result) in output.iter_mut().zip(values).zip(as_scalars(tile)) {
            *output = if value.is_nan() { value } else { result };
        }
    }
}

/// Writes the minimax prediction for each row of `psi`, followed by its c. `psi` has shape
/// (rows, 1, columns) and `output` (rows, `forecast_width` + 1).
pub fn substitute_rows(
    options: ExecutionOptions,
    loss: &LossSpec,
    generator: &GeneratorSpec,
    method: SubstitutionMethod,
    psi: &ArrayView,
    forecast_width: usize,
    output: &mut [f64],
) -> Result<()> {
    let [row_count, _, column_count] = psi.shape;
    // A long row fills the lanes by itself, and then stays in the cache.
    let has_columns_in_lanes =
        column_count >= 400 || (column_count >= 64 && row_count < 32) || row_count < 4;
    dispatch!(options.simd_level, S => {
        if has_columns_in_lanes {
            let objective = Objective::<S>::new(loss, generator, forecast_width)?;
            run_substitution(options, &objective, Reduction::Horizontal, method, psi, output)
        } else {
            let objective = Objective::<<S as Isa>::Wide>::new(loss, generator, forecast_width)?;
            run_substitution(options, &objective, Reduction::Vertical, method, psi, output)
        }
    })
}

fn run_substitution<S: Isa>(
    options: ExecutionOptions,
    objective: &Objective<S>,
    reduction: Reduction,
    method: SubstitutionMethod,
    psi: &ArrayView,
    output: &mut [f64],
) -> Result<()> {
    let ([row_count, _, column_count], forecast_width) = (psi.shape, objective.forecast_width);
    if let Some(game) = objective.loss.get_game()
        && let (Solver::Search(_), Some(bounds)) = (game.get_solver(), game.get_bounds())
        && game.count_columns(forecast_width) == column_count
        && method.uses_search()
    {
        // Rows in the lanes are short. Only the difference method builds a table of all columns.
        let mut vector_count = SCRATCH_VECTORS_PER_PSI_VECTOR * column_count.div_ceil(LANES);
        if method == SubstitutionMethod::Difference {
            vector_count += 2 * column_count;
        }
        options.ensure_scratch(row_count, vector_count * size_of::<Vector<S>>())?;
        let problem = objective.build_problem(game, bounds, reduction);
        return options.fill_rows(
            output,
            forecast_width + 1,
            16 * forecast_width,
            |first_row, chunk| {
                let Solver::Search(minimax) = game.get_solver() else {
                    unreachable!("checked above")
                };
                substitute_chunk(&problem, minimax, method, psi, first_row, chunk)
            },
        );
    }
    Err(Error::invalid_input(format!(
        "this loss has no minimax substitution for psi with {column_count} columns"
    )))
}

fn substitute_chunk<S: Isa>(
    problem: &SubstitutionProblem<S>,
    minimax: &dyn Minimax<S>,
    method: SubstitutionMethod,
    rows: &ArrayView,
    first_row: usize,
    output: &mut [f64],
) -> Result<()> {
    kernel!({
        let (forecast_width, [row_count, _, column_count]) =
            (problem.layout.get_forecast_width(), rows.shape);
        let has_columns_in_lanes = problem.reduction.specialize::<S>() == Reduction::Horizontal;
        let (rows_per_step, vector_count) = if has_columns_in_lanes {
            (1, column_count.div_ceil(S::LANES))
        } else {
            (S::LANES, column_count)
        };
        let (mut psi, mut result) =
            (vec![Vector::zero(); vector_count], vec![Vector::zero(); vector_count + 1]);
        let mut solver = SubstitutionSolver::new();
        let columns_as_experts = ArrayView {
            shape: [row_count, column_count, 1],
            strides: [rows.strides[0], rows.strides[2], 0],
            ..*rows
        };
        for (step, output) in output.chunks_mut(rows_per_step * (forecast_width + 1)).enumerate() {
            let row = first_row + step * rows_per_step;
            if has_columns_in_lanes {
                columns_as_experts.load_experts(row, 0, as_narrow_mut(&mut psi));
                as_scalars_mut(&mut psi)[column_count..].fill(f64::INFINITY);
            } else {
                rows.load_rounds(row, output.len() / (forecast_width + 1), 0, &mut psi);
                rows.create_prefetcher([row + rows_per_step, 0, 0])
                    .prefetch_vectors::<S>(column_count);
            }
            Prefetcher::create_for_output(output).prefetch_vectors::<S>(vector_count.min(32) + 1);
            let mut is_valid = Mask::splat(true);
            for entry in &psi {
                is_valid = is_valid & entry.ge(0.0);
            }
            if let Some(lane) = (!is_valid).first_true() {
                return Err(build_psi_error(rows, row + lane % rows_per_step));
            }
            let c = solver.solve(problem, minimax, method, &psi, &mut result[..vector_count]);
            if has_columns_in_lanes {
                output[..forecast_width].copy_from_slice(&as_scalars(&result)[..forecast_width]);
                output[forecast_width] = c.first();
            } else {
                result[forecast_width] = c;
                store_rows(&result[..=forecast_width], output);
            }
        }
        Ok(())
    })
}

#[cold]
fn build_psi_error(rows: &ArrayView, row: usize) -> Box<Error> {
    let mut entries = (0..rows.shape[2]).map(|column| rows.get([row, 0, column]));
    let value = entries.find(|&value| value < 0.0 || value.is_nan()).unwrap_or(f64::NAN);
    Error::invalid_input(format!("psi holds losses and must not be negative or NaN, got {value:?}"))
        .with_round(row)
}

/// Writes ln Σ weight·exp(log density) for each row of `log_densities`, of shape (rows, experts,
/// 1). A NaN with positive weight yields NaN.
pub fn compute_log_mixture(
    options: ExecutionOptions,
    log_densities: &ArrayView,
    weights: &[f64],
    output: &mut [f64],
) -> Result<()> {
    options.ensure_scratch(1, size_of_val(weights))?;
    let ln_weights: Vec<f64> = weights.iter().map(|weight| weight.ln()).collect();
    dispatch!(options.simd_level, S => {
        options.fill_rows(output, 1, 4 * weights.len(), |first_row, chunk| {
            mix_chunk::<S>(log_densities, &ln_weights, first_row, chunk);
            Ok(())
        })
    })
}

fn mix_chunk<S: Isa>(
    log_densities: &ArrayView,
    ln_weights: &[f64],
    first_row: usize,
    output: &mut [f64],
) {
    kernel!({
        let mut tile = vec![Vector::<S>::zero(); ln_weights.len().min(TILE_VECTORS)];
        for (step, output) in output.chunks_mut(LANES).enumerate() {
            let (mut ln_sum, mut is_missing) =
                (Vector::splat(f64::NEG_INFINITY), Mask::splat(false));
            for (tile_index, ln_weights) in ln_weights.chunks(TILE_VECTORS).enumerate() {
                let terms = &mut tile[..ln_weights.len()];
                log_densities.load_rounds(
                    first_row + step * LANES,
                    output.len(),
                    tile_index * TILE_VECTORS,
                    terms,
                );
                for (term, &ln_weight) in terms.iter_mut().zip(ln_weights) {
                    *term = if ln_weight == f64::NEG_INFINITY {
                        ln_weight.into()
                    } else {
                        *term + ln_weight
                    };
                    is_missing = is_missing | term.is_nan();
                }
                let ln_tile_sum = ln_sum_exp(
                    Reduction::Vertical,
                    terms.len(),
                    #[inline(always)]
                    |index| terms[index],
                );
                ln_sum = if tile_index == 0 { ln_tile_sum } else { ln_sum.ln_add_exp(ln_tile_sum) };
            }
            is_missing.select(f64::NAN, ln_sum).store(output);
        }
    });
}

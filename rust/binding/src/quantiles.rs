//! The functions on rows of quantile forecasts. Matrices are flat and row-major.
#![expect(clippy::needless_pass_by_value, reason = "PyO3 passes arguments by value")]

use numpy::{PyReadonlyArray1, PyReadwriteArray1};
use pyo3::prelude::*;
use quasisum_core::ops::{self, ExecutionOptions, QuantileScales, QuantileTable};

use crate::arrays::{Array, InputArray};
use crate::functions::compute_array;
use crate::runtime::{get_active_level, run_interruptible};

/// The experts' arrays of shape (rows, levels), the prior and the levels.
#[derive(FromPyObject)]
pub struct TableArgument<'py>(Vec<InputArray<'py>>, Vec<f64>, Vec<f64>);

impl TableArgument<'_> {
    /// Calls `function` with the table and its number of rows.
    fn with_table<T>(
        &self,
        function: impl FnOnce(&QuantileTable, usize) -> PyResult<T>,
    ) -> PyResult<T> {
        let Self(columns, prior, levels) = self;
        let row_count = columns.first().map_or(0, |column| column.get_length(0));
        let shape = [None, Some(row_count), Some(levels.len())];
        let views = columns.iter().map(|column| column.get_view("a column", shape));
        let columns: Vec<_> = views.collect::<PyResult<_>>()?;
        function(&QuantileTable { columns: &columns, prior, levels }, row_count)
    }
}

fn view_scales<'a>(
    [medians, scales]: &'a [PyReadonlyArray1<f64>; 2],
) -> PyResult<QuantileScales<'a>> {
    Ok(QuantileScales { medians: medians.as_slice()?, scales: scales.as_slice()? })
}

/// Returns shape (rows, levels + 2): the medians, the spread and the limit of the median's error.
#[pyfunction]
pub fn summarize_quantiles<'py>(
    py: Python<'py>,
    table: TableArgument,
    threads: Option<usize>,
) -> PyResult<Array<'py>> {
    table.with_table(|table, row_count| {
        compute_array(py, row_count * (table.levels.len() + 2), threads, |options, output| {
            ops::summarize_quantiles(options, table, output)
        })
    })
}

/// Adds the relative losses of `rows` to `sums` in place. `scales` holds the medians and scales.
#[pyfunction]
pub fn add_quantile_rows(
    py: Python,
    table: TableArgument,
    scales: [PyReadonlyArray1<f64>; 2],
    outcomes: PyReadonlyArray1<f64>,
    rows: PyReadonlyArray1<i64>,
    steps: PyReadonlyArray1<i64>,
    mut sums: PyReadwriteArray1<f64>,
) -> PyResult<()> {
    let (scales, outcomes) = (view_scales(&scales)?, outcomes.as_slice()?);
    let (rows, steps, sums) = (rows.as_slice()?, steps.as_slice()?, sums.as_slice_mut()?);
    let simd_level = get_active_level();
    table.with_table(|table, _| {
        run_interruptible(py, None, "row", |progress| {
            let options = ExecutionOptions { simd_level, thread_count: 1, progress };
            ops::add_quantile_rows(options, table, &scales, outcomes, rows, steps, sums)
        })
    })
}

/// Returns shape (rows, members × levels + 1): the members, and the number of clipped experts.
#[pyfunction]
pub fn combine_quantiles<'py>(
    py: Python<'py>,
    table: TableArgument,
    scales: [PyReadonlyArray1<f64>; 2],
    weights: PyReadonlyArray1<f64>,
    steps: PyReadonlyArray1<i64>,
    threads: Option<usize>,
) -> PyResult<Array<'py>> {
    let (scales, weights, steps) = (view_scales(&scales)?, weights.as_slice()?, steps.as_slice()?);
    table.with_table(|table, row_count| {
        let length = row_count * (ops::QUANTILE_MEMBER_COUNT * table.levels.len() + 1);
        compute_array(py, length, threads, |options, output| {
            ops::combine_quantiles(options, table, &scales, weights, steps, output)
        })
    })
}

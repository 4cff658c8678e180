//! The functions on the sums of pools. Matrices are flat and row-major.
#![expect(clippy::needless_pass_by_value, reason = "PyO3 passes arguments by value")]

use numpy::{PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use quasisum_core::ops::{self, PoolRows, PoolRule};

use crate::arrays::{Array, InputArray};
use crate::errors::convert_error;
use crate::functions::compute_array;
use crate::runtime::{parse_spec, run_interruptible};

/// Returns the number of sums in a step.
#[pyfunction]
pub fn count_pool_sums(rule: &Bound<PyAny>, expert_count: usize) -> PyResult<usize> {
    Ok(parse_spec::<PoolRule>("rule", rule)?.count_sums(expert_count))
}

/// Returns the clipped forecasts less the median, with shape (rows, experts).
#[pyfunction]
pub fn clip_deviations<'py>(
    py: Python<'py>,
    columns: Vec<InputArray>,
    medians: PyReadonlyArray1<f64>,
    radii: PyReadonlyArray1<f64>,
    threads: Option<usize>,
) -> PyResult<Array<'py>> {
    let (medians, radii) = (medians.as_slice()?, radii.as_slice()?);
    if columns.is_empty() || radii.len() != medians.len() {
        return Err(PyValueError::new_err("columns is empty, or radii does not match medians"));
    }
    let shape = [None, Some(medians.len()), None];
    let columns: Vec<_> =
        columns.iter().map(|column| column.get_view("a column", shape)).collect::<PyResult<_>>()?;
    compute_array(py, medians.len() * columns.len(), threads, |options, output| {
        ops::clip_deviations(options, &columns, medians, radii, output)
    })
}

/// Adds rows to `sums` in place. `table` holds the deviations, medians, scales and outcomes.
#[pyfunction]
pub fn add_pool_rows(
    py: Python,
    rule: &Bound<PyAny>,
    loss: &Bound<PyAny>,
    table: [PyReadonlyArray1<f64>; 4],
    rows: PyReadonlyArray1<i64>,
    steps: PyReadonlyArray1<i64>,
    mut sums: PyReadwriteArray1<f64>,
) -> PyResult<()> {
    let (rule, loss) = (parse_spec("rule", rule)?, parse_spec("loss", loss)?);
    let table = PoolRows {
        deviations: table[0].as_slice()?,
        medians: table[1].as_slice()?,
        scales: table[2].as_slice()?,
        outcomes: table[3].as_slice()?,
    };
    let (rows, steps, sums) = (rows.as_slice()?, steps.as_slice()?, sums.as_slice_mut()?);
    run_interruptible(py, None, "row", |progress| {
        ops::add_pool_rows(progress, rule, loss, &table, rows, steps, sums)
    })
}

/// Replaces `sums` by the running sums of each pool, in place.
#[pyfunction]
pub fn accumulate_sums(
    mut sums: PyReadwriteArray1<f64>,
    offsets: PyReadonlyArray1<i64>,
    decay: f64,
) -> PyResult<()> {
    ops::accumulate_sums(sums.as_slice_mut()?, offsets.as_slice()?, decay)
        .map_err(|error| convert_error(&error, "step"))
}

/// Returns unnormalized weights of shape (steps, experts).
#[pyfunction]
pub fn compute_pool_weights<'py>(
    py: Python<'py>,
    rule: &Bound<PyAny>,
    sums: PyReadonlyArray1<f64>,
    prior: PyReadonlyArray1<f64>,
    threads: Option<usize>,
) -> PyResult<Array<'py>> {
    let rule: PoolRule = parse_spec("rule", rule)?;
    let (sums, prior) = (sums.as_slice()?, prior.as_slice()?);
    let step_count = sums.len() / rule.count_sums(prior.len());
    compute_array(py, step_count * prior.len(), threads, |options, output| {
        ops::compute_pool_weights(options, rule, sums, prior, output)
    })
}

/// Returns each row's mean of the `values` that are not NaN, under the weights of its step.
#[pyfunction]
pub fn blend_rows<'py>(
    py: Python<'py>,
    values: PyReadonlyArray1<f64>,
    weights: PyReadonlyArray1<f64>,
    steps: PyReadonlyArray1<i64>,
    threads: Option<usize>,
) -> PyResult<Array<'py>> {
    let (values, weights, steps) = (values.as_slice()?, weights.as_slice()?, steps.as_slice()?);
    compute_array(py, steps.len(), threads, |options, output| {
        ops::blend_rows(options, values, weights, steps, output)
    })
}

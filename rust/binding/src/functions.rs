//! The stateless functions. Each takes arrays with the observations on the first axis, and returns
//! flat arrays.
#![expect(clippy::needless_pass_by_value, reason = "PyO3 passes arguments by value")]

use numpy::{IntoPyArray, PyReadonlyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use quasisum_core::ArrayView;
use quasisum_core::ops::{self, ExecutionOptions, ScoreOutput};

use crate::arrays::{Array, InputArray, OutputArray};
use crate::runtime::{get_active_level, parse_spec, resolve_thread_count, run_interruptible};

/// Returns a new array of `length` entries that `fill` writes, without the GIL and interruptibly.
pub fn compute_array(
    py: Python<'_>,
    length: usize,
    threads: Option<usize>,
    fill: impl FnOnce(ExecutionOptions, &mut [f64]) -> quasisum_core::Result<()> + Send,
) -> PyResult<Array<'_>> {
    let mut output = OutputArray::new(py, length)?;
    let values = output.as_mut_slice();
    let (simd_level, thread_count) = (get_active_level(), resolve_thread_count(threads));
    run_interruptible(py, None, "observation", |progress| {
        fill(ExecutionOptions { simd_level, thread_count, progress }, values)
    })?;
    Ok(output.into_array())
}

/// Views an array of shape (observations,) or (observations, width) as (1, observations, width).
fn view_observations<'a>(
    array: &'a InputArray,
    name: &str,
    observation_count: usize,
) -> PyResult<ArrayView<'a>> {
    array.get_view(name, [None, Some(observation_count), array.get_shape().get(1).copied()])
}

/// Applies a generator's "value", "inverse" or "slope" to `values`.
#[pyfunction]
pub fn transform<'py>(
    py: Python<'py>,
    generator: &Bound<PyAny>,
    function: &Bound<PyAny>,
    values: PyReadonlyArray1<f64>,
) -> PyResult<Array<'py>> {
    let (generator, transform) =
        (parse_spec("generator", generator)?, parse_spec("function", function)?);
    let values = values.as_slice()?;
    compute_array(py, values.len(), Some(1), |options, output| {
        ops::apply_transform(options, &generator, transform, values, output)
    })
}

/// Returns the loss of each observation, or its gradient if `gradient` is true.
#[pyfunction]
pub fn score<'py>(
    py: Python<'py>,
    loss: &Bound<PyAny>,
    forecasts: InputArray,
    outcomes: InputArray,
    gradient: bool,
    threads: Option<usize>,
) -> PyResult<Array<'py>> {
    let (loss, observation_count) = (parse_spec("loss", loss)?, forecasts.get_length(0));
    let forecasts = view_observations(&forecasts, "forecasts", observation_count)?;
    let outcomes = view_observations(&outcomes, "outcomes", observation_count)?;
    let (output_kind, output_width) =
        if gradient { (ScoreOutput::Gradient, forecasts.shape[2]) } else { (ScoreOutput::Loss, 1) };
    compute_array(py, observation_count * output_width, threads, |options, output| {
        ops::score_observations(options, &loss, &forecasts, &outcomes, output_kind, output)
    })
}

/// Returns one row per row of `psi`: a prediction of `forecast_width` entries, followed by its c.
#[pyfunction]
pub fn substitute<'py>(
    py: Python<'py>,
    loss: &Bound<PyAny>,
    generator: &Bound<PyAny>,
    method: &Bound<PyAny>,
    psi: InputArray,
    forecast_width: usize,
    threads: Option<usize>,
) -> PyResult<Array<'py>> {
    let (loss, generator) = (parse_spec("loss", loss)?, parse_spec("generator", generator)?);
    let method = parse_spec("method", method)?;
    let psi = psi.get_view("psi", [Some(psi.get_length(0)), None, Some(psi.get_length(1))])?;
    compute_array(py, psi.shape[0] * (forecast_width + 1), threads, |options, output| {
        ops::substitute_rows(options, &loss, &generator, method, &psi, forecast_width, output)
    })
}

/// Returns the log density of the weighted mixture for each row of `log_densities`.
#[pyfunction]
#[pyo3(signature = (log_densities, weights, threads=None))]
pub fn log_mix<'py>(
    py: Python<'py>,
    log_densities: InputArray,
    weights: PyReadonlyArray1<f64>,
    threads: Option<usize>,
) -> PyResult<Array<'py>> {
    let (weights, row_count) = (weights.as_slice()?, log_densities.get_length(0));
    let rows =
        log_densities.get_view("log_densities", [Some(row_count), Some(weights.len()), None])?;
    compute_array(py, row_count, threads, |options, output| {
        ops::compute_log_mixture(options, &rows, weights, output)
    })
}

/// Returns the CRPS of each row of `members`.
#[pyfunction]
pub fn crps_ensemble<'py>(
    py: Python<'py>,
    members: InputArray,
    outcomes: InputArray,
    threads: Option<usize>,
) -> PyResult<Array<'py>> {
    let observation_count = members.get_length(0);
    let members = view_observations(&members, "members", observation_count)?;
    let outcomes = view_observations(&outcomes, "outcomes", observation_count)?;
    compute_array(py, observation_count, threads, |options, output| {
        ops::compute_ensemble_crps(options, &members, &outcomes, output)
    })
}

fn get_three_views<'a>(arrays: &'a [InputArray; 3]) -> PyResult<[ArrayView<'a>; 3]> {
    let observation_count = arrays[0].get_length(0);
    let [first, second, third] =
        arrays.each_ref().map(|array| view_observations(array, "each array", observation_count));
    Ok([first?, second?, third?])
}

/// Returns the CRPS of normal distributions. `arrays` are the means, sigmas and outcomes.
#[pyfunction]
pub fn crps_normal<'py>(
    py: Python<'py>,
    arrays: [InputArray; 3],
    threads: Option<usize>,
) -> PyResult<Array<'py>> {
    let views = get_three_views(&arrays)?;
    compute_array(py, views[0].shape[1], threads, |options, output| {
        ops::compute_normal_crps(options, &views, output)
    })
}

/// Returns the interval scores. `arrays` are the lower bounds, upper bounds and outcomes.
#[pyfunction]
pub fn interval_score<'py>(
    py: Python<'py>,
    arrays: [InputArray; 3],
    alpha: f64,
    threads: Option<usize>,
) -> PyResult<Array<'py>> {
    let views = get_three_views(&arrays)?;
    compute_array(py, views[0].shape[1], threads, |options, output| {
        ops::compute_interval_score(options, &views, alpha, output)
    })
}

/// Returns the row indices sorted by `keys`, and the offsets of the groups in that order. The first
/// `group_key_count` keys define the groups.
#[pyfunction]
#[pyo3(signature = (keys, group_key_count, threads=None))]
pub fn group_rows<'py>(
    py: Python<'py>,
    keys: Vec<PyReadonlyArray1<i64>>,
    group_key_count: usize,
    threads: Option<usize>,
) -> PyResult<(Array<'py, i64>, Array<'py, i64>)> {
    let keys = keys.iter().map(PyReadonlyArray1::as_slice).collect::<Result<Vec<_>, _>>()?;
    if group_key_count > keys.len() || keys.iter().any(|key| key.len() != keys[0].len()) {
        let lengths: Vec<_> = keys.iter().map(|key| key.len()).collect();
        return Err(PyValueError::new_err(format!(
            "keys must hold at least {group_key_count} arrays of equal length, \
             got lengths {lengths:?}"
        )));
    }
    let (rows, offsets) = run_interruptible(py, None, "row", |progress| {
        ops::group_rows(&keys, group_key_count, resolve_thread_count(threads), progress)
    })?;
    Ok((rows.into_pyarray(py), offsets.into_pyarray(py)))
}

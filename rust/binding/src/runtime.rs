//! What all calls share: the SIMD level, the thread count, spec parsing, the GIL and signals.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use quasisum_core::{Error, ProgressReporter, SimdLevel};
use serde::de::DeserializeOwned;

use crate::errors::convert_error;

const MAX_THREAD_COUNT: usize = 256;

static AVAILABLE_LEVELS: LazyLock<Vec<SimdLevel>> = LazyLock::new(SimdLevel::list_available);
static ACTIVE_LEVEL_INDEX: AtomicUsize = AtomicUsize::new(0);

pub fn get_active_level() -> SimdLevel {
    AVAILABLE_LEVELS[get_simd_level()]
}

/// Returns the requested thread count, or by default the number of CPUs that this process may use.
pub fn resolve_thread_count(requested: Option<usize>) -> usize {
    static CPU_COUNT: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    requested.unwrap_or_else(|| *CPU_COUNT).clamp(1, MAX_THREAD_COUNT)
}

/// Returns the names of the instruction sets of this CPU, widest first.
#[pyfunction]
pub fn list_simd_levels() -> Vec<&'static str> {
    AVAILABLE_LEVELS.iter().map(|level| level.get_name()).collect()
}

/// Returns the index of the active level in `list_simd_levels()`.
#[pyfunction]
pub fn get_simd_level() -> usize {
    ACTIVE_LEVEL_INDEX.load(Relaxed)
}

/// Activates the level at `index` in `list_simd_levels()`. Returns the previous index.
#[pyfunction]
pub fn set_simd_level(index: usize) -> PyResult<usize> {
    let level_count = AVAILABLE_LEVELS.len();
    if index >= level_count {
        return Err(PyValueError::new_err(format!(
            "index must be less than {level_count}, got {index}"
        )));
    }
    Ok(ACTIVE_LEVEL_INDEX.swap(index, Relaxed))
}

/// For tests: runs the named kernel wherever it supports the input. `None` restores the default.
#[pyfunction]
pub fn force_kernel(kernel: &Bound<PyAny>) -> PyResult<()> {
    parse_spec("kernel", kernel).map(quasisum_core::force_kernel)
}

/// For tests: returns the rounds that each kernel has predicted since the last call, by name.
#[pyfunction]
pub fn take_kernel_counts(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    PyDict::from_sequence(&pythonize::pythonize(py, &quasisum_core::take_kernel_counts())?)
}

/// Deserializes a spec from Python dicts, lists and scalars. Raises `InputError` if it is invalid.
pub fn parse_spec<T: DeserializeOwned>(parameter_name: &str, spec: &Bound<PyAny>) -> PyResult<T> {
    pythonize::depythonize(spec).map_err(|error| {
        convert_error(&Error::invalid_input(format!("invalid {parameter_name}: {error}")), "row")
    })
}

/// Runs `job` without the GIL. Each progress report runs the pending signal handlers and calls
/// `progress`; an exception from either cancels the job and is raised. See `convert_error` for
/// `row_label`.
pub fn run_interruptible<T: Send>(
    py: Python,
    progress: Option<&Py<PyAny>>,
    row_label: &str,
    job: impl FnOnce(&mut ProgressReporter) -> quasisum_core::Result<T> + Send,
) -> PyResult<T> {
    let mut callback_error = None;
    let mut callback = |completed_count: usize| {
        callback_error = Python::attach(|py| {
            py.check_signals()?;
            progress.map(|progress| progress.call1(py, (completed_count,))).transpose().map(drop)
        })
        .err();
        callback_error.is_none()
    };
    let result = py.detach(|| job(&mut ProgressReporter::new(&mut callback)));
    result.map_err(|error| callback_error.unwrap_or_else(|| convert_error(&error, row_label)))
}

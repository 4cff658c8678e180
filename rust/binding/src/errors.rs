//! Conversion of core errors to Python exceptions.

use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError, PyValueError};
use pyo3::prelude::*;
use quasisum_core::Error;

// Pickle imports the class from the module that is named here, and restores the attributes from
// the instance's `__dict__`.
pyo3::create_exception!(
    quasisum._native,
    InputError,
    PyValueError,
    "Invalid input. The attributes `row` and `expert` are indices or None; `reason` is the message."
);

/// Returns the exception for `error`. `row_label` names what its round index counts, such as "row".
#[cold]
pub fn convert_error(error: &Error, row_label: &str) -> PyErr {
    match error {
        Error::Input { round, expert, reason } => {
            build_input_error(row_label, *round, *expert, reason)
        }
        Error::Interrupted => PyKeyboardInterrupt::new_err(error.to_string()),
        Error::OutOfMemory { .. } => PyMemoryError::new_err(error.to_string()),
    }
}

fn build_input_error(
    row_label: &str,
    row: Option<usize>,
    expert: Option<usize>,
    reason: &str,
) -> PyErr {
    let exception = InputError::new_err(match (row, expert) {
        (Some(row), Some(expert)) => format!("{row_label} {row}, expert {expert}: {reason}"),
        (Some(row), None) => format!("{row_label} {row}: {reason}"),
        (None, Some(expert)) => format!("expert {expert}: {reason}"),
        (None, None) => reason.into(),
    });
    let result = Python::attach(|py| {
        let instance = exception.value(py);
        instance.setattr("row", row)?;
        instance.setattr("expert", expert)?;
        instance.setattr("reason", reason)
    });
    result.err().unwrap_or(exception)
}

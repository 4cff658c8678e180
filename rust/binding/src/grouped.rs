//! The engine of many independent learners, as a Python class. States are flat, one row per group.

use std::sync::Mutex;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use quasisum_core::{ArrayView, GroupedOutputs, GroupedTable, LearnerShape};

use crate::arrays::{Array, InputArray, OutputArray};
use crate::engine::try_lock;
use crate::errors::convert_error;
use crate::results::StateDescription;
use crate::runtime::{get_active_level, parse_spec, resolve_thread_count, run_interruptible};

/// See `GroupedTable`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Schedule<'py> {
    rows: PyReadonlyArray1<'py, i64>,
    offsets: PyReadonlyArray1<'py, i64>,
    issued_at: PyReadonlyArray1<'py, i64>,
    due_at: PyReadonlyArray1<'py, i64>,
    until: PyReadonlyArray1<'py, i64>,
}

/// An array that was not requested is empty.
#[derive(IntoPyObject)]
struct GroupedResult<'py> {
    states: Array<'py>,
    predictions: Array<'py>,
    records: Array<'py>,
    weights: Array<'py>,
}

#[pyclass(frozen, module = "quasisum._native")]
pub struct GroupedEngine {
    inner: Mutex<quasisum_core::GroupedEngine>,
    shape: LearnerShape,
    /// The length of a forecast's own axis, if it has one.
    axis_length: Option<usize>,
}

impl GroupedEngine {
    /// Returns one row of `row_length` values per state, written by `write_row(engine, state, row)`.
    fn map_states<'py>(
        &self,
        py: Python<'py>,
        states: &[f64],
        row_length: usize,
        write_row: fn(&mut quasisum_core::GroupedEngine, &[f64], &mut [f64]),
    ) -> PyResult<Array<'py>> {
        let (engine, states) =
            (&mut *try_lock(&self.inner)?, states.chunks_exact(self.shape.state_length));
        let mut output = OutputArray::new(py, states.len() * row_length)?;
        for (state, row) in states.zip(output.as_mut_slice().chunks_exact_mut(row_length)) {
            write_row(engine, state, row);
        }
        Ok(output.into_array())
    }
}

#[pymethods]
#[allow(
    clippy::needless_pass_by_value,
    clippy::too_many_arguments,
    reason = "PyO3 passes arguments by value"
)]
impl GroupedEngine {
    #[new]
    fn new(spec: &Bound<PyAny>, has_axis: bool, prior: PyReadonlyArray1<f64>) -> PyResult<Self> {
        let engine = quasisum_core::GroupedEngine::new(
            get_active_level(),
            parse_spec("settings", spec)?,
            prior.as_array().to_vec(),
        )
        .map_err(|error| convert_error(&error, "row"))?;
        let shape = *engine.get_shape();
        Ok(Self {
            inner: Mutex::new(engine),
            shape,
            axis_length: has_axis.then_some(shape.forecast_width),
        })
    }

    fn describe_state(&self) -> PyResult<StateDescription> {
        Ok(StateDescription::new(&self.shape, try_lock(&self.inner)?.describe_fields()))
    }

    fn export_initial_state<'py>(&self, py: Python<'py>) -> PyResult<Array<'py>> {
        let mut state = OutputArray::new(py, self.shape.state_length)?;
        try_lock(&self.inner)?
            .write_initial_state(state.as_mut_slice())
            .map_err(|error| convert_error(&error, "row"))?;
        Ok(state.into_array())
    }

    fn compute_weights<'py>(
        &self,
        py: Python<'py>,
        states: PyReadonlyArray1<f64>,
    ) -> PyResult<Array<'py>> {
        self.map_states(
            py,
            states.as_slice()?,
            self.shape.get_weight_count(),
            quasisum_core::GroupedEngine::write_weights,
        )
    }

    /// NaN stands for no bound.
    fn compute_bounds<'py>(
        &self,
        py: Python<'py>,
        states: PyReadonlyArray1<f64>,
    ) -> PyResult<Array<'py>> {
        self.map_states(py, states.as_slice()?, 1, |engine, state, row| {
            row[0] = engine.compute_bound(state).map_or(f64::NAN, |bound| bound.total);
        })
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        states: PyReadonlyArray1<f64>,
        columns: Vec<InputArray>,
        outcomes: InputArray,
        schedule: Schedule,
        replayed: Option<(PyReadonlyArray1<bool>, InputArray)>,
        keeps_record: Option<PyReadonlyArray1<bool>>,
        keep_weights: bool,
        threads: Option<usize>,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<GroupedResult<'py>> {
        let (shape, row_count, old_states) =
            (&self.shape, outcomes.get_length(0), states.as_slice()?);
        let columns = columns
            .iter()
            .map(|column| column.get_view("a column", [Some(row_count), None, self.axis_length]));
        let table = GroupedTable {
            columns: &columns.collect::<PyResult<Vec<ArrayView>>>()?,
            outcomes: outcomes.get_view("outcomes", [Some(row_count), None, None])?,
            rows: schedule.rows.as_slice()?,
            offsets: schedule.offsets.as_slice()?,
            issued_at: schedule.issued_at.as_slice()?,
            due_at: schedule.due_at.as_slice()?,
            until: schedule.until.as_slice()?,
            keeps_record: keeps_record.as_ref().map_or(Ok(&[][..]), PyReadonlyArray1::as_slice)?,
            replayed: match &replayed {
                Some((flags, records)) => Some((
                    flags.as_slice()?,
                    records.get_view(
                        "records",
                        [Some(row_count), None, Some(shape.get_record_length())],
                    )?,
                )),
                None => None,
            },
        };
        let lengths = [
            old_states.len(),
            row_count * shape.forecast_width,
            table.keeps_record.iter().map(|&flag| usize::from(flag)).sum::<usize>()
                * shape.get_record_length(),
            row_count * usize::from(keep_weights) * shape.get_weight_count(),
        ];
        let mut arrays = OutputArray::new_each(py, lengths)?;
        let [states, predictions, records, weights] =
            arrays.each_mut().map(OutputArray::as_mut_slice);
        states.copy_from_slice(old_states);
        let (engine, outputs) = (
            &mut *try_lock(&self.inner)?,
            GroupedOutputs { states, predictions, records, weights },
        );
        run_interruptible(py, progress.as_ref(), "row", move |progress| {
            engine.run(&table, outputs, resolve_thread_count(threads), progress)
        })?;
        let [states, predictions, records, weights] = arrays.map(OutputArray::into_array);
        Ok(GroupedResult { states, predictions, records, weights })
    }
}

//! The engine of one learner, as a Python class. Multi-dimensional results are returned flat.

use std::sync::{Mutex, MutexGuard, TryLockError};

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyString;
use quasisum_core::{
    Batch, BatchOutputs, Delay, IssuedRecord, LearnerShape, PendingRounds, RoundInput, RunOptions,
};

use crate::arrays::{Array, InputArray, OutputArray};
use crate::errors::convert_error;
use crate::results::{StateDescription, Totals};
use crate::runtime::{get_active_level, parse_spec, resolve_thread_count, run_interruptible};

/// A single round with this many entries releases the GIL.
const MIN_ENTRIES_FOR_DETACH: usize = 1 << 15;
/// A longer delay is equivalent, and this one cannot overflow an index.
const MAX_DELAY: f64 = 1e15;

/// The text of a `round_id`: an integer's digits, or a string between single quotes.
struct RoundId(String);

impl FromPyObject<'_, '_> for RoundId {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(text) = object.cast::<PyString>() {
            return Ok(Self(format!("'{}'", text.to_str()?)));
        }
        let Ok(integer) = object.call_method0(pyo3::intern!(object.py(), "__index__")) else {
            return Err(PyTypeError::new_err(format!(
                "round_id must be an integer or a string, got {}",
                object.repr()?
            )));
        };
        Ok(Self(integer.to_string()))
    }
}

/// The constant c, the learner's cumulative cost, and the bound on that cost.
type BoundSummary = (f64, f64, f64);

/// The `round_id`, and the hash and sample of the input.
type RecordKey = (Option<String>, u64, [f64; 8]);

#[derive(IntoPyObject)]
struct RunResult<'py> {
    predictions: Array<'py>,
    losses: Array<'py>,
    c: Array<'py>,
    weights: Array<'py>,
    totals: Totals<'py>,
    bound_summary: Option<BoundSummary>,
    all_asleep_count: usize,
    /// Of forecasts and of outcomes.
    clipped_counts: (usize, usize),
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct PendingArrays<'py> {
    checkpoint: PyReadonlyArray1<'py, f64>,
    outcomes: PyReadonlyArray1<'py, f64>,
    records: PyReadonlyArray1<'py, f64>,
    forecasts: PyReadonlyArray1<'py, f64>,
    awake: PyReadonlyArray1<'py, f64>,
}

#[pyclass(frozen, module = "quasisum._native")]
pub struct Engine {
    inner: Mutex<quasisum_core::Engine>,
    shape: LearnerShape,
    /// The length of a forecast's own axis, if it has one.
    axis_length: Option<usize>,
}

/// Does not wait, since the order of two threads' rounds would be arbitrary.
pub fn try_lock<T>(mutex: &Mutex<T>) -> PyResult<MutexGuard<'_, T>> {
    mutex.try_lock().map_err(|error| {
        PyRuntimeError::new_err(match error {
            TryLockError::WouldBlock => {
                "this aggregator is in use by another call; give each thread its own"
            }
            TryLockError::Poisoned(_) => {
                "an earlier call panicked, so this aggregator's state may be corrupt"
            }
        })
    })
}

fn summarize_bound(engine: &quasisum_core::Engine) -> Option<BoundSummary> {
    engine.compute_bound().map(|bound| (bound.c, engine.get_learner_cost(), bound.total))
}

impl Engine {
    /// Runs `job` on one round. An error's round is the number of rounds learned so far.
    fn run_on_round<'a, T: Send>(
        &self,
        py: Python,
        engine: &'a mut quasisum_core::Engine,
        forecasts: &InputArray,
        awake: Option<&InputArray>,
        job: impl FnOnce(&'a mut quasisum_core::Engine, RoundInput) -> quasisum_core::Result<T> + Send,
    ) -> PyResult<T> {
        let LearnerShape { expert_count, forecast_width, .. } = self.shape;
        let forecasts =
            forecasts.get_view("forecasts", [None, Some(expert_count), self.axis_length])?;
        let awake = awake
            .map(|awake| awake.get_view("awake", [None, Some(expert_count), None]))
            .transpose()?;
        let (input, round) = (
            RoundInput { forecasts: &forecasts, awake: awake.as_ref(), round: 0 },
            engine.count_learned_rounds(),
        );
        let result = if expert_count * forecast_width < MIN_ENTRIES_FOR_DETACH {
            job(engine, input)
        } else {
            py.detach(|| job(engine, input))
        };
        result.map_err(|error| convert_error(&error.with_round(round), "round"))
    }
}

#[pymethods]
#[allow(
    clippy::needless_pass_by_value,
    clippy::too_many_arguments,
    reason = "PyO3 passes arguments by value"
)]
impl Engine {
    #[new]
    fn new(spec: &Bound<PyAny>, has_axis: bool, prior: PyReadonlyArray1<f64>) -> PyResult<Self> {
        let engine = quasisum_core::Engine::new(
            get_active_level(),
            &parse_spec("settings", spec)?,
            prior.as_slice()?,
        )
        .map_err(|error| convert_error(&error, "round"))?;
        let shape = *engine.get_shape();
        Ok(Self {
            inner: Mutex::new(engine),
            shape,
            axis_length: has_axis.then_some(shape.forecast_width),
        })
    }

    fn predict<'py>(
        &self,
        py: Python<'py>,
        forecasts: InputArray,
        awake: Option<InputArray>,
        round_id: Option<RoundId>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (mut engine, round_id) = (try_lock(&self.inner)?, round_id.map(|round_id| round_id.0));
        let prediction =
            self.run_on_round(py, &mut engine, &forecasts, awake.as_ref(), |engine, input| {
                engine.predict(input, round_id)
            })?;
        if self.axis_length.is_some() {
            Ok(PyArray1::from_slice(py, prediction).into_any())
        } else {
            prediction[0].into_bound_py_any(py)
        }
    }

    fn update(
        &self,
        py: Python,
        forecasts: InputArray,
        outcome: f64,
        prediction: Option<Bound<PyAny>>,
        awake: Option<InputArray>,
        round_id: Option<RoundId>,
    ) -> PyResult<()> {
        let (mut point, mut vector) = ([0.0], Vec::new());
        let prediction = match prediction {
            Some(prediction) if self.axis_length.is_some() => {
                prediction
                    .extract::<InputArray>()?
                    .get_view("prediction", [None, None, self.axis_length])?
                    .copy_round(0, &mut vector);
                Some(&vector[..])
            }
            Some(prediction) => {
                point[0] = prediction.extract()?;
                Some(&point[..])
            }
            None => None,
        };
        let round_id = round_id.as_ref().map(|round_id| &*round_id.0);
        self.run_on_round(
            py,
            &mut *try_lock(&self.inner)?,
            &forecasts,
            awake.as_ref(),
            |engine, input| engine.update(input, outcome, prediction, round_id),
        )
    }

    fn discard(&self, round_id: RoundId) -> PyResult<()> {
        try_lock(&self.inner)?.discard(&round_id.0).map_err(|error| convert_error(&error, "round"))
    }

    fn compute_pseudo_prediction<'py>(
        &self,
        py: Python<'py>,
        forecasts: InputArray,
        awake: Option<InputArray>,
    ) -> PyResult<Array<'py>> {
        let job = quasisum_core::Engine::compute_pseudo_prediction;
        Ok(self
            .run_on_round(py, &mut *try_lock(&self.inner)?, &forecasts, awake.as_ref(), job)?
            .into_pyarray(py))
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        forecasts: InputArray,
        outcomes: InputArray,
        delay: InputArray,
        awake: Option<InputArray>,
        keep_weights: bool,
        can_roll_back: bool,
        threads: Option<usize>,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<RunResult<'py>> {
        let (shape, round_count) = (&self.shape, forecasts.get_length(0));
        let (rounds, experts) = (Some(round_count), Some(shape.expert_count));
        let batch = Batch {
            forecasts: forecasts.get_view("forecasts", [rounds, experts, self.axis_length])?,
            outcomes: outcomes.get_view("outcomes", [rounds, None, None])?,
            awake: awake
                .as_ref()
                .map(|awake| awake.get_view("awake", [rounds, experts, None]))
                .transpose()?,
            delay: if delay.get_shape().is_empty() {
                Delay::Fixed(delay.get_view("delay", [None; 3])?.get([0; 3]).min(MAX_DELAY) as usize)
            } else {
                Delay::from_delays(&delay.get_view("delay", [rounds, None, None])?)
            },
        };
        let engine = &mut *try_lock(&self.inner)?;
        let row_lengths = [
            shape.forecast_width,
            1,
            shape.has_c.into(),
            usize::from(keep_weights) * shape.get_weight_count(),
        ];
        let mut arrays = OutputArray::new_each(
            py,
            row_lengths.map(|length| round_count.saturating_mul(length)),
        )?;
        let [predictions, losses, c, weights] = arrays.each_mut().map(OutputArray::as_mut_slice);
        let (outputs, options) = (
            BatchOutputs { predictions, losses, c, weights },
            RunOptions { thread_count: resolve_thread_count(threads), can_roll_back },
        );
        let earlier_clipped_counts = engine.count_clipped_values();
        let totals = run_interruptible(py, progress.as_ref(), "round", |progress| {
            engine.run(&batch, outputs, options, progress)
        })?;
        let first_entries = arrays[0].as_mut_slice().iter().step_by(shape.forecast_width);
        let all_asleep_count = if totals.round_count == round_count as f64 {
            0
        } else {
            first_entries.filter(|entry| entry.is_nan()).count()
        };
        let [predictions, losses, c, weights] = arrays.map(OutputArray::into_array);
        let clipped_counts = engine.count_clipped_values();
        Ok(RunResult {
            predictions,
            losses,
            c,
            weights,
            totals: Totals::new(py, totals),
            bound_summary: summarize_bound(engine),
            all_asleep_count,
            clipped_counts: (
                clipped_counts[0].saturating_sub(earlier_clipped_counts[0]),
                clipped_counts[1].saturating_sub(earlier_clipped_counts[1]),
            ),
        })
    }

    fn compute_weights<'py>(&self, py: Python<'py>) -> PyResult<Array<'py>> {
        let mut weights = OutputArray::new(py, self.shape.get_weight_count())?;
        try_lock(&self.inner)?.write_weights(weights.as_mut_slice());
        Ok(weights.into_array())
    }

    fn count_learned_rounds(&self) -> PyResult<usize> {
        Ok(try_lock(&self.inner)?.count_learned_rounds())
    }

    fn get_totals<'py>(&self, py: Python<'py>) -> PyResult<(Totals<'py>, Option<BoundSummary>)> {
        let engine = try_lock(&self.inner)?;
        Ok((Totals::new(py, engine.get_totals()), summarize_bound(&engine)))
    }

    fn describe_state(&self) -> PyResult<StateDescription> {
        Ok(StateDescription::new(&self.shape, try_lock(&self.inner)?.describe_fields()))
    }

    fn export_state<'py>(&self, py: Python<'py>) -> PyResult<Array<'py>> {
        let mut state = OutputArray::new(py, self.shape.state_length)?;
        try_lock(&self.inner)?.export_state(state.as_mut_slice());
        Ok(state.into_array())
    }

    fn import_state(&self, state: PyReadonlyArray1<f64>) -> PyResult<()> {
        try_lock(&self.inner)?
            .import_state(state.as_slice()?)
            .map_err(|error| convert_error(&error, "round"))
    }

    /// The keys are those of `PendingArrays`.
    fn export_pending_rounds<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<[(&'static str, Array<'py>); 5]> {
        let engine = try_lock(&self.inner)?;
        let PendingRounds { checkpoint, outcomes, records, forecasts, awake } =
            engine.get_pending_rounds();
        let arrays = [
            ("checkpoint", checkpoint),
            ("outcomes", outcomes),
            ("records", records),
            ("forecasts", forecasts),
            ("awake", awake),
        ];
        Ok(arrays.map(|(name, values)| (name, PyArray1::from_slice(py, values))))
    }

    fn import_pending_rounds(&self, arrays: PendingArrays) -> PyResult<()> {
        let arrays =
            [arrays.checkpoint, arrays.outcomes, arrays.records, arrays.forecasts, arrays.awake];
        let [checkpoint, outcomes, records, forecasts, awake] =
            arrays.map(|array| array.as_array().to_vec());
        let pending = PendingRounds { checkpoint, outcomes, records, forecasts, awake };
        try_lock(&self.inner)?
            .set_pending_rounds(pending)
            .map_err(|error| convert_error(&error, "round"))
    }

    /// Returns the records' keys, their values, and whether a record has been evicted.
    fn export_issued_records<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Vec<RecordKey>, Array<'py>, bool)> {
        let (records, has_evicted) = try_lock(&self.inner)?.export_issued_records();
        let values: Vec<f64> =
            records.iter().flat_map(|record| record.values.iter().copied()).collect();
        let keys = records
            .into_iter()
            .map(|record| (record.round_id, record.input_hash, record.input_sample))
            .collect();
        Ok((keys, values.into_pyarray(py), has_evicted))
    }

    fn import_issued_records(
        &self,
        keys: Vec<RecordKey>,
        values: PyReadonlyArray1<f64>,
        has_evicted: bool,
    ) -> PyResult<()> {
        let mut rows = values.as_slice()?.chunks(self.shape.get_record_length());
        let build_record = |(round_id, input_hash, input_sample)| IssuedRecord {
            round_id,
            input_hash,
            input_sample,
            values: rows.next().unwrap_or_default().to_vec(),
        };
        let records = keys.into_iter().map(build_record).collect();
        try_lock(&self.inner)?
            .import_issued_records(records, has_evicted)
            .map_err(|error| convert_error(&error, "round"))
    }
}

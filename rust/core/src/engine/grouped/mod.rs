//! Independent learners over groups of a table's rows, in the lanes and on several threads.

mod lockstep;
mod table;
mod window;

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use table::{GroupedOutputs, GroupedTable};

use crate::error::{Error, Result};
use crate::forecaster::Bound;
use crate::kernel_choice::Kernel;
use crate::learner::{ExpertSelection, Learner, LearnerShape, LearnerSpec, MIN_LEARNERS_FOR_LANES};
use crate::progress::ProgressReporter;
use crate::simd::{LANES, SimdLevel};
use crate::state::FieldDescription;
use crate::thread_pool::run_jobs_then;
use lockstep::LockstepRun;
use table::SharedOutputs;
use window::Window;

/// Rows that justify one more thread.
const MIN_ROWS_PER_THREAD: usize = 1024;
const IDLE_POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Runs learners with common settings. The caller holds their states, one row per group.
pub struct GroupedEngine {
    simd_level: SimdLevel,
    spec: LearnerSpec,
    prior: Vec<f64>,
    learner: Box<dyn Learner>,
}

/// What all threads of a run share.
struct SharedRun<'a> {
    simd_level: SimdLevel,
    learns_per_cutoff: bool,
    table: &'a GroupedTable<'a>,
    outputs: SharedOutputs<'a>,
    completed_row_count: AtomicUsize,
    is_cancelled: AtomicBool,
    /// The error of the first group that failed.
    failure: Mutex<Option<(usize, Box<Error>)>>,
}

struct Worker<'a, 'b> {
    single_learner: Box<dyn Learner>,
    lane_learner: Option<Box<dyn Learner>>,
    window: Window,
    /// Only the calling thread can handle signals.
    progress: Option<&'a mut ProgressReporter<'b>>,
}

impl GroupedEngine {
    pub fn new(simd_level: SimdLevel, spec: LearnerSpec, prior: Vec<f64>) -> Result<Self> {
        Ok(Self { learner: spec.build_learner(simd_level, &prior)?, simd_level, spec, prior })
    }

    pub fn get_shape(&self) -> &LearnerShape {
        self.learner.get_shape()
    }

    /// See `Engine::describe_fields`.
    pub fn describe_fields(&self) -> [Vec<FieldDescription>; 2] {
        self.learner.describe_fields()
    }

    /// Writes the state of a new learner.
    pub fn write_initial_state(&self, state: &mut [f64]) -> Result<()> {
        self.spec
            .build_learner(self.simd_level, &self.prior)
            .map(|mut learner| learner.export_state(0, state))
    }

    /// Writes the weights of the experts that a learner has seen, with shape (experts, levels).
    pub fn write_weights(&mut self, state: &[f64], weights: &mut [f64]) {
        self.learner.import_state(0, state);
        self.learner.write_weights(ExpertSelection::Seen, weights);
    }

    pub fn compute_bound(&mut self, state: &[f64]) -> Option<Bound> {
        self.learner.import_state(0, state);
        self.learner.compute_bound()
    }

    /// Predicts and learns each group's rows. The error is that of the first group that has one.
    pub fn run(
        &mut self,
        table: &GroupedTable,
        outputs: GroupedOutputs,
        thread_count: usize,
        progress: &mut ProgressReporter,
    ) -> Result<()> {
        table.validate_indices(self.get_shape(), outputs.states.len())?;
        let mut groups: Vec<usize> =
            (0..table.until.len()).filter(|&group| !table.get_rows(group).is_empty()).collect();
        let (mut progress, may_use_lanes) = (
            Some(progress),
            Kernel::LearnerLanes.is_selected(groups.len() >= MIN_LEARNERS_FOR_LANES),
        );
        let build_worker = |_| {
            Ok(Worker {
                single_learner: self.spec.build_learner(self.simd_level, &self.prior)?,
                lane_learner: may_use_lanes
                    .then(|| self.spec.build_group_learner(self.simd_level, &self.prior))
                    .flatten(),
                window: Window::default(),
                progress: progress.take(),
            })
        };
        let worker_count =
            thread_count.min(1 + table.rows.len() / MIN_ROWS_PER_THREAD).min(groups.len().max(1));
        let mut workers = (0..worker_count).map(build_worker).collect::<Result<Vec<_>>>()?;
        let groups_per_job = if workers[0].lane_learner.is_some() { LANES } else { 1 };
        if groups_per_job > 1 {
            // Groups that share a vector run fastest with equal delays and lengths.
            groups.sort_by_cached_key(|&group| {
                (table.estimate_delay(group), Reverse(table.get_rows(group).len()))
            });
        }
        let shared = SharedRun {
            simd_level: self.simd_level,
            learns_per_cutoff: self.spec.learns_per_cutoff,
            table,
            outputs: SharedOutputs::new(outputs, table),
            completed_row_count: AtomicUsize::new(0),
            is_cancelled: AtomicBool::new(false),
            failure: Mutex::new(None),
        };
        // Each running job holds a clone.
        let running_jobs = Arc::new(());
        let run_job = |worker: &mut Worker, groups: &[usize]| {
            let _guard = Arc::clone(&running_jobs);
            worker.run_groups(&shared, groups);
        };
        run_jobs_then(&mut workers, groups.chunks(groups_per_job), run_job, |worker| {
            while Arc::strong_count(&running_jobs) > 1 && !shared.is_cancelled.load(Relaxed) {
                std::thread::sleep(IDLE_POLL_INTERVAL);
                _ = shared.record_work(worker.progress.as_deref_mut(), 0, usize::MAX / 2);
            }
        });
        if shared.is_cancelled.into_inner() {
            return Err(Box::new(Error::Interrupted));
        }
        shared.failure.into_inner().ok().flatten().map_or(Ok(()), |(_, error)| Err(error))
    }
}

impl SharedRun<'_> {
    /// Reports progress if that is due. Returns `Error::Interrupted` once the run is cancelled.
    fn record_work(
        &self,
        progress: Option<&mut ProgressReporter>,
        row_count: usize,
        cost: usize,
    ) -> Result<()> {
        let completed_count = self.completed_row_count.fetch_add(row_count, Relaxed);
        if progress.is_some_and(|progress| progress.record_work(completed_count, cost).is_err()) {
            self.is_cancelled.store(true, Relaxed);
        }
        if self.is_cancelled.load(Relaxed) { Err(Box::new(Error::Interrupted)) } else { Ok(()) }
    }

    fn is_needed(&self, group: usize) -> bool {
        !self.is_cancelled.load(Relaxed)
            && self
                .failure
                .lock()
                .is_ok_and(|failure| failure.as_ref().is_none_or(|(first, _)| group < *first))
    }
}

impl Worker<'_, '_> {
    fn run_groups(&mut self, shared: &SharedRun, groups: &[usize]) {
        let lengths = groups.iter().map(|&group| shared.table.get_rows(group).len());
        let fills_lanes =
            lengths.clone().sum::<usize>() >= MIN_LEARNERS_FOR_LANES * lengths.max().unwrap_or(0);
        let mut unfinished_groups = groups.to_vec();
        if let Some(learner) = &mut self.lane_learner
            && Kernel::LearnerLanes.is_selected(fills_lanes)
            && groups.iter().any(|&group| shared.is_needed(group))
        {
            // After an error, the unfinished groups are repeated one at a time. That locates invalid
            // input, and supports minibatches.
            let mut run = LockstepRun::new(&mut **learner, shared, &mut self.window, groups);
            _ = run.run_rows(self.progress.as_deref_mut());
            unfinished_groups = run.list_unfinished_groups();
        }
        for group in unfinished_groups.into_iter().filter(|&group| shared.is_needed(group)) {
            let result =
                LockstepRun::new(&mut *self.single_learner, shared, &mut self.window, &[group])
                    .run_rows(self.progress.as_deref_mut());
            if let (Err(error), Ok(mut failure)) = (result, shared.failure.lock())
                && failure.as_ref().is_none_or(|(first, _)| group < *first)
            {
                *failure = Some((group, error));
            }
        }
    }
}

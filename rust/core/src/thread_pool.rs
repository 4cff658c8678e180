//! Parallel execution. Callers fix the partition into jobs, so the thread count never changes a
//! result.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result};
use crate::progress::ProgressReporter;

/// How long the calling thread polls for the workers before it blocks.
const SPIN_TIMEOUT: Duration = Duration::from_micros(500);
/// Approximate input entries in one job of `fill_in_parallel`.
const ENTRIES_PER_JOB: usize = 1 << 17;
/// Spins on an `OrderedMutex` before the thread starts to yield.
const MAX_SPIN_COUNT: usize = 200;

/// The pool and the id of the process that created it. It is private because rayon's global pool
/// hangs in a forked child.
static POOL: Mutex<Option<(u32, Arc<ThreadPool>)>> = Mutex::new(None);

/// Returns this process's pool, with at least `worker_count` workers, or `None` if unavailable.
pub(crate) fn get_pool(worker_count: usize) -> Option<Arc<ThreadPool>> {
    // Never block: after a fork, the thread that held the lock no longer exists.
    let mut slot = POOL.try_lock().ok()?;
    let process_id = std::process::id();
    match slot.take() {
        Some((owner_id, pool)) if owner_id != process_id => std::mem::forget(pool),
        Some((_, pool)) if pool.current_num_threads() >= worker_count => {
            *slot = Some((process_id, pool));
        }
        _ => {}
    }
    if slot.is_none() {
        let pool = ThreadPoolBuilder::new().num_threads(worker_count).build().ok()?;
        *slot = Some((process_id, Arc::new(pool)));
    }
    slot.as_ref().map(|(_, pool)| Arc::clone(pool))
}

/// Runs every job, on one thread per workspace. The calling thread uses the first workspace.
pub(crate) fn run_jobs<W: Send, J: Send>(
    workspaces: &mut [W],
    jobs: impl ExactSizeIterator<Item = J> + Send,
    run_job: impl Fn(&mut W, J) + Sync,
) {
    run_jobs_then(workspaces, jobs, run_job, |_| {});
}

/// Like `run_jobs`. If workers were started, the calling thread calls `on_idle` once the queue is
/// empty, while they may still be running.
pub(crate) fn run_jobs_then<W: Send, J: Send>(
    workspaces: &mut [W],
    jobs: impl ExactSizeIterator<Item = J> + Send,
    run_job: impl Fn(&mut W, J) + Sync,
    on_idle: impl FnOnce(&mut W),
) {
    let thread_count = workspaces.len().min(jobs.len());
    let (queue, finished_count) = (Mutex::new(jobs), AtomicUsize::new(0));
    let drain_queue = |workspace: &mut W| {
        let pop_job = || queue.lock().ok()?.next();
        while let Some(job) = pop_job() {
            run_job(workspace, job);
        }
    };
    let [caller_workspace, worker_workspaces @ ..] = &mut workspaces[..thread_count] else {
        return;
    };
    let worker_count = worker_workspaces.len();
    match (worker_count > 0).then(|| get_pool(worker_count)).flatten() {
        Some(pool) => pool.in_place_scope(|scope| {
            for workspace in worker_workspaces {
                scope.spawn(|_| {
                    drain_queue(workspace);
                    finished_count.fetch_add(1, Ordering::Relaxed);
                });
            }
            drain_queue(caller_workspace);
            on_idle(caller_workspace);
            // The scope would block this thread, and its wake-up takes longer than a short job.
            let start = Instant::now();
            while finished_count.load(Ordering::Relaxed) < worker_count
                && start.elapsed() < SPIN_TIMEOUT
            {
                std::thread::yield_now();
            }
        }),
        None => drain_queue(caller_workspace),
    }
}

/// Fills `output`, of shape (rows, `row_width`), in chunks of rows. `fill_chunk` receives the index
/// of a chunk's first row and the chunk. `row_cost` is the work per row, in input entries.
///
/// The calling thread reports to `progress` between its chunks. Returns the error of the first
/// chunk that failed, or `Error::Interrupted`.
pub(crate) fn fill_in_parallel(
    thread_count: usize,
    progress: &mut ProgressReporter,
    output: &mut [f64],
    row_width: usize,
    row_cost: usize,
    fill_chunk: &(dyn Fn(usize, &mut [f64]) -> Result<()> + Sync),
) -> Result<()> {
    let rows_per_job = (ENTRIES_PER_JOB / row_cost.max(1)).max(1).next_power_of_two();
    let mut results = match output.len().div_ceil(rows_per_job * row_width) {
        0 => return Ok(()),
        1 => return fill_chunk(0, output),
        job_count => vec![Ok(()); job_count],
    };
    let mut reporters = vec![Some(progress)];
    reporters.resize_with(thread_count, || None);
    let is_cancelled = AtomicBool::new(false);
    let jobs = output.chunks_mut(rows_per_job * row_width).zip(&mut results).enumerate();
    run_jobs(&mut reporters, jobs, |reporter, (job_index, (chunk, result))| {
        if is_cancelled.load(Ordering::Relaxed) {
            return;
        }
        let first_row = job_index * rows_per_job;
        *result = fill_chunk(first_row, chunk);
        if reporter.as_mut().is_some_and(|reporter| reporter.report_if_due(first_row).is_err()) {
            is_cancelled.store(true, Ordering::Relaxed);
        }
    });
    if is_cancelled.into_inner() {
        Err(Box::new(Error::Interrupted))
    } else {
        results.into_iter().collect()
    }
}

/// A value that the jobs of one `run_jobs` call access in job order. Jobs start in order, so the
/// next job to access it is always running, and the wait is short enough to spin.
pub(crate) struct OrderedMutex<T> {
    next_job_index: AtomicUsize,
    value: Mutex<T>,
}

/// One job's access to an `OrderedMutex`. Dropping it admits the next job, so that a panic cannot
/// deadlock the others.
pub(crate) struct OrderedTicket<'a, T> {
    mutex: &'a OrderedMutex<T>,
    job_index: usize,
}

impl<T> OrderedMutex<T> {
    pub fn new(value: T) -> Self {
        Self { next_job_index: AtomicUsize::new(0), value: Mutex::new(value) }
    }

    pub fn get_ticket(&self, job_index: usize) -> OrderedTicket<'_, T> {
        OrderedTicket { mutex: self, job_index }
    }
}

impl<T> OrderedTicket<'_, T> {
    fn wait_for_earlier_jobs(&self) {
        let mut spin_count = 0;
        while self.mutex.next_job_index.load(Ordering::Acquire) != self.job_index {
            spin_count += 1;
            if spin_count < MAX_SPIN_COUNT {
                std::hint::spin_loop();
            } else {
                std::thread::yield_now();
            }
        }
    }

    /// Calls `visit` on the value after all earlier jobs have dropped their tickets.
    pub fn visit_in_order(self, visit: impl FnOnce(&mut T)) {
        self.wait_for_earlier_jobs();
        if let Ok(mut value) = self.mutex.value.lock() {
            visit(&mut value);
        }
    }
}

impl<T> Drop for OrderedTicket<'_, T> {
    fn drop(&mut self) {
        self.wait_for_earlier_jobs();
        self.mutex.next_job_index.store(self.job_index + 1, Ordering::Release);
    }
}

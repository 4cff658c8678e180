//! Progress reporting and cancellation for long computations.

use std::time::{Duration, Instant};

use crate::error::{Error, Result};

const REPORT_INTERVAL: Duration = Duration::from_millis(50);
/// Input entries processed between two reads of the clock.
const ENTRIES_PER_CLOCK_CHECK: usize = 1 << 16;

/// Calls a progress callback at most once per `REPORT_INTERVAL`.
pub struct ProgressReporter<'a> {
    /// Receives the number of completed rounds, and returns false to cancel.
    callback: &'a mut (dyn FnMut(usize) -> bool + Send),
    entries_since_clock_check: usize,
    /// `None` until the first clock check, so that a short call never reads the clock.
    interval_start: Option<Instant>,
}

impl<'a> ProgressReporter<'a> {
    pub fn new(callback: &'a mut (dyn FnMut(usize) -> bool + Send)) -> Self {
        Self { callback, entries_since_clock_check: 0, interval_start: None }
    }

    /// Records that `entry_count` more input entries were processed, and reports if that is due.
    #[inline(always)]
    pub(crate) fn record_work(&mut self, completed_count: usize, entry_count: usize) -> Result<()> {
        self.entries_since_clock_check += entry_count;
        if self.entries_since_clock_check < ENTRIES_PER_CLOCK_CHECK {
            Ok(())
        } else {
            self.report_if_due(completed_count)
        }
    }

    /// Calls the callback now. Returns `Error::Interrupted` if it requests cancellation.
    pub(crate) fn report_progress(&mut self, completed_count: usize) -> Result<()> {
        if (self.callback)(completed_count) { Ok(()) } else { Err(Box::new(Error::Interrupted)) }
    }

    #[cold]
    pub(crate) fn report_if_due(&mut self, completed_count: usize) -> Result<()> {
        self.entries_since_clock_check = 0;
        if self.interval_start.get_or_insert_with(Instant::now).elapsed() >= REPORT_INTERVAL {
            self.report_progress(completed_count)?;
            self.interval_start = Some(Instant::now());
        }
        Ok(())
    }
}

//! The scan: many rounds of the Aggregating Algorithm at a fixed learning rate, at once.
//!
//! At a fixed rate with all experts awake, the log weights are prefix sums of the experts' costs
//! and do not depend on the predictions. Given those sums, the rounds are independent, and the
//! substitution runs with one round in each lane.
//!
//! A scan only detects what it does not support, such as an invalid value or an extreme cost. It
//! stops before that round, and the caller runs the sequential kernel on it.

mod config;
mod target;
mod tile_layout;
mod weights;
mod finalize;
mod bayes;
mod round_lanes;
mod fixed_share;
mod expert_lanes;
mod dense;
mod masked;
mod select;

pub(crate) use target::ScanTarget;

use crate::batch::{Batch, BatchOutputs};
use crate::error::Result;
use crate::forecaster::AaParameters;
use crate::loss::Objective;
use crate::memory::ensure_available;
use crate::progress::ProgressReporter;
use crate::simd::{Isa, LANES};
use target::Scan;

/// The scans that were selected for one batch.
pub(crate) struct Scanner<S: Isa> {
    /// Each continues from the round where the previous one stopped.
    scans: Vec<Box<dyn Scan<S>>>,
    /// The estimated size of the scratch buffers, until the first run has checked it.
    unchecked_byte_count: usize,
}

impl<S: Isa> Scanner<S> {
    /// Returns `None` if the sequential kernel should run the whole batch. The choice does not
    /// depend on whether weights are requested, so that requesting them changes no prediction.
    pub fn select_kernels(
        objective: &Objective<S>,
        parameters: &AaParameters,
        batch: &Batch,
        thread_count: usize,
    ) -> Option<Self> {
        let scans = if const { S::IS_BASELINE } {
            Vec::new()
        } else {
            select::select_scans(objective, parameters, batch, thread_count)?
        };
        let unchecked_byte_count =
            scans.iter().map(|scan| scan.estimate_scratch_bytes(batch)).sum();
        (!scans.is_empty()).then_some(Self { scans, unchecked_byte_count })
    }

    /// Runs from `first_round` to the end or to a round that needs the sequential kernel, and
    /// returns the first round that it did not predict.
    pub fn run_scan(
        &mut self,
        target: &mut ScanTarget<S>,
        batch: &Batch,
        outputs: &mut BatchOutputs,
        first_round: usize,
        progress: &mut ProgressReporter,
    ) -> Result<usize> {
        ensure_available(std::mem::take(&mut self.unchecked_byte_count))?;
        let mut round = first_round;
        for scan in &mut self.scans {
            if batch.forecasts.shape[0] - round >= LANES {
                round = scan.run_rounds(target, batch, outputs, round, progress)?;
            }
        }
        Ok(round)
    }
}

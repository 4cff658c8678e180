//! The names of the kernels. Tests count the rounds that each one processes, and force a choice.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use strum::{EnumCount, FromRepr, VariantArray};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, EnumCount, FromRepr, VariantArray,
)]
#[serde(rename_all = "snake_case")]
pub enum Kernel {
    /// The sequential kernel with the experts of one learner in the lanes.
    ExpertLanes,
    /// The sequential kernel with independent learners in the lanes.
    LearnerLanes,
    ScanRoundLanes,
    ScanExpertLanes,
    ScanBayesRoundLanes,
    ScanBayesExpertLanes,
    ScanFixedPoint,
}

static ROUND_COUNTS: [AtomicUsize; Kernel::COUNT] = [const { AtomicUsize::new(0) }; Kernel::COUNT];
static FORCED_INDEX: AtomicUsize = AtomicUsize::new(usize::MAX);

impl Kernel {
    pub(crate) fn count_rounds(self, round_count: usize) {
        ROUND_COUNTS[self as usize].fetch_add(round_count, Relaxed);
    }

    pub(crate) fn get_forced() -> Option<Self> {
        Self::from_repr(FORCED_INDEX.load(Relaxed))
    }

    /// Returns whether to use this kernel for an input that it supports. `is_fastest` decides
    /// unless a kernel is forced.
    pub(crate) fn is_selected(self, is_fastest: bool) -> bool {
        Self::get_forced().map_or(is_fastest, |forced| forced == self)
    }
}

/// Makes `kernel` run wherever it supports the input, and `Kernel::ExpertLanes` elsewhere. `None`
/// restores the choice by speed.
pub fn force_kernel(kernel: Option<Kernel>) {
    FORCED_INDEX.store(kernel.map_or(usize::MAX, |kernel| kernel as usize), Relaxed);
}

/// Returns the rounds that each kernel has predicted since the last call.
pub fn take_kernel_counts() -> Vec<(Kernel, usize)> {
    let take_count = |&kernel: &Kernel| (kernel, ROUND_COUNTS[kernel as usize].swap(0, Relaxed));
    Kernel::VARIANTS.iter().map(take_count).collect()
}

//! Which scan kernels run a batch. All thresholds here only affect speed.

use std::cell::LazyCell;

use super::bayes::MIN_PROBABILITY_FLOOR;
use super::config::ScanSettings;
use super::dense::{DenseScan, ExpertPartition, RoundPartition};
use super::masked::{FixedPointScan, MaskedBayesScan, MaskedScan};
use super::target::Scan;
use crate::batch::{Batch, Delay};
use crate::forecaster::AaParameters;
use crate::kernel_choice::Kernel;
use crate::loss::{Log, Objective};
use crate::simd::Isa;
use crate::substitution::{Solver, SubstitutionMethod};

/// Fewer rounds do not repay the setup of wide vectors, or the page faults of large buffers.
const MIN_ROUNDS_FOR_SETUP: usize = 64;
/// From this forecast width on, the buffers are large.
const MIN_WIDTH_FOR_LARGE_BUFFERS: usize = 2048;
/// The sequential kernel averages wider forecasts faster than a scan transposes them.
const MAX_WIDTH_FOR_BAYES: usize = 63;
/// With more classes, prefix products save almost nothing over prefix sums.
const MAX_WIDTH_FOR_PREFIX_PRODUCTS: usize = 32;
/// From this many experts on, only a search over `MIN_ROUNDS_FOR_ROUND_PARTITION` rounds is faster
/// with the round partition.
const MIN_EXPERTS_FOR_EXPERT_PARTITION: usize = 256;
const MIN_ROUNDS_FOR_ROUND_PARTITION: usize = 128;
/// Larger rounds use the expert partition, if they have `MIN_EXPERTS_FOR_LARGE_ROUNDS` experts.
const MAX_ENTRIES_FOR_ROUND_PARTITION: usize = 8192;
const MIN_EXPERTS_FOR_LARGE_ROUNDS: usize = 32;
const MAX_ENTRIES_FOR_WIDE_VECTORS: usize = 768;
/// Under fixed share the weight update stays sequential, so a scan gains only on the other stages.
const MAX_ENTRIES_FOR_FIXED_SHARE_BAYES: usize = 160;
const MAX_ENTRIES_FOR_FIXED_SHARE_SEARCH: usize = 3000;
/// The passes that a range needs grow with its rounds and with the experts.
const MAX_EXPERTS_FOR_FIXED_POINT_WIDE: usize = 12;
const MAX_EXPERTS_FOR_FIXED_POINT_NARROW: usize = 64;
/// The limit on the mean passes of the fixed-point scan is `MIN_PASS_LIMIT`, plus as many passes as
/// cover `EXTRA_PASS_ENTRIES` entries per round, up to a maximum for each vector width.
const MIN_PASS_LIMIT: usize = 2;
const MAX_PASS_LIMIT_WIDE: usize = 12;
const MAX_PASS_LIMIT_NARROW: usize = 4;
const EXTRA_PASS_ENTRIES: usize = 256;
const MIN_ENTRIES_PER_THREAD: usize = 1 << 16;

/// The properties of a batch that decide the choice.
#[expect(clippy::struct_excessive_bools, reason = "the properties are independent")]
struct Workload {
    round_count: usize,
    expert_count: usize,
    width: usize,
    entries_per_round: usize,
    delay: usize,
    is_row_major: bool,
    has_activations: bool,
    has_share: bool,
    is_bayes: bool,
    /// The loss, under Bayes' rule without fixed share.
    product_loss: Option<Log>,
}

impl Workload {
    fn has_floored_products(&self) -> bool {
        self.product_loss.is_some_and(|loss| loss.floor > MIN_PROBABILITY_FLOOR)
    }

    fn prefers_expert_partition(&self) -> bool {
        (self.expert_count >= MIN_EXPERTS_FOR_EXPERT_PARTITION
            && (self.is_bayes || self.round_count < MIN_ROUNDS_FOR_ROUND_PARTITION))
            || (self.expert_count >= MIN_EXPERTS_FOR_LARGE_ROUNDS
                && self.entries_per_round > MAX_ENTRIES_FOR_ROUND_PARTITION)
    }

    fn prefers_wide_vectors(&self) -> bool {
        !self.prefers_expert_partition()
            && self.entries_per_round <= MAX_ENTRIES_FOR_WIDE_VECTORS
            && self.round_count >= MIN_ROUNDS_FOR_SETUP
    }

    fn prefers_sequential_kernel(&self) -> bool {
        let max_share_entries = if self.is_bayes {
            MAX_ENTRIES_FOR_FIXED_SHARE_BAYES
        } else {
            MAX_ENTRIES_FOR_FIXED_SHARE_SEARCH
        };
        (self.is_bayes && self.width > MAX_WIDTH_FOR_BAYES)
            || (self.width >= MIN_WIDTH_FOR_LARGE_BUFFERS
                && self.round_count < MIN_ROUNDS_FOR_SETUP)
            || (self.has_share
                && (self.prefers_expert_partition() || self.entries_per_round > max_share_entries))
    }

    /// Returns the first selected kernel among (kernel, is supported, is fastest).
    fn select_kernel<const N: usize>(
        &self,
        candidates: [(Kernel, bool, bool); N],
    ) -> Option<Kernel> {
        let prefers_scan = !self.prefers_sequential_kernel();
        candidates.into_iter().find_map(|(kernel, is_supported, is_fastest)| {
            (is_supported && kernel.is_selected(prefers_scan && is_fastest)).then_some(kernel)
        })
    }

    fn select_dense_kernel(&self) -> Option<Kernel> {
        // The lanes run along the axis that is contiguous in memory.
        let prefers_expert_lanes = self.prefers_expert_partition() && self.is_row_major;
        let supports_prefix_products =
            self.has_floored_products() && self.width <= MAX_WIDTH_FOR_PREFIX_PRODUCTS;
        self.select_kernel([
            (Kernel::ScanBayesExpertLanes, self.product_loss.is_some(), prefers_expert_lanes),
            (Kernel::ScanExpertLanes, !self.has_share, prefers_expert_lanes),
            (Kernel::ScanBayesRoundLanes, supports_prefix_products, true),
            (Kernel::ScanRoundLanes, true, true),
        ])
        .filter(|_| !self.has_activations)
    }

    fn select_masked_kernel(&self) -> Option<Kernel> {
        let prefers_fixed_point =
            self.prefers_wide_vectors() && self.expert_count <= MAX_EXPERTS_FOR_FIXED_POINT_NARROW;
        let prefers_expert_lanes =
            self.is_row_major && self.expert_count > MAX_EXPERTS_FOR_FIXED_POINT_WIDE;
        self.select_kernel([
            (Kernel::ScanFixedPoint, !self.has_share, prefers_fixed_point),
            (
                Kernel::ScanBayesExpertLanes,
                self.has_floored_products() && self.delay == 0,
                prefers_expert_lanes,
            ),
        ])
    }

    /// Returns the mean passes per range above which the sequential kernel is faster. The time of a
    /// pass is proportional to the entries, while most of a sequential round is a fixed latency.
    fn compute_pass_limit(&self) -> usize {
        let is_wide = self.expert_count <= MAX_EXPERTS_FOR_FIXED_POINT_WIDE;
        let max_limit = if is_wide { MAX_PASS_LIMIT_WIDE } else { MAX_PASS_LIMIT_NARROW };
        max_limit.min(MIN_PASS_LIMIT + EXTRA_PASS_ENTRIES / self.entries_per_round)
    }
}

/// Returns the dense scan and then the masked scan, as far as they apply.
pub(super) fn select_scans<S: Isa>(
    objective: &Objective<S>,
    parameters: &AaParameters,
    batch: &Batch,
    thread_count: usize,
) -> Option<Vec<Box<dyn Scan<S>>>> {
    let (&Delay::Fixed(delay), game) = (&batch.delay, objective.loss.get_game()?) else {
        return None;
    };
    let has_search = matches!(game.get_solver(), Solver::Search(_)) && game.get_bounds().is_some();
    if !has_search || parameters.rule.learning_rate.is_none() {
        return None;
    }
    let [round_count, expert_count, width] = batch.forecasts.shape;
    let (is_bayes, has_share) =
        (parameters.method == SubstitutionMethod::BayesMixture, parameters.rule.has_share());
    let entries_per_round = expert_count * width;
    let workload = Workload {
        round_count,
        expert_count,
        width,
        entries_per_round,
        delay,
        is_row_major: batch.forecasts.is_row_major(),
        has_activations: batch.awake.is_some(),
        has_share,
        is_bayes,
        product_loss: objective.loss.as_log_loss().filter(|_| is_bayes && !has_share),
    };
    // Each conversion rebuilds the generator, which may be a large table.
    let wide_objective = LazyCell::new(|| objective.convert::<S::Wide>().ok());
    let narrow_objective = LazyCell::new(|| objective.with_expert_lanes().ok());
    let create_wide_settings = |kernel| {
        Some(ScanSettings {
            kernel,
            objective: wide_objective.clone()?,
            parameters: parameters.clone(),
            delay,
        })
    };
    let create_narrow_settings = |kernel| {
        Some(ScanSettings {
            kernel,
            objective: narrow_objective.clone()?,
            parameters: parameters.clone(),
            delay,
        })
    };

    let mut scans = Vec::new();
    if let Some(kernel) = workload.select_dense_kernel() {
        let max_thread_count =
            round_count.saturating_mul(entries_per_round) / MIN_ENTRIES_PER_THREAD;
        let thread_count = thread_count.min(max_thread_count).max(1);
        let uses_expert_lanes =
            matches!(kernel, Kernel::ScanExpertLanes | Kernel::ScanBayesExpertLanes);
        scans.push(if uses_expert_lanes || (workload.prefers_expert_partition() && !has_share) {
            let partition =
                ExpertPartition::new(expert_count, width, uses_expert_lanes, thread_count);
            DenseScan::create_boxed(create_narrow_settings(kernel)?, partition)
        } else if workload.prefers_wide_vectors() {
            let partition = RoundPartition::new(entries_per_round, thread_count);
            DenseScan::create_boxed(create_wide_settings(kernel)?, partition)
        } else {
            let partition = RoundPartition::new(entries_per_round, thread_count);
            DenseScan::create_boxed(create_narrow_settings(kernel)?, partition)
        });
    }
    if let Some(kernel) = workload.select_masked_kernel() {
        // No range needs more passes than it has rounds.
        let is_forced = Kernel::get_forced().is_some();
        let pass_limit = if is_forced { S::Wide::LANES } else { workload.compute_pass_limit() };
        scans.push(if kernel == Kernel::ScanBayesExpertLanes {
            let bayes = MaskedBayesScan::new(workload.product_loss?);
            MaskedScan::create_boxed(create_narrow_settings(kernel)?, bayes, pass_limit)
        } else if expert_count <= MAX_EXPERTS_FOR_FIXED_POINT_WIDE {
            MaskedScan::create_boxed(
                create_wide_settings(kernel)?,
                FixedPointScan::new(),
                pass_limit,
            )
        } else {
            MaskedScan::create_boxed(
                create_narrow_settings(kernel)?,
                FixedPointScan::new(),
                pass_limit,
            )
        });
    }
    Some(scans)
}

//! Passes one range of rounds at a time to a `MaskedKernel`, and commits its results.

use crate::batch::{Batch, BatchOutputs};
use crate::error::Result;
use crate::progress::ProgressReporter;
use crate::scan::config::{FallbackRound, RoundRange, ScanConfig, ScanSettings};
use crate::scan::target::{LaneTotals, Scan, ScanTarget, add_costs, load_neg_log_weights};
use crate::simd::{Isa, LANES, Mask, Vector, as_scalars, as_scalars_mut, kernel};

/// After this many consecutive rounds with all experts awake, the dense scan takes over again.
const DENSE_ROUNDS_BEFORE_EXIT: usize = 4096;
/// Unused passes carry over, up to the allowance of this many ranges.
const MAX_CARRIED_RANGE_COUNT: usize = 8;
/// A delayed scan cannot resume once it stops, so it starts with this larger allowance.
const MAX_CARRIED_RANGE_COUNT_WITH_DELAY: usize = 128;

/// The inputs and outputs of one range of rounds.
pub(in crate::scan) struct RangeContext<'a, 'b, W: Isa> {
    /// One entry per expert, padded to whole vectors.
    pub start_neg_log_weights: &'a [f64],
    /// Receives each expert's cost in the range, with the learner's cost while it is asleep.
    pub cost_increments: &'a mut [f64],
    /// The rows of the whole batch.
    pub outputs: &'a mut BatchOutputs<'b>,
    /// The totals since the scan began. A range that fails leaves them unchanged.
    pub totals: &'a mut LaneTotals<W>,
}

pub(in crate::scan) struct RangeResult {
    /// The leading rounds of the range that were predicted. It is never zero twice in a row.
    pub round_count: usize,
    /// The outcomes that were learned.
    pub outcome_count: f64,
    pub pass_count: usize,
    pub all_awake: bool,
}

/// The totals of `CostAccumulator::add_vector_totals`, for one vector.
#[derive(Clone, Copy)]
pub(super) struct ExpertTotals<S: Isa> {
    pub expert_cost: Vector<S>,
    pub asleep_count: Vector<S>,
    pub learner_cost_while_asleep: Vector<S>,
}

impl<S: Isa> ExpertTotals<S> {
    pub fn new() -> Self {
        let [expert_cost, asleep_count, learner_cost_while_asleep] = [Vector::zero(); 3];
        Self { expert_cost, asleep_count, learner_cost_while_asleep }
    }
}

pub(in crate::scan) trait MaskedKernel<W: Isa>: Send + 'static {
    fn estimate_scratch_bytes(&self, batch: &Batch) -> usize;

    /// Resets the experts' totals.
    fn begin_scan(&mut self, expert_count: usize);

    fn process_range(
        &mut self,
        config: &ScanConfig<W>,
        rounds: RoundRange,
        context: RangeContext<W>,
    ) -> std::result::Result<RangeResult, FallbackRound>;

    /// Returns the fields of `ExpertTotals` since `begin_scan`, for one vector of experts.
    fn get_expert_totals(&self, vector_index: usize) -> [[f64; LANES]; 3];
}

/// `S` is the learner's vector type, and `W` the kernel's.
pub(in crate::scan) struct MaskedScan<S: Isa, W: Isa, K> {
    settings: ScanSettings<W>,
    kernel: K,
    /// The scan stops if the kernel needs more passes than this per range, on average.
    max_mean_pass_count: usize,
    start_neg_log_weights: Vec<Vector<S>>,
    cost_increments: Vec<Vector<S>>,
}

impl<S: Isa, W: Isa, K: MaskedKernel<W>> MaskedScan<S, W, K> {
    pub fn create_boxed(
        settings: ScanSettings<W>,
        kernel: K,
        max_mean_pass_count: usize,
    ) -> Box<dyn Scan<S>> {
        let [start_neg_log_weights, cost_increments] = [const { Vec::new() }; 2];
        Box::new(Self {
            settings,
            kernel,
            max_mean_pass_count,
            start_neg_log_weights,
            cost_increments,
        })
    }

    /// Marks the experts that were awake in any of the `total_count` rounds learned since the scan
    /// began, of which `new_count` are not yet recorded.
    fn mark_seen_experts(&self, target: &mut ScanTarget<S>, total_count: f64, new_count: f64) {
        kernel!({
            let mut awake_counts = vec![Vector::zero(); self.cost_increments.len()];
            for (index, awake_count) in awake_counts.iter_mut().enumerate() {
                let [_, asleep_count, _] = self.kernel.get_expert_totals(index);
                *awake_count = total_count - Vector::new(asleep_count);
            }
            target.status.mark_seen(Some(&awake_counts), new_count, Mask::splat(true));
        });
    }
}

impl<S: Isa, W: Isa, K: MaskedKernel<W>> Scan<S> for MaskedScan<S, W, K> {
    fn estimate_scratch_bytes(&self, batch: &Batch) -> usize {
        self.kernel.estimate_scratch_bytes(batch)
    }

    fn run_rounds(
        &mut self,
        target: &mut ScanTarget<S>,
        batch: &Batch,
        outputs: &mut BatchOutputs,
        first_round: usize,
        progress: &mut ProgressReporter,
    ) -> Result<usize> {
        // `mark_seen_experts` would miss an activation that is too small to change `asleep_count`.
        let may_miss_expert = batch.awake.is_some() && !target.status.all_seen;
        if may_miss_expert || target.status.count_rounds_before_initialization() == 0 {
            return Ok(first_round);
        }
        let Some(config) = target.create_config(&self.settings, batch) else {
            return Ok(first_round);
        };
        let ([round_count, expert_count, width], has_delay) =
            (batch.forecasts.shape, self.settings.delay > 0);
        let (vector_count, mut totals) = (expert_count.div_ceil(LANES), LaneTotals::new());
        self.kernel.begin_scan(expert_count);
        self.cost_increments.resize(vector_count, Vector::zero());
        let can_exit_to_dense = batch.awake.is_none() && !has_delay;
        let max_pass_budget = self.max_mean_pass_count
            * if has_delay { MAX_CARRIED_RANGE_COUNT_WITH_DELAY } else { MAX_CARRIED_RANGE_COUNT };
        let mut pass_budget = Some(if has_delay { max_pass_budget } else { 0 });
        let (mut round, mut end, mut dense_round_count, mut outcome_count) =
            (first_round, round_count, 0, 0.0);
        while let Some(budget) = pass_budget
            && !(can_exit_to_dense && dense_round_count >= DENSE_ROUNDS_BEFORE_EXIT)
        {
            let (config, config_end) = config.start_at_round(round);
            let count = W::LANES
                .min(end.min(config_end) - round)
                .min(target.status.count_rounds_before_initialization());
            if count == 0 {
                break;
            }
            let starts = &mut self.start_neg_log_weights;
            load_neg_log_weights(target.get_average(), vector_count, 0..vector_count, starts);
            let context = RangeContext {
                start_neg_log_weights: as_scalars(starts),
                cost_increments: as_scalars_mut(&mut self.cost_increments),
                outputs,
                totals: &mut totals,
            };
            let result = match self.kernel.process_range(
                &config,
                RoundRange { first: round, count },
                context,
            ) {
                Ok(result) => result,
                // The rounds before the fallback round are processed again.
                Err(fallback_round) => {
                    end = fallback_round;
                    continue;
                }
            };
            add_costs(target.get_average(), &self.cost_increments);
            pass_budget = (budget + self.max_mean_pass_count)
                .checked_sub(result.pass_count)
                .map(|budget| budget.min(max_pass_budget));
            dense_round_count =
                if result.all_awake { dense_round_count + result.round_count } else { 0 };
            round += result.round_count;
            outcome_count += result.outcome_count;
            if !target.status.all_seen {
                self.mark_seen_experts(target, outcome_count, result.outcome_count);
            }
            progress.record_work(round, 2 * result.round_count * expert_count * width)?;
        }
        if round > first_round {
            target.finish_scan(&self.settings, batch);
            target.add_lane_totals(&totals);
            self.settings.kernel.count_rounds(round - first_round);
            kernel!({
                for index in 0..vector_count {
                    target.totals.add_vector_totals(index, self.kernel.get_expert_totals(index));
                }
            });
        }
        Ok(round)
    }
}

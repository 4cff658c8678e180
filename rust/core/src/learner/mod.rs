//! A learner: its weight sets, its totals, and the steps of a round.
//!
//! The drivers use the trait [`Learner`], which has no vector types, so they are compiled once.

mod levels;
mod sequential;
mod weight_set;

use crate::batch::{Batch, BatchOutputs};
use crate::error::{Error, Result};
use crate::forecaster::{Block, Bound, RuleSpec};
use crate::generator::GeneratorSpec;
use crate::kernel_choice::Kernel;
use crate::loss::{LossSpec, OutcomeDomain};
use crate::progress::ProgressReporter;
use crate::round::{MinibatchPosition, RoundInput};
use crate::simd::{
    ExpertLanes, Isa, LANES, LearnerLanes, MAX_EXPERTS_FOR_LEARNER_LANES, SimdLevel, dispatch,
};
use crate::state::{CostTotals, FieldDescription};
use sequential::SequentialLearner;

/// With fewer learners, `LearnerLanes` is slower than one learner at a time.
pub(crate) const MIN_LEARNERS_FOR_LANES: usize = 4;

#[derive(Clone, Debug, serde::Deserialize)]
pub struct LearnerSpec {
    /// One loss, or one point loss per level if each level has its own weights.
    pub losses: Vec<LossSpec>,
    pub generator: GeneratorSpec,
    pub rule: RuleSpec,
    /// An expert first seen within this many rounds counts as having been asleep. A later one starts
    /// at its prior share.
    pub warmup_round_count: usize,
    /// The entries of one forecast.
    pub forecast_width: usize,
    /// Whether the rows of a group that become due by the same issue time are learned as one round.
    #[serde(default)]
    pub learns_per_cutoff: bool,
}

#[derive(Clone, Copy)]
pub struct LearnerShape {
    pub expert_count: usize,
    pub forecast_width: usize,
    /// The number of weight vectors: 1, or `forecast_width` if each level has its own.
    pub level_count: usize,
    /// The scalars of the member predictions that accompany one prediction.
    pub member_prediction_length: usize,
    /// The values in an exported state, and those among them that precede the totals.
    pub state_length: usize,
    pub weight_state_length: usize,
    /// Whether the rule is AA, which reports a constant c for each round.
    pub has_c: bool,
    /// The independent groups in the lanes, which is 1 or 8. Every array of a round has a last axis
    /// of this length.
    pub(crate) group_count: usize,
    pub(crate) has_block_loop: bool,
    pub(crate) outcome_domain: OutcomeDomain,
    pub(crate) kernel: Kernel,
}

impl LearnerShape {
    /// Returns the scalars of a prediction and its member predictions.
    pub fn get_record_length(&self) -> usize {
        self.forecast_width + self.member_prediction_length
    }

    pub fn get_weight_count(&self) -> usize {
        self.expert_count * self.level_count
    }

    /// Returns the approximate cost of one round, in entries of input.
    pub(crate) fn estimate_round_cost(&self) -> usize {
        (self.expert_count + 4 * LANES) * self.forecast_width * self.group_count
    }
}

/// The totals to which a learned round has not been added yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TotalsToUpdate {
    All,
    Experts,
    None,
}

/// The outcome of the loaded round, and what was predicted for it.
pub(crate) struct Observation<'a> {
    /// One per group, within the loss's domain. A group whose outcome is NaN does not learn.
    pub outcomes: &'a [f64],
    pub prediction: &'a [f64],
    pub member_predictions: &'a [f64],
    /// Whether the last call was `predict_round`, with this result up to rounding.
    pub is_current: bool,
    pub minibatch_position: MinibatchPosition,
    pub totals: TotalsToUpdate,
}

/// The experts over which weights are normalized.
#[derive(Clone, Copy)]
pub(crate) enum ExpertSelection {
    AwakeInLoadedRound,
    Seen,
    All,
}

/// A method that returns an error leaves the state unchanged.
pub(crate) trait Learner: Send {
    fn get_shape(&self) -> &LearnerShape;

    /// Validates and loads a round. Returns whether some group has an awake expert at every level.
    fn load_round(&mut self, input: RoundInput) -> Result<bool>;

    /// Predicts the loaded round, for which `load_round` returned true. A group without an awake
    /// expert gets NaN.
    fn predict_round(&mut self, prediction: &mut [f64], member_predictions: &mut [f64]);

    /// Learns the loaded round, and writes the loss of each group that learned it.
    fn learn_round(&mut self, observation: &Observation, losses: &mut [f64]) -> Result<()>;

    /// Requires `has_block_loop`.
    fn run_block(&mut self, block: &mut Block) -> Result<()>;

    /// Starts separate totals for a batch. With `can_roll_back`, it also copies the state.
    fn begin_batch(&mut self, can_roll_back: bool);

    /// Returns the batch's totals, and adds them to the overall ones.
    fn commit_batch(&mut self) -> CostTotals;

    fn roll_back_batch(&mut self);

    /// Selects scan kernels for the current batch. Returns whether there are any.
    fn prepare_scan(&mut self, batch: &Batch, thread_count: usize) -> bool;

    /// See `Scanner::run_scan`. Requires `prepare_scan`.
    fn run_scan(
        &mut self,
        batch: &Batch,
        outputs: &mut BatchOutputs,
        first_round: usize,
        progress: &mut ProgressReporter,
    ) -> Result<usize>;

    /// `weights` has shape (experts, levels).
    fn write_weights(&mut self, experts: ExpertSelection, weights: &mut [f64]);

    /// Returns AA's constant for the last round that was predicted or learned.
    fn get_last_c(&self) -> f64;

    fn compute_pseudo_prediction(&mut self) -> Option<Vec<f64>>;

    /// Returns a prediction from the caller with the floor applied to its zeros, or an error if it is
    /// not a valid forecast.
    fn validate_prediction(&self, prediction: &[f64]) -> Result<Vec<f64>>;

    /// Returns the index of the first outcome that is outside the loss's domain and not NaN.
    fn find_invalid_outcome(&self, outcomes: &[f64]) -> Option<usize>;

    fn get_totals(&self) -> CostTotals;

    fn get_learner_cost(&self) -> f64;

    fn count_learned_rounds(&self) -> usize;

    /// Returns a per-learner field of the forecaster in the first group, summed over the levels, or
    /// zero if there is no field with this name.
    fn sum_field(&self, name: &str) -> f64;

    fn compute_bound(&self) -> Option<Bound>;

    /// Returns the fields of one level, and those of the totals. An exported state holds the fields
    /// of each level in turn, and then the totals.
    fn describe_fields(&self) -> [Vec<FieldDescription>; 2];

    /// `values` has `state_length` entries, or `weight_state_length` to leave out the totals.
    fn export_state(&mut self, group: usize, values: &mut [f64]);

    fn import_state(&mut self, group: usize, values: &[f64]);
}

impl LearnerSpec {
    /// Returns a learner of one group. `prior` sums to 1.
    pub(crate) fn build_learner(
        &self,
        simd_level: SimdLevel,
        prior: &[f64],
    ) -> Result<Box<dyn Learner>> {
        let level_count = self.losses.len();
        if prior.is_empty() || (level_count != 1 && level_count != self.forecast_width) {
            return Err(Error::invalid_input(
                "there must be at least one expert, and one loss or one per forecast entry",
            ));
        }
        let uses_lanes = level_count > 1
            && Kernel::LearnerLanes.is_selected(level_count >= MIN_LEARNERS_FOR_LANES);
        dispatch!(simd_level, S => match uses_lanes.then(|| self.build_lane_learner::<S>(prior)).flatten() {
            Some(learner) => learner,
            None => Ok(Box::new(SequentialLearner::<S, ExpertLanes>::new(self, prior)?)),
        })
    }

    /// Returns a learner of eight groups, if the spec supports one.
    pub(crate) fn build_group_learner(
        &self,
        simd_level: SimdLevel,
        prior: &[f64],
    ) -> Option<Box<dyn Learner>> {
        (self.losses.len() == 1)
            .then(|| dispatch!(simd_level, S => self.build_lane_learner::<S>(prior)))??
            .ok()
    }

    fn build_lane_learner<S: Isa>(&self, prior: &[f64]) -> Option<Result<Box<dyn Learner>>> {
        let is_supported = prior.len() <= MAX_EXPERTS_FOR_LEARNER_LANES
            && self.rule.supports_learner_lanes()
            && self.losses.iter().all(|loss| loss.build_point_loss::<S>().is_some());
        if const { !S::IS_BASELINE } && is_supported {
            return Some(
                SequentialLearner::<S, LearnerLanes>::new(self, prior)
                    .map(|learner| Box::new(learner) as _),
            );
        }
        None
    }
}

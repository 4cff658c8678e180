//! Forecasters turn a round of forecasts into a prediction, and learn from its outcome.
//!
//! A forecaster holds hyperparameters and scratch buffers. All that it learns is in a state buffer,
//! which the caller owns.

mod aa;
mod block;
mod build;
mod certificate;
mod clip;
mod compiled;
mod ensemble;
mod log_linear;
mod median;
mod members;
mod minibatch;
mod relative_loss;
mod ridge;
mod weighted_average;

pub(crate) use aa::{AaFields, AaParameters, MAX_COST_WITHOUT_UNDERFLOW};
pub(crate) use block::{Block, BlockState};
pub use build::RuleSpec;
pub use certificate::Bound;
pub(crate) use certificate::RegretEvidence;
pub(crate) use clip::clip_point;
pub(crate) use compiled::BoxedForecaster;
pub(crate) use weighted_average::WeightedAverage;

use crate::round::{Round, ScoredPrediction};
use crate::rule::CostLimits;
use crate::simd::{Isa, LaneAxis, Vector};
use crate::state::StateSchema;

/// What a forecaster requires of its caller.
#[derive(Clone, Copy)]
pub(crate) struct Requirements {
    pub cost_limits: CostLimits,
    /// Whether it reads the gradient of its own prediction's cost.
    pub needs_gradient: bool,
    /// Whether it reads `ScoredPrediction::expert_costs`.
    pub needs_expert_costs: bool,
}

/// The methods that do not run in every round.
pub(crate) trait Forecaster<S: Isa, A: LaneAxis>: Send {
    fn get_requirements(&self) -> Requirements;

    /// Returns the state's length in vectors, given the length of `Round::activations`.
    fn get_state_length(&self, vector_count: usize) -> usize;

    /// Returns how many predictions of ensemble members accompany each prediction. They are passed
    /// back with the outcome, however late that is.
    #[inline(always)]
    fn count_member_predictions(&self) -> usize {
        0
    }

    /// Appends the state's fields in buffer order. `prefix` ends with a dot.
    fn describe_state(&self, prefix: &str, schema: &mut StateSchema<A>);

    /// Completes a state whose fields have their initial values. No expert has joined yet.
    fn initialize_state(&mut self, _state: &mut [Vector<S>]) {}

    /// Adopts `prior`, and gives each expert whose `is_new` is 1 its prior share of the weight.
    fn initialize_experts(
        &mut self,
        state: &mut [Vector<S>],
        prior: &[Vector<S>],
        is_new: &[Vector<S>],
    );

    /// Writes the normalized weights of a round with these activations.
    fn write_weights(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        weights: &mut [Vector<S>],
    );

    /// Returns the bound on the learner's cumulative cost, if a theorem gives one. It is relative to
    /// the best expert, or to expert 0 if `first_expert_bound` bounds that expert's cost.
    fn compute_bound(
        &self,
        _state: &[Vector<S>],
        _first_expert_bound: Option<f64>,
    ) -> Option<Bound> {
        None
    }

    /// Returns the parameters if this is the Aggregating Algorithm.
    fn get_aa_parameters(&self) -> Option<&AaParameters> {
        None
    }

    /// Returns the constant that AA attained in the last round that it predicted or learned.
    fn get_last_c(&self) -> f64 {
        f64::NAN
    }

    fn compute_pseudo_prediction(
        &mut self,
        _state: &[Vector<S>],
        _round: &Round<S, A>,
    ) -> Option<Vec<f64>> {
        None
    }
}

/// The methods that run in every round. They must be `#[inline(always)]`, and are called inside a
/// `kernel!`. A prediction has `Round::get_prediction_length` scalars.
pub(crate) trait RoundKernel<S: Isa, A: LaneAxis>: Forecaster<S, A> + 'static {
    /// Whether `run_block` is compiled for this type. It gains nothing if a round is expensive.
    const HAS_BLOCK_LOOP: bool = true;

    fn predict_round(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        prediction: &mut [f64],
        member_predictions: &mut [f64],
    );

    fn update_state(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
        member_predictions: &[f64],
    );
}

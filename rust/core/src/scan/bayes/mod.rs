//! Scan kernels for Bayes' rule: log loss, the ordinary sum and η = 1.
//!
//! Within eight rounds the weights are only multiplied by probabilities. So each expert needs one
//! logarithm and one exponential per eight rounds, instead of one per round.

mod products;
mod sums;
mod round_lanes;
mod expert_lanes;

pub(super) use expert_lanes::BayesExpertLaneScan;
pub(super) use products::{
    MAX_ACCURATE_PRODUCT, MAX_RELATIVE_NEG_LOG_WEIGHT, MIN_PROBABILITY_FLOOR, rescore_experts,
};
pub(super) use round_lanes::BayesRoundLaneScan;
pub(super) use sums::{ClassIndex, MixtureSums};

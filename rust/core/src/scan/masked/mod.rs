//! The scan of rounds in which some experts are asleep. A sleeping expert accumulates the learner's
//! cost, so each range of rounds depends on the predictions before it, and one thread runs them all.

mod driver;
mod fixed_point;
mod bayes;

pub(super) use bayes::MaskedBayesScan;
pub(super) use driver::MaskedScan;
pub(super) use fixed_point::FixedPointScan;

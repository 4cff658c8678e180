//! The scan of rounds in which all experts are awake. Threads share it by rounds or by experts. The
//! partition depends only on the shape of the input, so the thread count changes no bit.

mod driver;
mod round_partition;
mod expert_partition;

pub(super) use driver::DenseScan;
pub(super) use expert_partition::ExpertPartition;
pub(super) use round_partition::RoundPartition;

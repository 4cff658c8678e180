//! Prediction with expert advice: the Aggregating Algorithm for quasi-sums, and the other rules.
//!
//! Modules are declared in layer order. A module imports only the modules declared before it.

// Errors.
mod error;
// Allocation checks.
mod memory;
// Progress callback and cancellation.
mod progress;
// Fork-safe thread pool.
mod thread_pool;
// Kernel names, with counters and an override for tests.
mod kernel_choice;
// Vectors, lane axes and instruction sets.
mod simd;
// Array views, and their loads and stores.
mod array;
// The linear pool of quantile forecasts.
mod quantiles;
// Generators of quasi-sums.
mod generator;
// Minimax substitution.
mod substitution;
// Losses, and the objective that pairs one with a generator.
mod loss;
// Named state fields, expert status and cost totals.
mod state;
// Loading, combining and scoring the forecasts of one round.
mod round;
// Pseudo-predictions.
mod mixture;
// Weight rules.
mod rule;
// Forecasters, and the sequential kernel's loop over rounds.
mod forecaster;
// The inputs and outputs of many rounds.
mod batch;
// The scan kernel for fixed-rate AA.
mod scan;
// The complete state of a learner, behind a trait without vector types.
mod learner;
// The scheduler, and the stream, batch and grouped drivers.
mod engine;
// Stateless functions on arrays.
pub mod ops;

pub use array::{ArrayView, Dtype};
pub use batch::{Batch, BatchOutputs, Delay};
pub use engine::{
    Engine, GroupedEngine, GroupedOutputs, GroupedTable, IssuedRecord, PendingRounds, RunOptions,
};
pub use error::{Error, Result};
pub use forecaster::{Bound, RuleSpec};
pub use generator::GeneratorSpec;
pub use kernel_choice::{Kernel, force_kernel, take_kernel_counts};
pub use learner::{LearnerShape, LearnerSpec};
pub use loss::LossSpec;
pub use memory::ensure_available;
pub use progress::ProgressReporter;
pub use round::RoundInput;
pub use simd::SimdLevel;
pub use state::{CostTotals, FieldDescription};
pub use substitution::SubstitutionMethod;

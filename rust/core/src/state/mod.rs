//! The mutable state of learners: buffers of vectors whose fields have names.

mod expert_status;
mod fields;
mod schema;
mod totals;

pub(crate) use expert_status::ExpertStatus;
pub(crate) use fields::{Field, FieldSet, NoFields, define_fields, restore_lanes};
pub use schema::FieldDescription;
pub(crate) use schema::{FieldShape, StateSchema};
pub(crate) use totals::CostAccumulator;
pub use totals::CostTotals;

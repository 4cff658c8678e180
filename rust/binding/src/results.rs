//! Results that Python receives as dicts. Their keys are typed in `_native.pyi`.

use numpy::IntoPyArray;
use pyo3::prelude::*;
use quasisum_core::{CostTotals, FieldDescription, LearnerShape};

use crate::arrays::Array;

#[derive(IntoPyObject)]
pub struct Totals<'py> {
    round_count: f64,
    infinite_count: f64,
    learner_cost: f64,
    baseline_cost: f64,
    expert_cost: Array<'py>,
    asleep_count: Array<'py>,
    learner_cost_while_asleep: Array<'py>,
}

impl<'py> Totals<'py> {
    pub fn new(py: Python<'py>, totals: CostTotals) -> Self {
        Self {
            round_count: totals.round_count,
            infinite_count: totals.infinite_count,
            learner_cost: totals.learner_cost,
            baseline_cost: totals.baseline_cost,
            expert_cost: totals.expert_cost.into_pyarray(py),
            asleep_count: totals.asleep_count.into_pyarray(py),
            learner_cost_while_asleep: totals.learner_cost_while_asleep.into_pyarray(py),
        }
    }
}

/// The name, the shape and the initial value.
type Field = (String, Vec<usize>, f64);

#[derive(IntoPyObject)]
pub struct StateDescription {
    level_count: usize,
    level_fields: Vec<Field>,
    total_fields: Vec<Field>,
    record_length: usize,
}

impl StateDescription {
    pub fn new(shape: &LearnerShape, fields: [Vec<FieldDescription>; 2]) -> Self {
        let [level_fields, total_fields] = fields.map(|fields| {
            fields.into_iter().map(|field| (field.name, field.shape, field.initial_value)).collect()
        });
        Self {
            level_count: shape.level_count,
            level_fields,
            total_fields,
            record_length: shape.get_record_length(),
        }
    }
}

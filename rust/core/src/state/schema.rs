//! The names and positions of the fields in a state buffer, and their import and export.

use std::marker::PhantomData;
use std::sync::Arc;

use super::fields::Field;
use crate::simd::{Isa, LANES, LaneAxis, Vector, as_scalars, as_scalars_mut};

/// The variants hold the number of experts.
#[derive(Clone, Copy)]
pub(crate) enum FieldShape {
    PerLearner,
    PerExpert(usize),
    /// Experts × experts, by rows.
    ExpertMatrix(usize),
}

impl FieldShape {
    /// Returns the row count and the column count.
    fn get_dimensions(self) -> (usize, usize) {
        match self {
            Self::PerLearner => (1, 1),
            Self::PerExpert(expert_count) => (1, expert_count),
            Self::ExpertMatrix(expert_count) => (expert_count, expert_count),
        }
    }
}

/// One named array of an exported state.
pub struct FieldDescription {
    pub name: String,
    pub shape: Vec<usize>,
    pub initial_value: f64,
}

struct StateField {
    /// Empty, or ends with a dot.
    prefix: Arc<str>,
    field: Field,
    shape: FieldShape,
    /// In vectors: the index of the first one, and the distance to that of the next experts.
    offset: usize,
    stride: usize,
}

/// Fields are appended in buffer order. An export holds each field's values in turn, in C order.
pub(crate) struct StateSchema<A> {
    fields: Vec<StateField>,
    /// The length of the buffer.
    pub vector_count: usize,
    /// The length of one learner's export.
    pub value_count: usize,
    axis: PhantomData<A>,
}

impl<A: LaneAxis> StateSchema<A> {
    pub fn new() -> Self {
        Self { fields: Vec::new(), vector_count: 0, value_count: 0, axis: PhantomData }
    }

    /// Appends interleaved fields: all of them for one vector of experts, then for the next.
    pub fn add_fields(&mut self, prefix: &str, shape: FieldShape, fields: &[Field]) {
        let (prefix, stride) = (Arc::<str>::from(prefix), fields.len());
        for (offset, &field) in (self.vector_count..).zip(fields) {
            let prefix = Arc::clone(&prefix);
            self.fields.push(StateField { prefix, field, shape, offset, stride });
        }
        let (row_count, column_count) = shape.get_dimensions();
        self.vector_count += stride * row_count * A::count_vectors(column_count);
        self.value_count += stride * row_count * column_count;
    }

    pub fn describe_fields(&self) -> impl Iterator<Item = FieldDescription> {
        self.fields.iter().map(|StateField { prefix, field, shape, .. }| FieldDescription {
            name: format!("{prefix}{}", field.name),
            shape: match *shape {
                FieldShape::PerLearner => vec![],
                FieldShape::PerExpert(expert_count) => vec![expert_count],
                FieldShape::ExpertMatrix(expert_count) => vec![expert_count; 2],
            },
            initial_value: field.initial_value,
        })
    }

    /// Returns the buffer index of the first vector of the first field with this name.
    pub fn find_offset(&self, name: &str) -> Option<usize> {
        self.fields.iter().find(|field| field.field.name == name).map(|field| field.offset)
    }

    /// Returns a buffer in which every field has its initial value.
    pub fn create_state<S: Isa>(&self) -> Vec<Vector<S>> {
        let mut state = vec![Vector::zero(); self.vector_count];
        let scalars = as_scalars_mut(&mut state).as_chunks_mut::<LANES>().0;
        for field in self.fields.iter().filter(|field| field.field.initial_value != 0.0) {
            let (row_count, column_count) = field.shape.get_dimensions();
            let vectors = scalars[field.offset..].iter_mut().step_by(field.stride);
            for lanes in vectors.take(row_count * A::count_vectors(column_count)) {
                *lanes = [field.field.initial_value; LANES];
            }
        }
        state
    }

    /// Writes the `value_count` values of the learner in lane `learner`.
    pub fn export_learner<S: Isa>(&self, state: &[Vector<S>], learner: usize, values: &mut [f64]) {
        let state = as_scalars(state);
        self.visit_values(learner, |index, state_index, _| values[index] = state[state_index]);
    }

    /// The inverse of `export_learner`. Padding lanes get their initial values.
    pub fn import_learner<S: Isa>(&self, state: &mut [Vector<S>], learner: usize, values: &[f64]) {
        let state = as_scalars_mut(state);
        self.visit_values(learner, |index, state_index, padding| {
            state[state_index] = values[index];
            if let Some((lane_count, value)) = padding {
                state[state_index + 1..][..lane_count].fill(value.unwrap_or(values[index]));
            }
        });
    }

    /// Calls `visit(index in the export, index in the buffer's scalars, padding)`. If the value is
    /// the last one of its vector, `padding` holds the number of lanes after it and their initial
    /// value, or `None` if they repeat the value.
    #[inline]
    fn visit_values(
        &self,
        learner: usize,
        mut visit: impl FnMut(usize, usize, Option<(usize, Option<f64>)>),
    ) {
        let mut index = 0;
        for &StateField { field, shape, offset, stride, .. } in &self.fields {
            let (row_count, column_count) = shape.get_dimensions();
            let vector_count = A::count_vectors(column_count);
            let padding_value =
                (!matches!(shape, FieldShape::PerLearner)).then_some(field.initial_value);
            let padding = (vector_count * A::EXPERTS_PER_VECTOR - column_count, padding_value);
            for row in 0..row_count {
                let start = (offset + row * vector_count * stride) * LANES;
                for column in 0..column_count {
                    let has_padding = A::HAS_ONE_LEARNER && column + 1 == column_count;
                    visit(
                        index,
                        start + A::get_scalar_index(column, learner, stride),
                        has_padding.then_some(padding),
                    );
                    index += 1;
                }
            }
        }
    }
}

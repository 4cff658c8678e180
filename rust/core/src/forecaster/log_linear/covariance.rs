//! The inverse curvature P of the logarithmic pool's coefficients, and its Newton step.
//!
//! A round with the gradient g adds g·gᵀ/(2·(1 − q)) to the curvature, where q is the probability
//! given to the outcome. That is the mean of g·gᵀ and the Hessian of "the outcome or another class".
//! It has rank one, so the cost of an update does not grow with the number of classes.

use crate::simd::{Isa, LANES, LaneAxis, Vector, as_scalars, as_scalars_mut};
use crate::state::{Field, FieldShape, StateSchema};

/// The matrix itself is in the state, by rows.
pub(super) struct Covariance<S: Isa> {
    row_count: usize,
    gradients: Vec<Vector<S>>,
    steps: Vec<Vector<S>>,
}

impl<S: Isa> Covariance<S> {
    pub fn new(row_count: usize) -> Self {
        let row = vec![Vector::zero(); row_count.div_ceil(LANES)];
        Self { row_count, gradients: row.clone(), steps: row }
    }

    pub fn get_state_length(&self) -> usize {
        self.row_count * self.steps.len()
    }

    pub fn describe_state<A: LaneAxis>(&self, prefix: &str, schema: &mut StateSchema<A>) {
        let field = Field { name: "covariance", initial_value: 0.0 };
        schema.add_fields(prefix, FieldShape::ExpertMatrix(self.row_count), &[field]);
    }

    /// Does nothing if `index` is outside the matrix.
    pub fn set_variance(&self, matrix: &mut [Vector<S>], index: usize, variance: f64) {
        if index < self.row_count {
            as_scalars_mut(&mut matrix[index * self.steps.len()..])[index] = variance;
        }
    }

    /// Returns the zeroed buffer from which g is read.
    #[inline(always)]
    pub fn reset_gradients(&mut self) -> &mut [f64] {
        for gradient in &mut self.gradients {
            *gradient = Vector::zero();
        }
        as_scalars_mut(&mut self.gradients)
    }

    /// Writes P·g for the first `used_count` rows, and returns gᵀ·P·g.
    #[inline(always)]
    pub fn multiply_gradients(&mut self, matrix: &[Vector<S>], used_count: usize) -> f64 {
        let (stride, length) = (self.steps.len(), used_count.div_ceil(LANES));
        let (products, gradients) = (&mut self.steps[..length], &self.gradients[..length]);
        let mut quadratic_form = Vector::<S>::zero();
        for (column, product) in products.iter_mut().enumerate() {
            // Two accumulators halve the latency.
            let [mut first, mut second] = [Vector::<S>::zero(); 2];
            for (row, &gradient) in as_scalars(gradients)[..used_count].iter().enumerate() {
                (first, second) = (second, matrix[row * stride + column].mul_add(gradient, first));
            }
            *product = first + second;
            quadratic_form = product.mul_add(gradients[column], quadratic_form);
        }
        quadratic_form.sum()
    }

    /// Returns the last P·g that was written.
    #[inline(always)]
    pub fn get_steps(&self) -> &[f64] {
        as_scalars(&self.steps)
    }

    /// Updates the first `used_count` rows of P by the Sherman–Morrison formula, and writes the new
    /// P·g. `complement` is 1 − q, which is positive.
    #[inline(always)]
    pub fn add_curvature(&mut self, matrix: &mut [Vector<S>], used_count: usize, complement: f64) {
        let quadratic_form = self.multiply_gradients(matrix, used_count);
        let (stride, length) = (self.steps.len(), used_count.div_ceil(LANES));
        let products = &mut self.steps[..length];
        // Both factors of the outer product get the same scale, which keeps P exactly symmetric.
        let scale = 1.0 / (2.0 * complement + quadratic_form.max(0.0)).sqrt();
        for product in products.iter_mut() {
            *product *= scale;
        }
        for (row, &factor) in as_scalars(products)[..used_count].iter().enumerate() {
            for (entries, product) in matrix[row * stride..][..length].iter_mut().zip(&*products) {
                *entries = product.mul_add(-factor, *entries);
            }
        }
        for product in products.iter_mut() {
            *product *= 2.0 * complement * scale;
        }
    }
}

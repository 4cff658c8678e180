//! The convex weights that minimize a quadratic model of the blend's cost.
//!
//! With d the forecasts and r the outcome, both less the row's mean forecast, the model is
//! Σ h·(w·d − r)². A sleeping expert has d = 0. Under a kinked loss, h makes the model tangent to
//! the cost at the mean forecast. Expert i's block holds its row count, Σ h·dᵢ·r, and Σ h·dᵢ·dⱼ for
//! j ≤ i.

use super::rows::ScaledRow;
use super::{HEADER_LENGTH, NEGLIGIBLE_COST, REFERENCE_COST, ROW_COUNT};

/// The ridge is at least this fraction of the mean diagonal, which bounds the condition number.
const MIN_RELATIVE_RIDGE: f64 = 1e-4;
/// The fraction of the prior that is added to the weights, for rows in which only experts without
/// weight are awake.
const PRIOR_SHARE: f64 = 1e-9;
const MAX_ITERATIONS_PER_EXPERT: usize = 4;

pub(super) const fn get_block_offset(expert: usize) -> usize {
    HEADER_LENGTH + expert * (expert + 5) / 2
}

/// `centered` is scratch, with one entry per expert.
#[inline]
pub(super) fn add_row(row: &ScaledRow, centered: &mut [f64], sums: &mut [f64]) {
    let awake = row.deviations.iter().filter(|deviation| !deviation.is_nan());
    let (total, count) = awake.fold((0.0, 0.0), |(total, count), x| (total + x, count + 1.0));
    let mean = total / count;
    let residual = row.outcome - mean * row.inverse_scale;
    let curvature = row.compute_curvature(residual);
    sums[REFERENCE_COST] += curvature * residual * residual;
    for (expert, deviation) in row.deviations.iter().enumerate() {
        if deviation.is_nan() {
            centered[expert] = 0.0;
            continue;
        }
        centered[expert] = (deviation - mean) * row.inverse_scale;
        let weighted = curvature * centered[expert];
        let block = &mut sums[get_block_offset(expert)..get_block_offset(expert + 1)];
        block[0] += 1.0;
        block[1] += weighted * residual;
        for (product, other) in block[2..].iter_mut().zip(&*centered) {
            *product += weighted * other;
        }
    }
}

/// Minimizes w·G·w/2 − b·w on the simplex with an active set. Its arrays cover the experts that have
/// been awake, so that the others have no influence.
#[derive(Default)]
pub(super) struct Solver {
    experts: Vec<usize>,
    gram: Vec<f64>,
    linear: Vec<f64>,
    weights: Vec<f64>,
    /// The indices whose weight is not fixed at 0.
    free: Vec<usize>,
    /// The Cholesky factor of G on `free`.
    factor: Vec<f64>,
    /// G⁻¹·b and G⁻¹·1 on `free`.
    solutions: Vec<[f64; 2]>,
}

impl Solver {
    /// `weights` holds the prior on entry.
    pub fn update_weights(&mut self, sums: &[f64], prior_row_count: f64, weights: &mut [f64]) {
        self.experts.clear();
        self.experts.extend((0..weights.len()).filter(|&i| sums[get_block_offset(i)] > 0.0));
        let prior_sum: f64 = self.experts.iter().map(|&expert| weights[expert]).sum();
        self.weights.clear();
        self.weights.extend(self.experts.iter().map(|&expert| weights[expert] / prior_sum));
        self.load_problem(sums, prior_row_count);
        self.minimize_cost();
        for weight in &mut *weights {
            *weight *= PRIOR_SHARE / prior_sum;
        }
        for (&expert, weight) in self.experts.iter().zip(&self.weights) {
            weights[expert] += weight;
        }
    }

    /// Adds a ridge toward the prior, in proportion to the best expert's cost per row.
    fn load_problem(&mut self, sums: &[f64], prior_row_count: f64) {
        let count = self.experts.len();
        self.gram.clear();
        self.linear.clear();
        let (mut trace, mut min_cost) = (0.0, sums[REFERENCE_COST]);
        for &i in &self.experts {
            let get_product = |j: usize| sums[get_block_offset(i.max(j)) + 2 + i.min(j)];
            let linear = sums[get_block_offset(i) + 1];
            self.gram.extend(self.experts.iter().map(|&j| get_product(j)));
            self.linear.push(linear);
            trace += get_product(i);
            min_cost = min_cost.min(sums[REFERENCE_COST] - 2.0 * linear + get_product(i));
        }
        let ridge = prior_row_count * min_cost.max(0.0) / sums[ROW_COUNT]
            + MIN_RELATIVE_RIDGE * trace / count as f64
            + NEGLIGIBLE_COST * sums[ROW_COUNT];
        for index in 0..count {
            self.gram[index * (count + 1)] += ridge;
            self.linear[index] += ridge * self.weights[index];
        }
    }

    fn minimize_cost(&mut self) {
        let count = self.experts.len();
        self.free.clear();
        self.free.extend(0..count);
        for _ in 0..MAX_ITERATIONS_PER_EXPERT * count {
            let multiplier = self.solve_free_weights();
            let get_target = |[solution, ones]: &[f64; 2]| solution + multiplier * ones;
            // Move toward the solution on `free` until a weight reaches 0.
            let (mut fraction, mut blocking) = (1.0, None);
            for (position, (&index, solution)) in self.free.iter().zip(&self.solutions).enumerate()
            {
                let (weight, target) = (self.weights[index], get_target(solution));
                if target < 0.0 && weight <= fraction * (weight - target) {
                    (fraction, blocking) = (weight / (weight - target), Some(position));
                }
            }
            for (&index, solution) in self.free.iter().zip(&self.solutions) {
                let weight = &mut self.weights[index];
                *weight = (*weight + fraction * (get_target(solution) - *weight)).max(0.0);
            }
            if let Some(position) = blocking {
                self.weights[self.free.remove(position)] = 0.0;
            } else if let Some(index) = self.find_descent_index(multiplier) {
                self.free.push(index);
            } else {
                return;
            }
        }
    }

    /// Returns the fixed index along which the cost falls fastest, if it falls along any.
    fn find_descent_index(&self, multiplier: f64) -> Option<usize> {
        let count = self.experts.len();
        let compute_slope = |index: usize| {
            let products = self.gram[index * count..].iter().zip(&self.weights);
            products.map(|(g, w)| g * w).sum::<f64>() - self.linear[index] - multiplier
        };
        let fixed = (0..count).filter(|index| !self.free.contains(index));
        let (index, slope) = fixed
            .map(|index| (index, compute_slope(index)))
            .min_by(|(_, a), (_, b)| a.total_cmp(b))?;
        (slope < 0.0).then_some(index)
    }

    /// Fills `solutions`, and returns the λ for which G⁻¹·(b + λ·1) sums to 1.
    fn solve_free_weights(&mut self) -> f64 {
        let Self { gram, linear, free, factor, solutions, .. } = self;
        let (count, size) = (linear.len(), free.len());
        factor.resize(size * size, 0.0);
        solutions.clear();
        for i in 0..size {
            for j in 0..=i {
                let products = (0..j).map(|k| factor[i * size + k] * factor[j * size + k]);
                let entry = gram[free[i] * count + free[j]] - products.sum::<f64>();
                // The diagonal holds reciprocals.
                factor[i * size + j] =
                    if i == j { entry.sqrt().recip() } else { entry * factor[j * size + j] };
            }
            let mut solution = [linear[free[i]], 1.0];
            for (entry, known) in factor[i * size..].iter().zip(&*solutions) {
                solution = [0, 1].map(|side| solution[side] - entry * known[side]);
            }
            solutions.push(solution.map(|value| value * factor[i * size + i]));
        }
        let mut totals = [0.0; 2];
        for i in (0..size).rev() {
            for side in 0..2 {
                let products = (i + 1..size).map(|k| factor[k * size + i] * solutions[k][side]);
                solutions[i][side] =
                    (solutions[i][side] - products.sum::<f64>()) * factor[i * size + i];
                totals[side] += solutions[i][side];
            }
        }
        (1.0 - totals[0]) / totals[1]
    }
}

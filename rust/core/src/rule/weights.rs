//! The forms of weights that several rules share.

use super::Feedback;
use crate::simd::{ExpertSum, Isa, LaneAxis, Mask, Vector, kernel};
use crate::state::FieldSet;

/// Exponential weights are shifted if their sum leaves this range.
const MIN_EXP_WEIGHT_SUM: f64 = 1e-100;
const MAX_EXP_WEIGHT_SUM: f64 = 1e100;

/// Vectors of experts that are updated before their weights are computed, while they are cached.
/// One loop for both would be too long a dependency chain for the CPU to overlap.
const UPDATE_TILE_VECTORS: usize = 32;

/// Writes `compute_weight(vector_index, old_weight)` and returns the sum.
#[inline(always)]
pub(super) fn write_weights<S: Isa, A: LaneAxis>(
    weights: &mut [Vector<S>],
    mut compute_weight: impl FnMut(usize, Vector<S>) -> Vector<S>,
) -> Vector<S> {
    let mut sum = ExpertSum::<S, A>::new();
    for (index, weight) in weights.iter_mut().enumerate() {
        *weight = compute_weight(index, *weight);
        sum.add(index, *weight);
    }
    sum.reduce()
}

/// Gives the prior to each learner whose `weight_sum` is zero, and returns the new sum.
#[inline(always)]
pub(super) fn replace_zero_weights<S: Isa, A: LaneAxis>(
    experts: &[impl FieldSet<S>],
    weights: &mut [Vector<S>],
    weight_sum: Vector<S>,
) -> Vector<S> {
    let has_weight = weight_sum.gt(0.0);
    if has_weight.all() {
        return weight_sum;
    }
    write_weights::<S, A>(
        weights,
        #[inline(always)]
        |index, weight| has_weight.select(weight, experts[index].as_vectors()[0]),
    )
}

/// Returns `factor · exp(exponent)`, with the exponential kept finite.
#[inline(always)]
pub(super) fn compute_exponential_weight<S: Isa>(
    factor: Vector<S>,
    exponent: Vector<S>,
) -> Vector<S> {
    factor * exponent.min(700.0).exp_bounded()
}

/// The fields of an expert whose weight is `factor · exp(exponent)`.
pub(super) trait ExponentialExpert<S: Isa>: FieldSet<S> {
    fn get_factor(&self) -> Vector<S>;

    fn get_exponent(&self) -> Vector<S>;

    #[inline(always)]
    fn compute_weight(&self) -> Vector<S> {
        compute_exponential_weight(self.get_factor(), self.get_exponent())
    }
}

/// Writes exponential weights and returns their sum.
#[inline(always)]
pub(super) fn write_exponential_weights<S: Isa, A: LaneAxis>(
    experts: &[impl ExponentialExpert<S>],
    weights: &mut [Vector<S>],
) -> Vector<S> {
    let weight_sum = write_weights::<S, A>(
        weights,
        #[inline(always)]
        |index, _| experts[index].compute_weight(),
    );
    keep_sum_in_range::<S, A>(experts, weights, weight_sum)
}

/// Calls `update(expert, regret, retention_factor)` for all experts, and then does what
/// `write_exponential_weights` does.
#[inline(always)]
pub(super) fn update_exponential_weights<S: Isa, A: LaneAxis, E: ExponentialExpert<S>>(
    experts: &mut [E],
    weights: &mut [Vector<S>],
    feedback: &Feedback<S, A>,
    mut update: impl FnMut(&mut E, Vector<S>, Vector<S>),
) -> Vector<S> {
    let (mut sum, mut first_index) = (ExpertSum::<S, A>::new(), 0);
    while first_index < weights.len() {
        let end_index = weights.len().min(first_index + UPDATE_TILE_VECTORS);
        feedback.visit_regrets_from(
            first_index,
            UPDATE_TILE_VECTORS,
            #[inline(always)]
            |index, regret, retention| update(&mut experts[index], regret, retention),
        );
        for index in first_index..end_index {
            weights[index] = experts[index].compute_weight();
            sum.add(index, weights[index]);
        }
        first_index = end_index;
    }
    keep_sum_in_range::<S, A>(experts, weights, sum.reduce())
}

/// Finding the largest exponent first would lengthen the critical path of every round, so it is
/// subtracted only after the sum has left its range.
#[inline(always)]
fn keep_sum_in_range<S: Isa, A: LaneAxis>(
    experts: &[impl ExponentialExpert<S>],
    weights: &mut [Vector<S>],
    weight_sum: Vector<S>,
) -> Vector<S> {
    let is_in_range = weight_sum.ge(MIN_EXP_WEIGHT_SUM) & weight_sum.lt(MAX_EXP_WEIGHT_SUM);
    if is_in_range.all() {
        return weight_sum;
    }
    shift_exponents::<S, A>(
        weights,
        &!is_in_range,
        #[inline(always)]
        |index| (experts[index].get_factor(), experts[index].get_exponent()),
    )
}

/// For the learners in `needs_shift`, writes exponential weights relative to the largest exponent.
/// `get_terms(vector_index)` returns the factor and the exponent. Returns the sum.
#[cold]
#[inline(never)]
pub(super) fn shift_exponents<S: Isa, A: LaneAxis>(
    weights: &mut [Vector<S>],
    needs_shift: &Mask<S>,
    get_terms: impl Fn(usize) -> (Vector<S>, Vector<S>),
) -> Vector<S> {
    kernel!({
        let mut max_exponent = Vector::splat(f64::MIN);
        for index in 0..weights.len() {
            let (factor, exponent) = get_terms(index);
            max_exponent = factor.gt(0.0).select(max_exponent.max(exponent), max_exponent);
        }
        let shift = A::reduce_max(max_exponent);
        write_weights::<S, A>(
            weights,
            #[inline(always)]
            |index, weight| {
                let (factor, exponent) = get_terms(index);
                needs_shift.select(compute_exponential_weight(factor, exponent - shift), weight)
            },
        )
    })
}

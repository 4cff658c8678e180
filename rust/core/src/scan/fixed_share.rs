//! Log weights under fixed share, for the kernel with rounds in the lanes.
//!
//! They are not prefix sums, but they still do not depend on the predictions. So only the rule's
//! update runs one round at a time, between two transposes.

use std::marker::PhantomData;

use super::config::{RoundRange, ScanConfig};
use super::round_lanes::ScoredBlock;
use super::target::HedgeAverage;
use crate::array::Prefetcher;
use crate::rule::{Feedback, Hedge, WeightRule};
use crate::simd::{
    ExpertLanes, Isa, LANES, Mask, Vector, as_narrow_mut, ensure_length, kernel, transpose,
    unrolled,
};

/// Updates `average` with the costs in `block`, and replaces the block's prefix costs by complete
/// negative log weights. `activations` is 1 for each expert and 0 in the padding lanes.
#[inline(never)]
pub(super) fn compute_fixed_share_log_weights<S: Isa, W: Isa>(
    config: &ScanConfig<W>,
    rounds: RoundRange,
    block: &mut ScoredBlock<W>,
    average: &mut [Vector<S>],
    activations: &[Vector<S>],
    scratch: &mut Vec<Vector<S>>,
) {
    kernel!({
        let vector_count = activations.len();
        let costs = ensure_length(&mut block.costs, vector_count * LANES);
        let output = as_narrow_mut(ensure_length(&mut block.prefix_costs, vector_count * LANES));
        // Shapes (rounds, vectors) and (vectors, rounds).
        let (cost_rows, neg_log_weights) =
            ensure_length(scratch, 2 * LANES * vector_count).split_at_mut(LANES * vector_count);
        for subvector_index in 0..rounds.count.div_ceil(LANES) {
            for (index, (costs, activation)) in
                costs.as_chunks::<LANES>().0.iter().zip(activations).enumerate()
            {
                let mut square = [Vector::zero(); LANES];
                for (row, cost) in square.iter_mut().zip(costs) {
                    *row = Vector::new(cost.get_subvector(subvector_index).lanes());
                }
                for (lane, &row) in transpose(square).iter().enumerate() {
                    cost_rows[lane * vector_count + index] = activation.gt(0.0).select(row, 0.0);
                }
            }
            let RoundRange { first, count } = rounds.get_subvector_rounds(subvector_index);
            unrolled!(vector_count, [1, 2], {
                let view = HedgeAverage::view_state_mut(average, vector_count);
                let (mut learner, mut weight_sum) = (*view.learner, view.header.weight_sum);
                // The constant fields let the compiler drop the code for a self-tuned rate.
                let rule = Hedge {
                    learning_rate: Some(config.eta),
                    uses_mean_cost: false,
                    ..*config.rule
                };
                for lane in 0..LANES {
                    for (index, expert) in view.experts.iter().enumerate() {
                        neg_log_weights[index * LANES + lane] =
                            learner.compute_neg_log_weight(expert);
                    }
                    if lane >= count || config.get_due_outcome(first + lane).1.is_nan() {
                        continue;
                    }
                    let feedback = Feedback::<S, ExpertLanes> {
                        costs: &cost_rows[lane * vector_count..][..vector_count],
                        // All experts are awake, so the learner's cost has no effect.
                        learner_cost: Vector::zero(),
                        cost_scale: Vector::splat(1.0),
                        cost_tolerance: Vector::zero(),
                        activations: &activations[..vector_count],
                        all_awake: true,
                        uses_gradient: false,
                        forgetting_rate: 0.0,
                        weight_sum,
                        ln_expert_count: view.header.ln_expert_count,
                        may_have_infinite_cost: Mask::splat(false),
                        prefetcher: Prefetcher::IDLE,
                        axis: PhantomData,
                    };
                    weight_sum =
                        rule.update_weights(&mut learner, view.experts, view.weights, &feedback);
                }
                (*view.learner, view.header.weight_sum) = (learner, weight_sum);
            });
            for (index, &square) in neg_log_weights.as_chunks().0.iter().enumerate() {
                for (expert, row) in (index * LANES..).zip(transpose(square)) {
                    output[expert * W::SUBVECTOR_COUNT + subvector_index] =
                        Vector::new(row.lanes());
                }
            }
        }
    });
}

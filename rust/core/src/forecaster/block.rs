//! The sequential kernel's inner loop: consecutive rounds of point forecasts under the plain sum and
//! a fixed delay, with the forecaster inlined.
//!
//! It returns the same bits as one call per round. It stops at the first round that needs more than
//! the formulas: invalid input, a missing outcome, a cost above `MAX_COST`, no awake expert, or a new expert.

use std::ops::Range;

use super::RoundKernel;
use crate::array::{ArrayView, StreamPrefetcher};
use crate::loss::{MAX_COST, Objective, PointLoss};
use crate::round::{MinibatchPosition, Round, RoundBuffer, RoundInput, ScoredPrediction};
use crate::simd::{Isa, LANES, LaneAxis, Mask, Vector, ensure_length, kernel, unrolled};
use crate::state::{CostAccumulator, ExpertStatus};

/// How far ahead forecasts are prefetched, in scalars.
const PREFETCH_DISTANCE: usize = 512;

/// Each round is predicted, and then the round `delay` before it is learned. Every array has one
/// entry per learner wherever one learner has a scalar.
pub(crate) struct Block<'a> {
    pub forecasts: &'a ArrayView<'a>,
    pub awake: Option<&'a ArrayView<'a>>,
    /// The rounds that remain. The loop advances the start, which is at least `delay`.
    pub rounds: Range<usize>,
    pub delay: usize,
    /// The round of the first row in the following arrays, which is at most `rounds.start - delay`.
    pub first_round: usize,
    /// Within the loss's domain, or NaN.
    pub outcomes: &'a [f64],
    pub predictions: &'a mut [f64],
    pub member_predictions: &'a mut [f64],
    pub losses: &'a mut [f64],
    /// One bit per lane whose results are used. The other lanes hold valid input and any state.
    pub used_lanes: u64,
    /// The input of later blocks. Under `LearnerLanes` it advances once per round.
    pub prefetcher: &'a mut StreamPrefetcher,
}

pub(crate) struct BlockState<'a, S: Isa, A> {
    pub objective: &'a Objective<S>,
    pub state: &'a mut [Vector<S>],
    pub status: &'a mut ExpertStatus<S, A>,
    pub totals: &'a mut CostAccumulator<S, A>,
    /// Must be allocated.
    pub buffer: &'a mut RoundBuffer<S, A>,
    pub expert_costs: &'a mut Vec<Vector<S>>,
    pub needs_expert_costs: bool,
}

#[inline(always)]
pub(super) fn run_block<S: Isa, A: LaneAxis, F: RoundKernel<S, A>>(
    forecaster: &mut F,
    state: &mut BlockState<S, A>,
    block: &mut Block,
) {
    kernel!({
        let Some(point_loss) = &state.objective.point_loss else { return };
        let vector_count = state.buffer.activations.len();
        if A::HAS_ONE_LEARNER {
            unrolled!(vector_count, [1], {
                run_rounds(forecaster, state, block, point_loss, vector_count);
            });
        } else {
            run_rounds(forecaster, state, block, point_loss, vector_count);
        }
    });
}

#[inline(always)]
fn run_rounds<S: Isa, A: LaneAxis, F: RoundKernel<S, A>>(
    forecaster: &mut F,
    state: &mut BlockState<S, A>,
    block: &mut Block,
    point_loss: &PointLoss<S>,
    vector_count: usize,
) {
    let BlockState { objective, needs_expert_costs, .. } = *state;
    let Block { forecasts, awake, delay, first_round, outcomes, .. } = *block;
    let (status, totals, buffer) = (&mut *state.status, &mut *state.totals, &mut *state.buffer);
    let costs = ensure_length(state.expert_costs, vector_count);
    let state = &mut state.state[..forecaster.get_state_length(vector_count)];
    let (predictions, member_predictions, losses) =
        (&mut *block.predictions, &mut *block.member_predictions, &mut *block.losses);
    let (length, is_used) = (
        A::LEARNER_COUNT,
        if A::HAS_ONE_LEARNER { Mask::splat(true) } else { Mask::from_bits(block.used_lanes) },
    );
    let member_length = length * forecaster.count_member_predictions();
    let prefetch_lead = 1 + PREFETCH_DISTANCE / (vector_count * LANES);
    let Range { start: mut round_index, end } = block.rounds;
    while round_index < end {
        let (row, learned_row) = (round_index - first_round, round_index - first_round - delay);
        if !load_regular_round(
            buffer,
            status,
            RoundInput { forecasts, awake, round: round_index },
            vector_count,
            is_used,
        ) {
            break;
        }
        let round = buffer.as_plain_point_round(objective, point_loss, vector_count);
        let mut lanes = [0.0; LANES];
        forecaster.predict_round(
            state,
            &round,
            &mut lanes[..length],
            &mut member_predictions[row * member_length..][..member_length],
        );
        // Without a delay, the prediction stays in a register.
        let mut prediction = A::load_entry(&lanes, 0);
        A::store_entry(predictions, row, prediction);
        if delay > 0 {
            if !load_regular_round(
                buffer,
                status,
                RoundInput { forecasts, awake, round: round_index - delay },
                vector_count,
                is_used,
            ) {
                break;
            }
            prediction = A::load_entry(predictions, learned_row);
        }
        let mut round = buffer.as_plain_point_round(objective, point_loss, vector_count);
        round.prefetcher = forecasts.create_prefetcher([round_index + prefetch_lead, 0, 0]);
        if !A::HAS_ONE_LEARNER {
            block.prefetcher.prefetch_step();
        }
        let outcome = A::load_entry(outcomes, learned_row);
        let score = round.score_points(point_loss, prediction, outcome);
        if !(!is_used
            | (score.cost.lt(MAX_COST)
                & round.compute_max_point_loss(point_loss, outcome).lt(MAX_COST)))
        .all()
        {
            break;
        }
        add_expert_costs(
            &round,
            point_loss,
            outcome,
            score.cost,
            totals,
            costs,
            needs_expert_costs,
        );
        totals.add_learner_cost(
            1.0.into(),
            score.cost,
            point_loss.compute_loss(round.compute_point_baseline(), outcome),
        );
        status.mark_seen(Some(round.activations), 1.0, Mask::splat(true));
        let scored = ScoredPrediction {
            outcome,
            expert_costs: costs,
            cost: score.cost,
            prediction,
            gradient: score.gradient,
            source: None,
            may_have_infinite_cost: Mask::splat(false),
            is_current: delay == 0,
            minibatch_position: MinibatchPosition::Only,
        };
        forecaster.update_state(
            state,
            &round,
            &scored,
            &member_predictions[learned_row * member_length..][..member_length],
        );
        A::store_entry(losses, learned_row, score.loss);
        round_index += 1;
    }
    block.rounds.start = round_index;
}

/// Loads a round, and returns whether it is valid and has awake experts, all of which have joined.
#[inline(always)]
fn load_regular_round<S: Isa, A: LaneAxis>(
    buffer: &mut RoundBuffer<S, A>,
    status: &ExpertStatus<S, A>,
    input: RoundInput,
    vector_count: usize,
    is_used: Mask<S>,
) -> bool {
    buffer.load_points(input, vector_count)
        && (buffer.all_awake || !(is_used & buffer.stats.activation_sum.eq(0.0)).any())
        && (status.all_seen
            || !(is_used & status.find_new_experts(Some(&buffer.activations))).any())
}

/// Adds the experts' costs to `totals`. They are also written to `costs` if those are needed.
#[inline(always)]
fn add_expert_costs<S: Isa, A: LaneAxis>(
    round: &Round<S, A>,
    point_loss: &PointLoss<S>,
    outcome: Vector<S>,
    learner_cost: Vector<S>,
    totals: &mut CostAccumulator<S, A>,
    costs: &mut [Vector<S>],
    needs_costs: bool,
) {
    if round.all_awake {
        let cumulative_costs = &mut totals.get_expert_costs()[..costs.len()];
        point_loss.visit_losses(
            round.forecasts,
            outcome,
            #[inline(always)]
            |index, loss| {
                cumulative_costs[index] += loss;
                if needs_costs {
                    costs[index] = loss;
                }
            },
        );
    } else {
        point_loss.visit_losses(
            round.forecasts,
            outcome,
            #[inline(always)]
            |index, loss| {
                costs[index] = round.activations[index].gt(0.0).select(loss, 0.0);
            },
        );
        totals.add_masked_costs(costs, round.activations, learner_cost, Mask::splat(true));
    }
}

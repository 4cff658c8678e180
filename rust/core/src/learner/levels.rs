//! The steps of a round when each quantile level has its own weights.
//!
//! Each weight set holds `A::LEARNER_COUNT` consecutive levels. The padding lanes of the last set
//! repeat a level, and never reach a result.

use super::weight_set::WeightSet;
use super::{Observation, TotalsToUpdate};
use crate::array::ArrayView;
use crate::error::Result;
use crate::round::RoundInput;
use crate::simd::{
    ExpertSum, Isa, LANES, LaneAxis, Mask, Vector, as_scalars, ensure_length, kernel,
};
use crate::state::CostAccumulator;

pub(super) struct LevelScratch<S: Isa> {
    /// One expert's levels, and then the input of all sets, with shape (sets, experts).
    expert_levels: Vec<Vector<S>>,
    forecasts: Vec<Vector<S>>,
    awake: Vec<Vector<S>>,
    /// One set's member predictions, with shape (members, lanes).
    member_predictions: Vec<f64>,
    costs: Vec<Vector<S>>,
    activations: Vec<Vector<S>>,
}

impl<S: Isa> LevelScratch<S> {
    pub fn new() -> Self {
        let [expert_levels, forecasts, awake, costs, activations] = [const { Vec::new() }; 5];
        Self { expert_levels, forecasts, awake, member_predictions: Vec::new(), costs, activations }
    }

    /// Returns whether the round is valid.
    #[inline(never)]
    pub fn load_round<A: LaneAxis>(
        &mut self,
        sets: &mut [WeightSet<S, A>],
        input: RoundInput,
    ) -> Result<bool> {
        kernel!({
            let expert_count = input.forecasts.shape[1];
            if !A::HAS_ONE_LEARNER {
                self.arrange_lanes(input, sets.len());
            }
            let shape = [sets.len(), expert_count * LANES, 1];
            let lane_forecasts = ArrayView::from_slice(as_scalars(&self.forecasts), shape);
            let lane_awake = ArrayView {
                strides: [0, 8, 8],
                ..ArrayView::from_slice(as_scalars(&self.awake), shape)
            };
            for (index, set) in sets.iter_mut().enumerate() {
                let input = if A::HAS_ONE_LEARNER {
                    RoundInput { forecasts: &input.forecasts.slice_entries(index, 1), ..input }
                } else {
                    RoundInput {
                        forecasts: &lane_forecasts,
                        awake: input.awake.and(Some(&lane_awake)),
                        round: index,
                    }
                };
                if !set.buffer.load_round(&set.objective, input)? {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }

    #[inline(always)]
    fn arrange_lanes(&mut self, input: RoundInput, set_count: usize) {
        let (expert_count, experts) =
            (input.forecasts.shape[1], input.forecasts.view_round(input.round));
        let (levels, forecasts) = (
            ensure_length(&mut self.expert_levels, set_count),
            ensure_length(&mut self.forecasts, set_count * expert_count),
        );
        for expert in 0..expert_count {
            experts.load_experts(expert, 0, levels);
            for (set_index, &level) in levels.iter().enumerate() {
                forecasts[set_index * expert_count + expert] = level;
            }
        }
        if let Some(awake) = input.awake {
            for (expert, activation) in
                ensure_length(&mut self.awake, expert_count).iter_mut().enumerate()
            {
                *activation = awake.get([input.round, expert, 0]).into();
            }
        }
    }

    /// `member_predictions` has shape (levels, members).
    #[inline(never)]
    pub fn predict_round<A: LaneAxis>(
        &mut self,
        sets: &mut [WeightSet<S, A>],
        prediction: &mut [f64],
        member_predictions: &mut [f64],
    ) {
        let (member_count, lane_count) =
            (member_predictions.len() / prediction.len(), A::LEARNER_COUNT);
        self.member_predictions.resize(member_count * lane_count, 0.0);
        for (set_index, (set, levels)) in
            sets.iter_mut().zip(prediction.chunks_mut(lane_count)).enumerate()
        {
            let mut lanes = [0.0; LANES];
            set.predict_round(&mut lanes[..lane_count], &mut self.member_predictions);
            for (lane, level) in levels.iter_mut().enumerate() {
                *level = lanes[lane];
                let members = &mut member_predictions
                    [(set_index * lane_count + lane) * member_count..][..member_count];
                for (member, entry) in members.iter_mut().enumerate() {
                    *entry = self.member_predictions[member * lane_count + lane];
                }
            }
        }
    }

    /// Returns the loss, which is the mean over the levels.
    #[inline(never)]
    pub fn learn_round<A: LaneAxis>(
        &mut self,
        sets: &mut [WeightSet<S, A>],
        totals: &mut CostAccumulator<S, A>,
        observation: &Observation,
    ) -> Result<f64> {
        kernel!({
            let Observation { prediction, member_predictions, .. } = *observation;
            let (level_count, lane_count) = (prediction.len(), A::LEARNER_COUNT);
            let (outcome, member_count) =
                (Vector::splat(observation.outcomes[0]), member_predictions.len() / level_count);
            let get_level = |set_index: usize, lane: usize| {
                (set_index * lane_count + lane).min(level_count - 1)
            };
            for (set_index, set) in sets.iter_mut().enumerate() {
                let mut padded = [prediction[level_count - 1]; LANES];
                let mut lanes = &prediction[set_index * lane_count..];
                if lanes.len() < lane_count {
                    padded[..lanes.len()].copy_from_slice(lanes);
                    lanes = &padded;
                }
                set.score_round(outcome, &lanes[..lane_count], Mask::splat(true))?;
            }
            self.member_predictions.resize(member_count * lane_count, 0.0);
            for (set_index, set) in sets.iter_mut().enumerate() {
                for (index, entry) in self.member_predictions.iter_mut().enumerate() {
                    *entry = member_predictions[get_level(set_index, index % lane_count)
                        * member_count
                        + index / lane_count];
                }
                set.update_state(&self.member_predictions, observation, Mask::splat(true));
            }
            let mut losses = [
                average_levels(
                    sets,
                    level_count,
                    #[inline(always)]
                    |set| set.scores.learner.loss,
                ),
                average_levels(
                    sets,
                    level_count,
                    #[inline(always)]
                    |set| set.scores.baseline_loss,
                ),
            ];
            let loss = losses[0].first();
            if observation.totals == TotalsToUpdate::All {
                self.average_expert_losses(sets, level_count, outcome);
                let Self { costs, activations, .. } = self;
                if sets[0].objective.has_nonlinear_generator {
                    sets[0].objective.generator.apply(&mut losses);
                    sets[0].objective.generator.apply(costs);
                }
                totals.add_learner_cost(1.0.into(), losses[0], losses[1]);
                if sets.iter().all(|set| set.buffer.all_awake) {
                    totals.add_expert_costs(costs);
                } else {
                    totals.add_masked_costs(costs, activations, losses[0], Mask::splat(true));
                }
            }
            Ok(loss)
        })
    }

    /// Writes `costs` and `activations`. An expert counts only if it is awake at every level.
    #[inline(always)]
    fn average_expert_losses<A: LaneAxis>(
        &mut self,
        sets: &[WeightSet<S, A>],
        level_count: usize,
        outcome: Vector<S>,
    ) {
        let vector_count = sets[0].buffer.activations.len();
        let pairs = ensure_length(&mut self.costs, vector_count)
            .iter_mut()
            .zip(ensure_length(&mut self.activations, vector_count));
        let has_nonlinear_generator = sets[0].objective.has_nonlinear_generator;
        let all_awake = sets.iter().all(|set| set.buffer.all_awake);
        for (index, (cost, activation)) in pairs.enumerate() {
            *activation = sets[0].buffer.activations[index];
            if !all_awake {
                for set in sets {
                    *activation = activation.min(set.buffer.activations[index]);
                }
                *activation = A::Transposed::reduce_min(*activation);
            }
            let loss = average_levels(
                sets,
                level_count,
                #[inline(always)]
                |set| match &set.objective.point_loss {
                    Some(point_loss) if has_nonlinear_generator => {
                        point_loss.compute_loss(set.buffer.forecasts[index], outcome)
                    }
                    _ => set.scores.expert_costs[index],
                },
            );
            *cost = activation.gt(0.0).select(loss, 0.0);
        }
    }
}

/// Returns the mean of a value over the levels. Both lane axes add in the same order.
#[inline(always)]
fn average_levels<S: Isa, A: LaneAxis>(
    sets: &[WeightSet<S, A>],
    level_count: usize,
    get_value: impl Fn(&WeightSet<S, A>) -> Vector<S>,
) -> Vector<S> {
    let mut sum = ExpertSum::<S, A::Transposed>::new();
    for (index, set) in sets.iter().enumerate() {
        let is_level = if index + 1 == sets.len() {
            A::Transposed::get_valid_lanes(level_count)
        } else {
            Mask::splat(true)
        };
        sum.add(index, is_level.select(get_value(set), 0.0));
    }
    sum.reduce() * (1.0 / level_count as f64)
}

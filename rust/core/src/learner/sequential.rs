//! The implementation of `Learner`, for one instruction set and lane axis.

use std::any::Any;
use std::sync::Arc;

use super::levels::LevelScratch;
use super::weight_set::WeightSet;
use super::{ExpertSelection, Learner, LearnerShape, LearnerSpec, Observation, TotalsToUpdate};
use crate::batch::{Batch, BatchOutputs};
use crate::error::{Error, Result};
use crate::forecaster::{Block, BlockState, Bound, Forecaster};
use crate::kernel_choice::Kernel;
use crate::loss::{ForecastKind, Objective};
use crate::memory::ensure_available;
use crate::progress::ProgressReporter;
use crate::round::{RoundInput, find_input_error};
use crate::scan::{ScanTarget, Scanner};
use crate::simd::{
    ExpertLanes, Isa, LANES, LaneAxis, Mask, Vector, as_scalars, ensure_length, kernel,
};
use crate::state::{CostAccumulator, CostTotals, ExpertStatus, FieldDescription, StateSchema};

/// The rules rely on the leader's prior to keep their sums from underflowing.
const MIN_POSITIVE_PRIOR: f64 = 1e-270;

const MAX_PREFETCHED_VECTORS: usize = 64;

type SetState<S, A> = (Vec<Vector<S>>, ExpertStatus<S, A>);

/// What `begin_batch` sets aside.
struct BatchTransaction<S: Isa, A> {
    earlier_totals: CostAccumulator<S, A>,
    /// One per weight set, or none if the batch cannot be rolled back.
    earlier_states: Vec<SetState<S, A>>,
    scanner: Option<Scanner<S>>,
}

pub(super) struct SequentialLearner<S: Isa, A> {
    shape: LearnerShape,
    sets: Vec<WeightSet<S, A>>,
    /// With several levels, all lanes are equal under `LearnerLanes`.
    totals: CostAccumulator<S, A>,
    status_schema: StateSchema<A>,
    forecaster_schema: StateSchema<A>,
    totals_schema: StateSchema<A>,
    transaction: Option<BatchTransaction<S, A>>,
    level_scratch: LevelScratch<S>,
    weight_scratch: Vec<Vector<S>>,
}

impl<S: Isa, A: LaneAxis> SequentialLearner<S, A> {
    pub fn new(spec: &LearnerSpec, prior: &[f64]) -> Result<Self> {
        let (expert_count, level_count) = (prior.len(), spec.losses.len());
        ensure_available(4 * size_of_val(prior) * level_count)?;
        let raise_prior =
            |&prior: &f64| if prior > 0.0 { prior.max(MIN_POSITIVE_PRIOR) } else { 0.0 };
        let prior: Arc<[Vector<S>]> = A::spread_experts(prior.iter().map(raise_prior)).into();
        let first_objective =
            Objective::new(&spec.losses[0], &spec.generator, spec.forecast_width / level_count)?;
        let build_set = |losses| {
            let objective = first_objective.with_lane_losses(losses)?;
            WeightSet::new(
                objective,
                &spec.rule,
                Arc::clone(&prior),
                expert_count,
                spec.warmup_round_count,
            )
        };
        let mut sets =
            spec.losses.chunks(A::LEARNER_COUNT).map(build_set).collect::<Result<Vec<_>>>()?;
        let mut forecaster_schema = StateSchema::new();
        sets[0].forecaster.describe_state("forecaster.", &mut forecaster_schema);
        // A batch copies the state, and a round needs about as much scratch.
        ensure_available(3 * sets.len() * forecaster_schema.vector_count * size_of::<Vector<S>>())?;
        for set in &mut sets {
            set.initialize_state(forecaster_schema.create_state());
        }
        let status_schema = ExpertStatus::<S, A>::build_schema(expert_count);
        let totals_schema = CostAccumulator::<S, A>::build_schema(expert_count);
        let WeightSet { objective, forecaster, .. } = &sets[0];
        let weight_state_length =
            level_count * (status_schema.value_count + forecaster_schema.value_count);
        let is_plain_point_loss =
            objective.kind == ForecastKind::Point && !objective.has_nonlinear_generator;
        let shape = LearnerShape {
            expert_count,
            forecast_width: spec.forecast_width,
            level_count,
            member_prediction_length: spec.forecast_width * forecaster.count_member_predictions(),
            state_length: weight_state_length + totals_schema.value_count,
            weight_state_length,
            has_c: forecaster.get_aa_parameters().is_some(),
            group_count: if level_count == 1 { A::LEARNER_COUNT } else { 1 },
            has_block_loop: forecaster.has_block_loop && level_count == 1 && is_plain_point_loss,
            outcome_domain: objective.domain,
            kernel: if A::HAS_ONE_LEARNER { Kernel::ExpertLanes } else { Kernel::LearnerLanes },
        };
        Ok(Self {
            shape,
            sets,
            totals: CostAccumulator::new(expert_count),
            status_schema,
            forecaster_schema,
            totals_schema,
            transaction: None,
            level_scratch: LevelScratch::new(),
            weight_scratch: Vec::new(),
        })
    }

    /// Several groups get an error without a location; their driver repeats them one at a time.
    #[cold]
    fn build_input_error(&self, input: RoundInput) -> Box<Error> {
        let objective = &self.sets[0].objective;
        let find_level_error = |level| {
            let forecasts = &input.forecasts.slice_entries(level, objective.forecast_width);
            find_input_error(objective, RoundInput { forecasts, ..input })
        };
        let level_count = if self.shape.group_count == 1 { self.shape.level_count } else { 0 };
        (0..level_count)
            .find_map(find_level_error)
            .unwrap_or_else(|| Error::invalid_input("the forecasts are invalid"))
    }

    /// Yields the set index, the lane and the range of values for each lane that holds `group`.
    fn list_lanes(
        &self,
        group: usize,
    ) -> impl Iterator<Item = (usize, usize, std::ops::Range<usize>)> + use<S, A> {
        let LearnerShape { level_count, weight_state_length, .. } = self.shape;
        let (length, lane_count) =
            (weight_state_length / level_count, self.sets.len() * A::LEARNER_COUNT);
        let lanes = if level_count == 1 { group..group + 1 } else { 0..lane_count };
        lanes.map(move |lane| {
            let start = lane.min(level_count - 1) * length;
            (lane / A::LEARNER_COUNT, lane % A::LEARNER_COUNT, start..start + length)
        })
    }
}

impl<S: Isa, A: LaneAxis> Learner for SequentialLearner<S, A> {
    fn get_shape(&self) -> &LearnerShape {
        &self.shape
    }

    fn load_round(&mut self, input: RoundInput) -> Result<bool> {
        kernel!({
            // The loaders of other forecasts prefetch for themselves.
            if self.sets[0].objective.kind == ForecastKind::Point {
                let vector_count =
                    (input.forecasts.shape[1] * input.forecasts.shape[2]).div_ceil(LANES);
                input
                    .forecasts
                    .create_prefetcher([input.round + 2, 0, 0])
                    .prefetch_vectors::<S>(vector_count.min(MAX_PREFETCHED_VECTORS));
            }
            if self.shape.level_count == 1 {
                let set = &mut self.sets[0];
                if set.buffer.load_round(&set.objective, input)? {
                    return Ok(set.buffer.stats.activation_sum.gt(0.0).any());
                }
            } else if self.level_scratch.load_round(&mut self.sets, input)? {
                let mut is_awake = Mask::splat(true);
                for set in &self.sets {
                    is_awake = is_awake & set.buffer.stats.activation_sum.gt(0.0);
                }
                return Ok(is_awake.all());
            }
            Err(self.build_input_error(input))
        })
    }

    fn predict_round(&mut self, prediction: &mut [f64], member_predictions: &mut [f64]) {
        if self.shape.level_count > 1 {
            self.level_scratch.predict_round(&mut self.sets, prediction, member_predictions);
        } else {
            self.sets[0].predict_round(prediction, member_predictions);
        }
        let WeightSet { objective, buffer, .. } = &self.sets[0];
        if self.shape.level_count > 1 || objective.kind == ForecastKind::Quantiles {
            prediction.sort_unstable_by(f64::total_cmp);
        } else if !A::HAS_ONE_LEARNER && !buffer.all_awake {
            kernel!({
                let has_awake = buffer.stats.activation_sum.gt(0.0);
                A::store_entry(
                    prediction,
                    0,
                    has_awake.select(A::load_entry::<S>(prediction, 0), f64::NAN),
                );
            });
        }
    }

    fn learn_round(&mut self, observation: &Observation, losses: &mut [f64]) -> Result<()> {
        if self.shape.level_count > 1 {
            losses[0] =
                self.level_scratch.learn_round(&mut self.sets, &mut self.totals, observation)?;
            return Ok(());
        }
        kernel!({
            let (set, outcome) = (&mut self.sets[0], A::load_entry::<S>(observation.outcomes, 0));
            let is_active = if A::HAS_ONE_LEARNER {
                Mask::splat(true)
            } else {
                !outcome.is_nan() & set.buffer.stats.activation_sum.gt(0.0)
            };
            // NaN in an inactive lane would send the rules down their slow paths.
            set.score_round(is_active.select(outcome, 1.0), observation.prediction, is_active)?;
            set.update_state(observation.member_predictions, observation, is_active);
            let (scores, totals) = (&set.scores, &mut self.totals);
            if observation.totals == TotalsToUpdate::All {
                let (cost, baseline_cost) = (
                    is_active.select(scores.learner.cost, 0.0),
                    is_active.select(scores.baseline_cost, 0.0),
                );
                totals.add_learner_cost(is_active.select(1.0, 0.0), cost, baseline_cost);
            }
            match observation.totals {
                TotalsToUpdate::None => {}
                _ if set.buffer.all_awake && is_active.all() => {
                    totals.add_expert_costs(&scores.expert_costs);
                }
                _ => totals.add_masked_costs(
                    &scores.expert_costs,
                    &set.buffer.activations,
                    scores.learner.cost,
                    is_active,
                ),
            }
            A::store_entry(losses, 0, is_active.select(scores.learner.loss, f64::NAN));
            Ok(())
        })
    }

    fn run_block(&mut self, block: &mut Block) -> Result<()> {
        let WeightSet {
            objective, forecaster, requirements, state, status, buffer, scores, ..
        } = &mut self.sets[0];
        buffer.ensure_allocated(objective.layout)?;
        let (totals, expert_costs, needs_expert_costs) =
            (&mut self.totals, &mut scores.expert_costs, requirements.needs_expert_costs);
        forecaster.run_block(
            &mut BlockState {
                objective,
                state,
                status,
                totals,
                buffer,
                expert_costs,
                needs_expert_costs,
            },
            block,
        );
        Ok(())
    }

    fn begin_batch(&mut self, can_roll_back: bool) {
        let saved_sets = self.sets.iter().filter(|_| can_roll_back);
        self.transaction = Some(BatchTransaction {
            earlier_totals: std::mem::replace(
                &mut self.totals,
                CostAccumulator::new(self.shape.expert_count),
            ),
            earlier_states: saved_sets.map(|set| (set.state.clone(), set.status.clone())).collect(),
            scanner: None,
        });
    }

    fn commit_batch(&mut self) -> CostTotals {
        let batch_totals = self.totals.get_totals();
        if let Some(transaction) = self.transaction.take() {
            self.totals.merge_totals(transaction.earlier_totals);
        }
        batch_totals
    }

    fn roll_back_batch(&mut self) {
        let Some(transaction) = self.transaction.take() else { return };
        self.totals = transaction.earlier_totals;
        for (set, earlier) in self.sets.iter_mut().zip(transaction.earlier_states) {
            (set.state, set.status) = earlier;
        }
    }

    fn prepare_scan(&mut self, batch: &Batch, thread_count: usize) -> bool {
        let ([set], Some(transaction)) = (&self.sets[..], &mut self.transaction) else {
            return false;
        };
        let Some(parameters) = set.forecaster.get_aa_parameters() else { return false };
        transaction.scanner =
            Scanner::select_kernels(&set.objective, parameters, batch, thread_count);
        transaction.scanner.is_some()
    }

    fn run_scan(
        &mut self,
        batch: &Batch,
        outputs: &mut BatchOutputs,
        first_round: usize,
        progress: &mut ProgressReporter,
    ) -> Result<usize> {
        let learner = (self as &mut dyn Any).downcast_mut::<SequentialLearner<S, ExpertLanes>>();
        let Some(SequentialLearner {
            sets,
            totals,
            transaction: Some(BatchTransaction { scanner: Some(scanner), .. }),
            ..
        }) = learner
        else {
            return Ok(first_round);
        };
        let WeightSet { state, status, buffer, .. } = &mut sets[0];
        let mut target =
            ScanTarget { state, status, totals, all_awake_in_last_round: buffer.all_awake };
        scanner.run_scan(&mut target, batch, outputs, first_round, progress)
    }

    fn write_weights(&mut self, experts: ExpertSelection, weights: &mut [f64]) {
        let LearnerShape { expert_count, level_count, group_count, .. } = self.shape;
        let (column_count, set_weights) = (
            level_count * group_count,
            ensure_length(&mut self.weight_scratch, A::count_vectors(expert_count)),
        );
        for (set, first_column) in self.sets.iter_mut().zip((0..).step_by(A::LEARNER_COUNT)) {
            let activations = match experts {
                ExpertSelection::AwakeInLoadedRound => None,
                ExpertSelection::Seen => Some(set.status.get_seen_activations()),
                ExpertSelection::All => {
                    Some(A::spread_experts(std::iter::repeat_n(1.0, expert_count)))
                }
            };
            set.write_weights(activations.as_deref(), set_weights);
            let lane_count = A::LEARNER_COUNT.min(column_count - first_column);
            for (row, lanes) in weights
                .chunks_exact_mut(column_count)
                .zip(as_scalars(set_weights).chunks_exact(A::LEARNER_COUNT))
            {
                row[first_column..][..lane_count].copy_from_slice(&lanes[..lane_count]);
            }
        }
    }

    fn get_last_c(&self) -> f64 {
        self.sets.iter().map(|set| set.forecaster.get_last_c()).fold(f64::NAN, f64::max)
    }

    fn compute_pseudo_prediction(&mut self) -> Option<Vec<f64>> {
        self.sets[0].compute_pseudo_prediction()
    }

    fn validate_prediction(&self, prediction: &[f64]) -> Result<Vec<f64>> {
        let objective = &self.sets[0].objective;
        let Some(normalized) = objective.normalize_forecast(prediction) else {
            let reason = objective.describe_invalid_forecast(prediction);
            return Err(Error::invalid_input(format!(
                "as the prediction that was issued, {reason}"
            )));
        };
        let is_rounded = objective.kind == ForecastKind::Probabilities
            && (prediction.iter().sum::<f64>() - 1.0).abs() > 1e-12;
        let select_entry =
            |(&given, normalized)| if given == 0.0 || is_rounded { normalized } else { given };
        Ok(prediction.iter().zip(normalized).map(select_entry).collect())
    }

    fn find_invalid_outcome(&self, outcomes: &[f64]) -> Option<usize> {
        self.shape.outcome_domain.find_invalid::<S>(outcomes)
    }

    fn get_totals(&self) -> CostTotals {
        self.totals.get_totals()
    }

    fn get_learner_cost(&self) -> f64 {
        self.totals.get_learner_totals().learner_cost.first()
    }

    fn count_learned_rounds(&self) -> usize {
        self.totals.get_learner_totals().round_count.first() as usize
    }

    fn sum_field(&self, name: &str) -> f64 {
        let Some(offset) = self.forecaster_schema.find_offset(name) else { return 0.0 };
        let lanes = self.list_lanes(0).take(self.shape.level_count);
        lanes.map(|(set, lane, _)| as_scalars(&self.sets[set].state)[offset * LANES + lane]).sum()
    }

    fn compute_bound(&self) -> Option<Bound> {
        let set = self.sets.first().filter(|_| self.shape.level_count == 1)?;
        let mut bound = set.forecaster.compute_bound(&set.state, None)?;
        // Both sides of the inequality are rounded sums.
        bound.total +=
            bound.total.abs() * (self.count_learned_rounds() as f64 + 1000.0) * 2.0 * f64::EPSILON;
        Some(bound)
    }

    fn describe_fields(&self) -> [Vec<FieldDescription>; 2] {
        let level_fields =
            self.status_schema.describe_fields().chain(self.forecaster_schema.describe_fields());
        [level_fields.collect(), self.totals_schema.describe_fields().collect()]
    }

    fn export_state(&mut self, group: usize, values: &mut [f64]) {
        for (set_index, lane, range) in self.list_lanes(group).take(self.shape.level_count) {
            let (status, forecaster) = values[range].split_at_mut(self.status_schema.value_count);
            self.status_schema.export_learner(
                self.sets[set_index].status.get_state(),
                lane,
                status,
            );
            self.forecaster_schema.export_learner(&self.sets[set_index].state, lane, forecaster);
        }
        if let totals @ [_, ..] = &mut values[self.shape.weight_state_length..] {
            self.totals_schema.export_learner(self.totals.get_state(), group, totals);
        }
    }

    fn import_state(&mut self, group: usize, values: &[f64]) {
        for (set_index, lane, range) in self.list_lanes(group) {
            let (status, forecaster) = values[range].split_at(self.status_schema.value_count);
            let set = &mut self.sets[set_index];
            set.status.modify_state(|state| self.status_schema.import_learner(state, lane, status));
            self.forecaster_schema.import_learner(&mut set.state, lane, forecaster);
        }
        if let totals @ [_, ..] = &values[self.shape.weight_state_length..] {
            self.totals_schema.import_learner(self.totals.get_state(), group, totals);
        }
    }
}

//! The weighted mean of the forecasts, with the weights of a `WeightRule`.

use std::marker::PhantomData;

use super::minibatch::Minibatch;
use super::{Forecaster, Requirements, RoundKernel};
use crate::round::{MinibatchPosition, Round, ScoredPrediction};
use crate::rule::{Feedback, WeightRule};
use crate::simd::{ExpertSum, Isa, LaneAxis, Mask, Vector, ensure_length, kernel};
use crate::state::{FieldSet, FieldShape, StateSchema, define_fields, restore_lanes};

/// If the awake experts' weights have a smaller sum, underflow may have changed their proportions.
const MIN_WEIGHT_SUM: f64 = 1e-100;
/// Experts whose weights per prior have a smaller relative difference are tied.
const LEADER_TOLERANCE: f64 = 1e-10;

define_fields! {
    struct Header {
        weight_sum = 0.0,
        /// Zero until an expert has joined.
        ln_expert_count = 0.0,
    }
}

define_fields! {
    /// It is stored because recomputing it could change the last bit.
    struct Weight { weight = 0.0 }
}

/// The parts of the state buffer, in order.
pub(crate) struct StateView<'a, S: Isa, R: WeightRule> {
    pub header: &'a Header<S>,
    pub learner: &'a R::Learner<S>,
    pub weights: &'a [Vector<S>],
    pub experts: &'a [R::Expert<S>],
}

pub(crate) struct StateViewMut<'a, S: Isa, R: WeightRule> {
    pub header: &'a mut Header<S>,
    pub learner: &'a mut R::Learner<S>,
    pub weights: &'a mut [Vector<S>],
    pub experts: &'a mut [R::Expert<S>],
}

#[derive(Clone)]
pub(crate) struct WeightedAverage<S: Isa, A, R> {
    pub rule: R,
    uses_gradient: bool,
    forgetting_rate: f64,
    pub expert_count: usize,
    /// The masked weights during a prediction, and the linearized costs during an update.
    scratch: Vec<Vector<S>>,
    state_copy: Vec<Vector<S>>,
    minibatch: Minibatch<S>,
    axis: PhantomData<A>,
}

impl<S: Isa, A: LaneAxis, R: WeightRule> WeightedAverage<S, A, R> {
    const WEIGHT_OFFSET: usize = Header::<S>::COUNT + R::Learner::<S>::COUNT;

    pub fn new(rule: R, uses_gradient: bool, forgetting_rate: f64, expert_count: usize) -> Self {
        let (scratch, state_copy) = (Vec::new(), Vec::new());
        Self {
            rule,
            uses_gradient,
            forgetting_rate,
            expert_count,
            scratch,
            state_copy,
            minibatch: Minibatch::new(),
            axis: PhantomData,
        }
    }

    #[inline(always)]
    pub fn view_state(state: &[Vector<S>], vector_count: usize) -> StateView<'_, S, R> {
        let (header, rest) = state.split_at(Header::<S>::COUNT);
        let (learner, rest) = rest.split_at(R::Learner::<S>::COUNT);
        let (weights, experts) = rest.split_at(vector_count);
        let experts = FieldSet::view_all(experts, vector_count);
        StateView {
            header: Header::view(header),
            learner: FieldSet::view(learner),
            weights,
            experts,
        }
    }

    #[inline(always)]
    pub fn view_state_mut(state: &mut [Vector<S>], vector_count: usize) -> StateViewMut<'_, S, R> {
        let (header, rest) = state.split_at_mut(Header::<S>::COUNT);
        let (learner, rest) = rest.split_at_mut(R::Learner::<S>::COUNT);
        let (weights, experts) = rest.split_at_mut(vector_count);
        let experts = FieldSet::view_all_mut(experts, vector_count);
        StateViewMut {
            header: Header::view_mut(header),
            learner: FieldSet::view_mut(learner),
            weights,
            experts,
        }
    }

    /// Recomputes the weights from the rule's fields.
    #[inline(never)]
    pub fn refresh_weights(&self, state: &mut [Vector<S>]) {
        kernel!({
            let view = Self::view_state_mut(state, A::count_vectors(self.expert_count));
            view.header.weight_sum =
                self.rule.compute_weights::<S, A>(view.learner, view.experts, view.weights);
        });
    }

    /// Updates the state, and returns the learners for which the round held no information.
    #[inline(always)]
    pub fn apply_round(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
    ) -> Mask<S> {
        let vector_count = round.activations.len();
        let (costs, learner_cost, cost_scale) = if !self.uses_gradient {
            (scored.expert_costs, scored.cost, Vector::splat(1.0))
        } else if round.has_points() {
            (round.forecasts, scored.prediction, scored.gradient)
        } else {
            let costs = ensure_length(&mut self.scratch, vector_count);
            let (learner_cost, cost_scale) = round.linearize_costs(scored, costs);
            (&*costs, learner_cost.into(), cost_scale.into())
        };
        let view = Self::view_state(state, vector_count);
        let mut learner = view.learner.broadcast::<A>();
        let mut feedback = Feedback::<S, A> {
            costs: &costs[..vector_count],
            learner_cost: A::broadcast(learner_cost),
            cost_scale: A::broadcast(cost_scale),
            cost_tolerance: A::broadcast(round.estimate_cost_error(
                scored,
                learner_cost,
                self.uses_gradient,
            )),
            activations: round.activations,
            all_awake: round.all_awake,
            uses_gradient: self.uses_gradient,
            forgetting_rate: self.forgetting_rate,
            weight_sum: A::broadcast(view.header.weight_sum),
            ln_expert_count: A::broadcast(view.header.ln_expert_count),
            may_have_infinite_cost: scored.may_have_infinite_cost,
            prefetcher: round.prefetcher,
            axis: PhantomData,
        };
        if scored.minibatch_position != MinibatchPosition::Only {
            self.minibatch.add_round(&Feedback { ..feedback });
            if scored.minibatch_position == MinibatchPosition::BeforeLast {
                return Mask::splat(false);
            }
            feedback = self.minibatch.take_feedback(&Feedback { ..feedback });
        }
        let is_skipped = self.rule.find_skipped_learners(&learner, view.experts, &feedback);
        if is_skipped.any() {
            if A::HAS_ONE_LEARNER {
                return is_skipped;
            }
            state.clone_into(&mut self.state_copy);
        }
        let view = Self::view_state_mut(state, vector_count);
        view.header.weight_sum =
            self.rule.update_weights(&mut learner, view.experts, view.weights, &feedback);
        *view.learner = learner;
        if is_skipped.any() {
            restore_lanes(state, &self.state_copy, &is_skipped);
        }
        is_skipped
    }

    /// Writes the weights times the activations to `scratch`, and returns their sum. The learners in
    /// `is_dense` keep their stored sum, so that their result does not depend on the other lanes.
    #[inline(never)]
    fn mask_weights(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        is_dense: &Mask<S>,
    ) -> Vector<S> {
        kernel!({
            let view = Self::view_state(state, activations.len());
            let (masked, mut sum) =
                (ensure_length(&mut self.scratch, activations.len()), ExpertSum::<S, A>::new());
            for (index, (masked, &activation)) in masked.iter_mut().zip(activations).enumerate() {
                *masked = view.weights[index] * activation;
                sum.add(index, *masked);
            }
            let weight_sum = is_dense.select(view.header.weight_sum, sum.reduce());
            let is_usable = weight_sum.gt(MIN_WEIGHT_SUM);
            if !is_usable.all() {
                self.recompute_masked_weights(state, activations, &!is_usable);
            }
            is_usable.select(weight_sum, 1.0)
        })
    }

    /// For `learners`, writes normalized weights as if only the awake experts existed. If those are
    /// all zero, it uses the prior, and if that is zero too, the activations.
    #[cold]
    #[inline(never)]
    fn recompute_masked_weights(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        learners: &Mask<S>,
    ) {
        kernel!({
            let mut state_copy = std::mem::take(&mut self.state_copy);
            state.clone_into(&mut state_copy);
            let (mut prior_sum, mut activation_sum) =
                (ExpertSum::<S, A>::new(), ExpertSum::<S, A>::new());
            let experts = Self::view_state_mut(&mut state_copy, activations.len()).experts;
            for (index, (expert, &activation)) in experts.iter_mut().zip(activations).enumerate() {
                expert.as_vectors_mut()[0] *= activation;
                prior_sum.add(index, expert.as_vectors()[0]);
                activation_sum.add(index, activation);
            }
            self.refresh_weights(&mut state_copy);
            let view = Self::view_state(&state_copy, activations.len());
            let (weight_sum, prior_sum, activation_sum) =
                (view.header.weight_sum, prior_sum.reduce(), activation_sum.reduce());
            for (index, (masked, &activation)) in
                self.scratch.iter_mut().zip(activations).enumerate()
            {
                let prior = view.experts[index].as_vectors()[0];
                let fallback =
                    prior_sum.gt(0.0).select(prior / prior_sum, activation / activation_sum);
                *masked = learners.select(
                    weight_sum.gt(0.0).select(view.weights[index] / weight_sum, fallback),
                    *masked,
                );
            }
            self.state_copy = state_copy;
        });
    }

    /// Returns the fields of a new expert: those of the old expert with the most weight per prior,
    /// scaled down to the old experts' mean. It thus starts at its prior share, and learns at the
    /// others' rate. All fields are zero if there is no old expert.
    #[inline(always)]
    fn build_new_expert(&mut self, state: &[Vector<S>], is_new: &[Vector<S>]) -> R::Expert<S> {
        let view = Self::view_state(state, is_new.len());
        let mut new_expert = view.experts[0];
        new_expert.as_vectors_mut().fill(Vector::zero());
        if view.header.ln_expert_count.eq(0.0).all() {
            return new_expert;
        }
        let (mut is_old, mut prior_sum) = (is_new.to_vec(), ExpertSum::<S, A>::new());
        for (index, is_old) in is_old.iter_mut().enumerate() {
            *is_old = 1.0 - *is_old;
            prior_sum.add(index, view.experts[index].as_vectors()[0] * *is_old);
        }
        let weight_sum = self.mask_weights(state, &is_old, &Mask::splat(false));
        let (mut ratios, mut max_ratio) = (is_old, Vector::splat(-1.0));
        for (index, ratio) in ratios.iter_mut().enumerate() {
            let prior = view.experts[index].as_vectors()[0] * *ratio;
            *ratio = prior.gt(0.0).select(self.scratch[index] / prior, -1.0);
            max_ratio = max_ratio.max(*ratio);
        }
        let max_ratio = A::reduce_max(max_ratio);
        // Tied leaders give the maximum of each field, so that their order has no effect.
        let min_leader_ratio = max_ratio - max_ratio.abs() * LEADER_TOLERANCE;
        for (field, value) in new_expert.as_vectors_mut().iter_mut().enumerate() {
            *value = f64::NEG_INFINITY.into();
            for (expert, ratio) in view.experts.iter().zip(&ratios) {
                let max = value.max(expert.as_vectors()[field]);
                *value = ratio.ge(min_leader_ratio).select(max, *value);
            }
            *value = A::reduce_max(*value);
        }
        self.rule.scale_weight(
            view.learner,
            &mut new_expert,
            (weight_sum / prior_sum.reduce() / max_ratio).min(1.0),
        );
        for value in new_expert.as_vectors_mut() {
            *value = max_ratio.ge(0.0).select(*value, 0.0);
        }
        new_expert
    }
}

impl<S: Isa, A: LaneAxis, R: WeightRule> Forecaster<S, A> for WeightedAverage<S, A, R> {
    fn get_requirements(&self) -> Requirements {
        let mut cost_limits = self.rule.get_cost_limits();
        cost_limits.accepts_infinity |= self.uses_gradient;
        Requirements {
            cost_limits,
            needs_gradient: self.uses_gradient,
            needs_expert_costs: !self.uses_gradient,
        }
    }

    #[inline(always)]
    fn get_state_length(&self, vector_count: usize) -> usize {
        Self::WEIGHT_OFFSET + vector_count * (1 + R::Expert::<S>::COUNT)
    }

    fn describe_state(&self, prefix: &str, schema: &mut StateSchema<A>) {
        let per_expert = FieldShape::PerExpert(self.expert_count);
        schema.add_fields(prefix, FieldShape::PerLearner, Header::<S>::FIELDS);
        schema.add_fields(prefix, FieldShape::PerLearner, R::Learner::<S>::FIELDS);
        schema.add_fields(prefix, per_expert, Weight::<S>::FIELDS);
        schema.add_fields(prefix, per_expert, R::Expert::<S>::FIELDS);
    }

    fn initialize_experts(
        &mut self,
        state: &mut [Vector<S>],
        prior: &[Vector<S>],
        is_new: &[Vector<S>],
    ) {
        kernel!({
            let new_expert = self.build_new_expert(state, is_new);
            let (view, mut joined_count) =
                (Self::view_state_mut(state, prior.len()), ExpertSum::<S, A>::new());
            for (index, expert) in view.experts.iter_mut().enumerate() {
                for (value, &new_value) in
                    expert.as_vectors_mut().iter_mut().zip(new_expert.as_vectors())
                {
                    *value = is_new[index].gt(0.0).select(new_value, *value);
                }
                expert.as_vectors_mut()[0] = prior[index];
                joined_count.add(index, prior[index].gt(0.0).select(1.0, 0.0));
            }
            view.header.ln_expert_count = joined_count.reduce().max(2.0).ln_positive();
            self.rule.apply_prior::<S, A>(view.learner, view.experts);
            self.refresh_weights(state);
        });
    }

    fn write_weights(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        weights: &mut [Vector<S>],
    ) {
        kernel!({
            let weight_sum = self.mask_weights(state, activations, &Mask::splat(false));
            for (weight, &masked) in weights.iter_mut().zip(&self.scratch) {
                *weight = masked / weight_sum;
            }
        });
    }
}

impl<S: Isa, A: LaneAxis, R: WeightRule> RoundKernel<S, A> for WeightedAverage<S, A, R> {
    #[inline(always)]
    fn predict_round(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        prediction: &mut [f64],
        _member_predictions: &mut [f64],
    ) {
        let view = Self::view_state(state, round.activations.len());
        let (mut weights, mut weight_sum) = (view.weights, A::broadcast(view.header.weight_sum));
        if !(round.all_awake && weight_sum.gt(MIN_WEIGHT_SUM).all()) {
            weight_sum =
                A::broadcast(self.mask_weights(state, round.activations, &round.stats.is_dense));
            weights = &self.scratch[..weights.len()];
        }
        round.compute_weighted_mean(weights, weight_sum, prediction);
    }

    #[inline(always)]
    fn update_state(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
        _member_predictions: &[f64],
    ) {
        self.apply_round(state, round, scored);
    }
}

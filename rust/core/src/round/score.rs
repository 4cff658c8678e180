//! The costs of a round's experts, prediction and baseline, and the errors for invalid costs.

use super::{MinibatchPosition, PointScore, PredictionScores, Round, ScoredPrediction};
use crate::array::TILE_VECTORS;
use crate::error::{Error, Result};
use crate::loss::{ForecastKind, MAX_COST, Objective, PointLoss};
use crate::simd::{Isa, LANES, LaneAxis, Mask, Vector, as_scalars, kernel};

/// The single vectors are learner values.
pub(crate) struct RoundScores<S: Isa> {
    pub expert_costs: Vec<Vector<S>>,
    pub learner: PointScore<S>,
    pub baseline_loss: Vector<S>,
    pub baseline_cost: Vector<S>,
    outcome: Vector<S>,
    prediction: Vector<S>,
    /// The learners with a cost that is above `MAX_COST` or invalid.
    may_have_infinite_cost: Mask<S>,
    /// For forecasts other than points: the prediction and the baseline, flat and then scored.
    pair: Vec<f64>,
    pair_scores: PredictionScores<S>,
}

impl<S: Isa> RoundScores<S> {
    pub fn new(objective: &Objective<S>) -> Self {
        let zero = Vector::zero();
        Self {
            expert_costs: Vec::new(),
            learner: PointScore { loss: zero, cost: zero, gradient: zero },
            baseline_loss: zero,
            baseline_cost: zero,
            outcome: zero,
            prediction: zero,
            may_have_infinite_cost: Mask::splat(false),
            pair: vec![0.0; 2 * objective.forecast_width],
            pair_scores: PredictionScores::new(objective.layout, 2),
        }
    }

    #[inline(always)]
    pub fn as_scored_prediction(
        &self,
        has_points: bool,
        is_current: bool,
    ) -> ScoredPrediction<'_, S> {
        ScoredPrediction {
            outcome: self.outcome,
            expert_costs: &self.expert_costs,
            cost: self.learner.cost,
            prediction: self.prediction,
            gradient: self.learner.gradient,
            source: (!has_points).then_some((&self.pair_scores, 0)),
            may_have_infinite_cost: self.may_have_infinite_cost,
            is_current,
            minibatch_position: MinibatchPosition::Only,
        }
    }

    /// Scores the round, and returns the learners whose costs need `find_invalid_cost`.
    #[inline(always)]
    pub fn score_round<A: LaneAxis>(
        &mut self,
        round: &Round<S, A>,
        prediction: &[f64],
        outcome: Vector<S>,
        with_gradient: bool,
    ) -> Mask<S> {
        self.outcome = outcome;
        self.expert_costs.resize(round.activations.len(), Vector::zero());
        if let Some(point_loss) = round.get_point_loss() {
            self.score_point_predictions(round, point_loss, A::load_entry(prediction, 0));
        } else {
            self.score_vector_predictions(round, prediction, with_gradient);
        }
        let mut is_in_range = self.learner.cost.abs().lt(MAX_COST) & self.score_experts(round);
        if round.has_nonlinear_generator {
            is_in_range = is_in_range & self.learner.loss.ge(0.0);
        }
        self.may_have_infinite_cost = A::reduce_any(!is_in_range);
        self.may_have_infinite_cost
    }

    #[inline(always)]
    fn score_point_predictions<A: LaneAxis>(
        &mut self,
        round: &Round<S, A>,
        point_loss: &PointLoss<S>,
        prediction: Vector<S>,
    ) {
        self.prediction = prediction;
        self.learner = round.score_points(point_loss, prediction, self.outcome);
        self.baseline_loss = point_loss.compute_loss(round.compute_point_baseline(), self.outcome);
        self.baseline_cost = self.baseline_loss;
        if round.has_nonlinear_generator {
            round.objective.generator.apply(std::slice::from_mut(&mut self.baseline_cost));
        }
    }

    #[inline(always)]
    fn score_vector_predictions<A: LaneAxis>(
        &mut self,
        round: &Round<S, A>,
        prediction: &[f64],
        with_gradient: bool,
    ) {
        let (objective, scores) = (round.objective, &mut self.pair_scores);
        let (first, second) = self.pair.split_at_mut(objective.forecast_width);
        first.copy_from_slice(prediction);
        round.combine_vector_forecasts(
            round.activations,
            round.stats.activation_sum.first(),
            second,
        );
        objective.layout.pack_forecasts(&self.pair, 2, &mut scores.predictions);
        scores.score_predictions(objective, &self.outcome, with_gradient);
        let (losses, costs) = (scores.losses.lanes(), scores.costs.lanes());
        let gradient = scores.gradients[0].first().into();
        self.prediction = prediction[0].into();
        self.learner = PointScore { loss: losses[0].into(), cost: costs[0].into(), gradient };
        (self.baseline_loss, self.baseline_cost) = (losses[1].into(), costs[1].into());
    }

    /// Writes `expert_costs`, and returns the lanes in which all are valid and below `MAX_COST`.
    #[inline(always)]
    fn score_experts<A: LaneAxis>(&mut self, round: &Round<S, A>) -> Mask<S> {
        let mut is_in_range = Mask::splat(true);
        // If all experts are awake, only the padding lanes of the last vector need masking.
        let first_masked = if round.all_awake {
            self.expert_costs.len() - usize::from(A::HAS_ONE_LEARNER)
        } else {
            0
        };
        for (tile_index, costs) in self.expert_costs.chunks_mut(TILE_VECTORS).enumerate() {
            let start = tile_index * TILE_VECTORS;
            write_expert_losses(round, start, &self.outcome, costs);
            let skipped = first_masked.saturating_sub(start).min(costs.len());
            let activations = &round.activations[start + skipped..];
            for (cost, activation) in costs[skipped..].iter_mut().zip(activations) {
                *cost = activation.gt(0.0).select(*cost, 0.0);
            }
            if round.has_nonlinear_generator {
                for loss in &*costs {
                    is_in_range = is_in_range & loss.ge(0.0);
                }
                round.objective.generator.apply(costs);
            }
            for cost in &*costs {
                is_in_range = is_in_range & cost.abs().lt(MAX_COST);
            }
        }
        is_in_range
    }

    /// Returns an error for the first cost that the learner in lane `learner` cannot learn from.
    #[cold]
    #[inline(never)]
    pub fn find_invalid_cost<A: LaneAxis>(
        &self,
        round: &Round<S, A>,
        learner: usize,
        accepts_cost: &dyn Fn(f64) -> bool,
    ) -> Result<()> {
        let (objective, outcome) = (round.objective, self.outcome.lanes()[learner]);
        let mut losses = self.expert_costs.clone();
        let output = &mut losses[..];
        kernel!({ write_expert_losses(round, 0, &self.outcome, output) });
        let describe = |loss: f64, cost: f64, forecast: f64| {
            let context = || match objective.kind {
                ForecastKind::Point => format!("forecast={forecast:?}, outcome={outcome:?}"),
                _ => format!("loss={loss:?}"),
            };
            describe_invalid_cost(objective, loss, cost, accepts_cost(cost.abs()), &context)
        };
        for expert in 0..round.expert_count {
            let get_value = |vectors| as_scalars(vectors)[A::get_scalar_index(expert, learner, 1)];
            if get_value(round.activations) > 0.0
                && let Some(reason) = describe(
                    get_value(&losses),
                    get_value(&self.expert_costs),
                    get_value(round.forecasts),
                )
            {
                return Err(Error::invalid_expert(expert, reason));
            }
        }
        let [loss, cost, prediction] = [self.learner.loss, self.learner.cost, self.prediction]
            .map(|value| value.lanes()[learner]);
        match describe(loss, cost, prediction) {
            Some(reason) => Err(Error::invalid_input(format!("for the prediction, {reason}"))),
            None => Ok(()),
        }
    }
}

/// Writes the losses of the vectors of experts from `first_index` on.
#[inline(always)]
fn write_expert_losses<S: Isa, A: LaneAxis>(
    round: &Round<S, A>,
    first_index: usize,
    outcome: &Vector<S>,
    losses: &mut [Vector<S>],
) {
    if let Some(point_loss) = round.get_point_loss() {
        let forecasts = &round.forecasts[first_index..][..losses.len()];
        point_loss.visit_losses(
            forecasts,
            *outcome,
            #[inline(always)]
            |index, loss| losses[index] = loss,
        );
    } else {
        let Objective { loss, forecast_width, layout, .. } = round.objective;
        let forecasts = &round.forecasts[layout.count_vectors(first_index * LANES)..];
        loss.score_forecasts(forecasts, *forecast_width, outcome, losses);
    }
}

fn describe_invalid_cost<S: Isa>(
    objective: &Objective<S>,
    loss: f64,
    cost: f64,
    is_accepted: bool,
    describe_context: &dyn Fn() -> String,
) -> Option<String> {
    let can_be_infinite =
        matches!(objective.kind, ForecastKind::Probabilities | ForecastKind::LogDensity);
    if loss < 0.0 && objective.has_nonlinear_generator {
        let constraint = "which only the plain sum accepts";
        Some(format!("the loss {loss:?} is negative (a density above 1), {constraint}"))
    } else if loss == f64::INFINITY && can_be_infinite {
        let remedy = "use gradient=True, AA, EWA or a floor";
        (!is_accepted).then(|| format!("the loss is infinite, which this rule rejects; {remedy}"))
    } else {
        let remedy = "rescale the data or use a generator that grows more slowly";
        (!is_accepted || !cost.is_finite()).then(|| {
            format!("the cost u(loss) = {cost:?} is too large ({}); {remedy}", describe_context())
        })
    }
}

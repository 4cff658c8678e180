//! The costs of predictions at an outcome, and their gradients.

use super::Round;
use crate::array::ForecastLayout;
use crate::loss::{ForecastKind, Objective, PointLoss, ROUNDING_TOLERANCE};
use crate::simd::{Isa, LaneAxis, Mask, Vector, as_scalars, kernel};

/// The generator's slope at an infinite loss is taken at the loss of a probability of 1e-100.
const SLOPE_LOSS_CAP: f64 = 230.0;

/// What a forecaster learns from. The single vectors are learner values.
#[derive(Clone, Copy)]
pub(crate) struct ScoredPrediction<'a, S: Isa> {
    pub outcome: Vector<S>,
    /// Zero for a sleeping expert.
    pub expert_costs: &'a [Vector<S>],
    pub cost: Vector<S>,
    /// For forecasts of one number: the prediction, and the derivative of its cost.
    pub prediction: Vector<S>,
    pub gradient: Vector<S>,
    /// For forecasts other than points: the scores that hold this prediction, and its index there.
    pub source: Option<(&'a PredictionScores<S>, usize)>,
    pub may_have_infinite_cost: Mask<S>,
    /// Whether the forecaster's last call predicted this round, with this result.
    pub is_current: bool,
    pub minibatch_position: MinibatchPosition,
}

/// The position of a round among those that a rule learns as one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MinibatchPosition {
    Only,
    BeforeLast,
    Last,
}

impl<S: Isa> ScoredPrediction<'_, S> {
    /// Returns an entry of the prediction of the learner in lane 0.
    #[inline(always)]
    pub fn get_entry(&self, layout: ForecastLayout, entry: usize) -> f64 {
        match self.source {
            Some((scores, index)) => layout.get_entry(&scores.predictions, index, entry),
            None => self.prediction.first(),
        }
    }
}

/// Returns whether two entries of predictions differ at most by rounding error.
#[inline(always)]
pub(crate) fn is_close(a: f64, b: f64) -> bool {
    a == b || (a - b).abs() <= 1e-10 * a.abs().min(b.abs())
}

/// The scores of up to eight predictions other than points, laid out as the forecasts of experts.
pub(crate) struct PredictionScores<S: Isa> {
    pub predictions: Vec<Vector<S>>,
    /// Of the costs.
    pub gradients: Vec<Vector<S>>,
    pub losses: Vector<S>,
    pub costs: Vector<S>,
}

impl<S: Isa> PredictionScores<S> {
    pub fn new(layout: ForecastLayout, prediction_count: usize) -> Self {
        let predictions = vec![Vector::zero(); layout.count_vectors(prediction_count)];
        Self {
            gradients: predictions.clone(),
            predictions,
            losses: Vector::zero(),
            costs: Vector::zero(),
        }
    }

    #[inline(never)]
    pub fn score_predictions(
        &mut self,
        objective: &Objective<S>,
        outcome: &Vector<S>,
        with_gradient: bool,
    ) {
        kernel!({
            let Objective { loss, generator, forecast_width, layout, .. } = objective;
            if with_gradient {
                let mut outcome = *outcome;
                if objective.kind == ForecastKind::Quantiles {
                    // Rounding must not decide on which side of the outcome a quantile is.
                    let last = self.predictions[forecast_width - 1];
                    outcome += self.predictions[0].abs().max(last.abs()) * ROUNDING_TOLERANCE;
                }
                loss.compute_gradient(
                    &self.predictions,
                    *forecast_width,
                    &outcome,
                    &mut self.gradients,
                );
            }
            loss.score_forecasts(
                &self.predictions,
                *forecast_width,
                outcome,
                std::slice::from_mut(&mut self.losses),
            );
            self.costs = self.losses;
            if objective.has_nonlinear_generator {
                generator.apply(std::slice::from_mut(&mut self.costs));
                if with_gradient {
                    // The limit keeps the square of a regret finite.
                    let slopes = compute_generator_slope(objective, self.losses);
                    layout.scale_forecasts(&mut self.gradients, slopes, 1e120.into());
                }
            }
        });
    }

    /// Returns `scored` with the scores of the prediction at `index`.
    #[inline(always)]
    pub fn select_prediction<'a>(
        &'a self,
        index: usize,
        scored: &ScoredPrediction<'a, S>,
    ) -> ScoredPrediction<'a, S> {
        ScoredPrediction {
            cost: as_scalars(std::slice::from_ref(&self.costs))[index].into(),
            prediction: as_scalars(&self.predictions)[index].into(),
            gradient: as_scalars(&self.gradients)[index].into(),
            source: Some((self, index)),
            ..*scored
        }
    }
}

/// Returns u′(loss). A loss of zero leaves nothing to gain, however steep the generator is there.
#[inline(always)]
fn compute_generator_slope<S: Isa>(objective: &Objective<S>, loss: Vector<S>) -> Vector<S> {
    let mut slope = [loss.is_finite().select(loss, SLOPE_LOSS_CAP)];
    objective.generator.differentiate(&mut slope);
    loss.le(0.0).select(0.0, slope[0].min(f64::MAX))
}

/// The scores of point predictions.
#[derive(Clone, Copy)]
pub(crate) struct PointScore<S: Isa> {
    pub loss: Vector<S>,
    pub cost: Vector<S>,
    /// Of the cost.
    pub gradient: Vector<S>,
}

impl<S: Isa> PointScore<S> {
    /// Turns the scores under the plain sum into those under the generator.
    #[inline(never)]
    fn apply_generator(
        mut self,
        objective: &Objective<S>,
        prediction: Vector<S>,
        outcome: Vector<S>,
    ) -> Self {
        kernel!({
            objective.generator.apply(std::slice::from_mut(&mut self.cost));
            let error = (prediction - outcome).abs();
            let is_exact = error.eq(0.0);
            let slope = is_exact.select(0.0, compute_generator_slope(objective, self.loss));
            // A regret is a gradient times a difference of forecasts; its square must be finite.
            let limit = 1e150 / error.max(1.0);
            self.gradient = (self.gradient * slope).clamp(-limit, limit);
            self
        })
    }
}

impl<S: Isa, A: LaneAxis> Round<'_, S, A> {
    #[inline(always)]
    pub fn score_points(
        &self,
        point_loss: &PointLoss<S>,
        prediction: Vector<S>,
        outcome: Vector<S>,
    ) -> PointScore<S> {
        let loss = point_loss.compute_loss(prediction, outcome);
        let mut score = PointScore {
            loss,
            cost: loss,
            gradient: point_loss.compute_derivative(prediction, outcome),
        };
        // Rounding must not decide the sign of a gradient. The branch is off the critical path.
        let is_exact = (prediction - outcome).abs().le(self.estimate_rounding_error(outcome));
        if is_exact.any() {
            std::hint::cold_path();
            let gradient = point_loss.compute_derivative(outcome, outcome);
            score.gradient = is_exact.select(gradient, score.gradient);
        }
        if self.has_nonlinear_generator {
            score.apply_generator(self.objective, is_exact.select(outcome, prediction), outcome)
        } else {
            score
        }
    }

    /// Returns the largest loss of an awake expert. Point losses are convex, so it is the loss at
    /// an end of the range.
    #[inline(always)]
    pub fn compute_max_point_loss(
        &self,
        point_loss: &PointLoss<S>,
        outcome: Vector<S>,
    ) -> Vector<S> {
        let at_min = point_loss.compute_loss(A::broadcast(self.stats.min_forecast), outcome);
        at_min.max(point_loss.compute_loss(A::broadcast(self.stats.max_forecast), outcome))
    }
}

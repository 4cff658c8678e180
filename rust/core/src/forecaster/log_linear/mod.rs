//! The logarithmic pool of class probabilities, softmax(Σ exponent·ln p + Σ slope·p), whose
//! coefficients maximize the likelihood online. It needs `ExpertLanes`.
//!
//! On top of an ensemble with one member, it learns that member's temperature.

mod coefficients;
mod covariance;

use std::marker::PhantomData;

use serde::Deserialize;

use super::{BoxedForecaster, Forecaster, Requirements, RoundKernel};
use crate::array::ForecastLayout;
use crate::error::{Error, Result};
use crate::loss::{ForecastKind, Objective};
use crate::round::{Round, ScoredPrediction};
use crate::rule::CostLimits;
use crate::simd::{
    Isa, LANES, LaneAxis, Vector, as_scalars, as_scalars_mut, ensure_length, kernel,
};
use crate::state::StateSchema;
use coefficients::{Coefficients, TermValues};

/// Relative to the largest logit. It keeps squared gradients clear of slow subnormal numbers.
const MIN_LOGIT: f64 = -100.0;

#[derive(Clone, Debug, Deserialize)]
pub struct ClassPoolSpec {
    /// The share of the uniform distribution in each forecast whose logarithm is taken.
    smoothing: f64,
    /// The initial variances of an expert's coefficients, divided by its prior. With a
    /// `slope_variance` of zero, the pool has no linear terms.
    exponent_variance: f64,
    slope_variance: f64,
}

impl ClassPoolSpec {
    pub(super) fn validate<S: Isa>(&self, objective: &Objective<S>) -> Result<()> {
        if objective.kind != ForecastKind::Probabilities {
            return Err(Error::invalid_input("LogLinear requires a loss on class probabilities"));
        }
        let is_valid = (0.0..1.0).contains(&self.smoothing)
            && self.exponent_variance > 0.0
            && self.slope_variance >= 0.0;
        is_valid.then_some(()).ok_or_else(|| {
            Error::invalid_input(
                "LogLinear requires 0 <= smoothing < 1, exponent_variance > 0 and slope_variance >= 0",
            )
        })
    }

    pub(super) fn build_forecaster<S: Isa, A: LaneAxis>(
        &self,
        objective: &Objective<S>,
        expert_count: usize,
    ) -> BoxedForecaster<S, A> {
        BoxedForecaster::new(LogLinear::new(self, objective, expert_count), expert_count)
    }
}

struct LogLinear<S: Isa, A> {
    coefficients: Coefficients<S>,
    layout: ForecastLayout,
    /// A smoothed probability is p·`smoothing_scale` + `smoothing_offset`.
    smoothing_scale: f64,
    smoothing_offset: f64,
    /// It is added to each predicted probability, so no loss exceeds that of a floored forecast.
    floor: f64,
    /// The logarithms of the smoothed forecasts of the last round, in their layout.
    log_forecasts: Vec<Vector<S>>,
    /// That round's softmax, with classes in the lanes and zeros in the padding lanes.
    probabilities: Vec<Vector<S>>,
    /// The slopes' part of the logits during a prediction, and the residuals during an update.
    class_scratch: Vec<Vector<S>>,
    /// The residuals, as a forecast group.
    residual_group: Vec<Vector<S>>,
    /// The round's coefficients during a prediction, and their gradients during an update.
    terms: TermValues<S>,
    axis: PhantomData<A>,
}

impl<S: Isa, A: LaneAxis> LogLinear<S, A> {
    fn new(spec: &ClassPoolSpec, objective: &Objective<S>, expert_count: usize) -> Self {
        Self {
            coefficients: Coefficients::new(spec, expert_count),
            layout: objective.layout,
            smoothing_scale: 1.0 - spec.smoothing,
            smoothing_offset: (spec.smoothing / objective.forecast_width as f64).max(f64::EPSILON),
            floor: objective.get_probability_floor().max(f64::EPSILON),
            log_forecasts: Vec::new(),
            probabilities: Vec::new(),
            class_scratch: Vec::new(),
            residual_group: Vec::new(),
            terms: TermValues::default(),
            axis: PhantomData,
        }
    }

    /// Writes `log_forecasts` and `probabilities`.
    #[inline(never)]
    fn compute_probabilities(&mut self, state: &[Vector<S>], round: &Round<S, A>) {
        kernel!({
            let (layout, class_count) = (self.layout, self.layout.get_forecast_width());
            let log_forecasts = ensure_length(&mut self.log_forecasts, round.forecasts.len());
            for (output, forecast) in log_forecasts.iter_mut().zip(round.forecasts) {
                *output =
                    forecast.mul_add(self.smoothing_scale, self.smoothing_offset).ln_positive();
            }
            self.coefficients.write_round_coefficients(
                state,
                round.activations,
                round.all_awake,
                &mut self.terms,
            );
            let logits = ensure_length(&mut self.probabilities, class_count.div_ceil(LANES));
            let slope_logits = ensure_length(&mut self.class_scratch, logits.len());
            let write_sums = |forecasts: &[Vector<S>], factors, sums: &mut [Vector<S>]| {
                let sums = &mut as_scalars_mut(sums)[..class_count];
                layout.compute_weighted_mean(forecasts, factors, 1.0, f64::INFINITY, sums);
            };
            write_sums(log_forecasts, &self.terms.exponents, logits);
            if self.coefficients.has_slopes() {
                write_sums(round.forecasts, &self.terms.slopes, slope_logits);
                for (logit, &slope_logit) in logits.iter_mut().zip(&*slope_logits) {
                    *logit += slope_logit;
                }
            }
            apply_softmax::<S, A>(logits, class_count);
        });
    }

    /// Writes the gradients of ln q(`outcome`) to `terms`, and returns 1 − q(`outcome`).
    #[inline(always)]
    fn compute_gradients(&mut self, round: &Round<S, A>, outcome: usize) -> f64 {
        let (layout, class_count) = (self.layout, self.layout.get_forecast_width());
        for (residual, &probability) in self.class_scratch.iter_mut().zip(&self.probabilities) {
            *residual = -probability;
        }
        // The sum over the other classes is accurate even if q(outcome) rounds to 1.
        let outcome_vector = &mut self.class_scratch[outcome / LANES];
        let is_outcome = A::get_expert_indices::<S>(outcome / LANES).eq(outcome as f64);
        *outcome_vector = is_outcome.select(0.0, *outcome_vector);
        let mut residual_sum = Vector::<S>::zero();
        for &residual in &self.class_scratch {
            residual_sum += residual;
        }
        let complement = -residual_sum.sum();
        let residuals = &mut as_scalars_mut(&mut self.class_scratch)[..class_count];
        residuals[outcome] = complement;
        let group = ensure_length(&mut self.residual_group, layout.count_vectors(1));
        layout.pack_forecasts(residuals, 1, group);
        let TermValues { exponents, slopes } = &mut self.terms;
        layout.compute_dot_products(&self.log_forecasts, group, group, 0, None, exponents);
        if self.coefficients.has_slopes() {
            layout.compute_dot_products(round.forecasts, group, group, 0, None, slopes);
        }
        complement
    }
}

/// Turns the first `class_count` logits into probabilities, and the padding lanes into zeros.
#[inline(always)]
fn apply_softmax<S: Isa, A: LaneAxis>(values: &mut [Vector<S>], class_count: usize) {
    let (last, is_class) = (values.len() - 1, A::get_valid_lanes::<S>(class_count));
    values[last] = is_class.select(values[last], f64::MIN);
    let mut max = values[last];
    for &value in &*values {
        max = max.max(value);
    }
    let (max, mut sum) = (max.reduce_max(), Vector::zero());
    for value in values.iter_mut() {
        *value = (*value - max).max(MIN_LOGIT).exp_bounded();
    }
    values[last] = is_class.select(values[last], 0.0);
    for &value in &*values {
        sum += value;
    }
    let scale = 1.0 / sum.sum();
    for value in values {
        *value *= scale;
    }
}

impl<S: Isa, A: LaneAxis> Forecaster<S, A> for LogLinear<S, A> {
    fn get_requirements(&self) -> Requirements {
        Requirements {
            cost_limits: CostLimits { accepts_infinity: true, ..CostLimits::DEFAULT },
            needs_gradient: false,
            needs_expert_costs: false,
        }
    }

    fn get_state_length(&self, _vector_count: usize) -> usize {
        self.coefficients.get_state_length()
    }

    fn describe_state(&self, prefix: &str, schema: &mut StateSchema<A>) {
        self.coefficients.describe_state(prefix, schema);
    }

    /// An expert that has coefficients keeps them, since they followed the mean while it slept.
    fn initialize_experts(
        &mut self,
        state: &mut [Vector<S>],
        prior: &[Vector<S>],
        _is_new: &[Vector<S>],
    ) {
        self.coefficients.add_experts(state, prior);
    }

    fn write_weights(
        &mut self,
        state: &[Vector<S>],
        activations: &[Vector<S>],
        weights: &mut [Vector<S>],
    ) {
        let log_range = (self.smoothing_scale / self.smoothing_offset).ln_1p();
        self.coefficients.write_weights(state, activations, log_range, &mut self.terms, weights);
    }
}

impl<S: Isa, A: LaneAxis> RoundKernel<S, A> for LogLinear<S, A> {
    const HAS_BLOCK_LOOP: bool = false;

    #[inline(always)]
    fn predict_round(
        &mut self,
        state: &[Vector<S>],
        round: &Round<S, A>,
        prediction: &mut [f64],
        _member_predictions: &mut [f64],
    ) {
        self.compute_probabilities(state, round);
        let scale = 1.0 / (1.0 + self.floor * prediction.len() as f64);
        for (entry, probability) in prediction.iter_mut().zip(as_scalars(&self.probabilities)) {
            *entry = (probability + self.floor) * scale;
        }
    }

    /// A late outcome is scored under the current coefficients. Steps from stale gradients would
    /// repeat one correction for every pending round.
    #[inline(always)]
    fn update_state(
        &mut self,
        state: &mut [Vector<S>],
        round: &Round<S, A>,
        scored: &ScoredPrediction<S>,
        _member_predictions: &[f64],
    ) {
        if !scored.is_current {
            self.compute_probabilities(state, round);
        }
        let complement = self.compute_gradients(round, scored.outcome.first() as usize);
        self.coefficients.apply_gradients(
            state,
            round.activations,
            round.all_awake,
            complement,
            &mut self.terms,
            scored.minibatch_position,
        );
    }
}

//! One round's forecasts: loading and validation, combination, and scoring.

mod combine;
mod load;
mod load_points;
mod median;
mod prediction_scores;
mod score;

use std::marker::PhantomData;

use crate::array::{ArrayView, Prefetcher};
use crate::loss::{Objective, PointLoss, ROUNDING_TOLERANCE};
use crate::simd::{Isa, LaneAxis, Mask, Vector};

pub(crate) use load::{RoundBuffer, compute_activation, find_input_error};
pub(crate) use median::compute_median;
pub(crate) use prediction_scores::{
    MinibatchPosition, PointScore, PredictionScores, ScoredPrediction, is_close,
};
pub(crate) use score::RoundScores;

/// One round of the caller's arrays.
#[derive(Clone, Copy)]
pub struct RoundInput<'a> {
    /// Shape (rounds, experts, forecast width).
    pub forecasts: &'a ArrayView<'a>,
    /// Shape (rounds, experts, 1), with values from 0 to 1.
    pub awake: Option<&'a ArrayView<'a>>,
    pub round: usize,
}

/// Learner values that summarize the awake experts.
#[derive(Clone, Copy)]
pub(crate) struct RoundStats<S: Isa> {
    /// Of point forecasts. For log densities only the maximum is set.
    pub min_forecast: Vector<S>,
    pub max_forecast: Vector<S>,
    /// Of point forecasts, weighted by the activations.
    pub forecast_sum: Vector<S>,
    pub activation_sum: Vector<S>,
    /// The learners for which every activation is 1.
    pub is_dense: Mask<S>,
}

impl<S: Isa> RoundStats<S> {
    /// For `expert_count` experts that are all awake.
    #[inline(always)]
    pub fn new(expert_count: usize) -> Self {
        Self {
            min_forecast: Vector::zero(),
            max_forecast: Vector::zero(),
            forecast_sum: Vector::zero(),
            activation_sum: Vector::splat(expert_count as f64),
            is_dense: Mask::splat(true),
        }
    }
}

/// A validated round. Under `LearnerLanes` its forecasts are points.
#[derive(Clone, Copy)]
pub(crate) struct Round<'a, S: Isa, A> {
    pub objective: &'a Objective<S>,
    /// Copies of the objective's fields. A loop that knows them sets them to constants, which
    /// removes the other cases from the inlined code.
    pub point_loss: Option<&'a PointLoss<S>>,
    pub has_nonlinear_generator: bool,
    pub expert_count: usize,
    /// A sleeping expert's entries hold a valid placeholder.
    pub forecasts: &'a [Vector<S>],
    /// One vector per vector of experts. Zero in the padding lanes.
    pub activations: &'a [Vector<S>],
    /// Whether every activation of every learner is 1.
    pub all_awake: bool,
    pub stats: &'a RoundStats<S>,
    /// For log densities: the densities divided by the largest.
    pub densities: &'a [Vector<S>],
    /// For forecasts other than points: an awake expert, if all awake experts are equal to it.
    pub unanimous_expert_index: Option<usize>,
    pub prefetcher: Prefetcher,
    pub axis: PhantomData<A>,
}

impl<'a, S: Isa, A: LaneAxis> Round<'a, S, A> {
    /// Returns the loss if the forecasts are points.
    #[inline(always)]
    pub fn get_point_loss(&self) -> Option<&'a PointLoss<S>> {
        assert!(A::HAS_ONE_LEARNER || self.point_loss.is_some());
        self.point_loss
    }

    #[inline(always)]
    pub fn has_points(&self) -> bool {
        !A::HAS_ONE_LEARNER || self.point_loss.is_some()
    }

    /// Returns the rounding error that a weighted mean of the point forecasts may have.
    #[inline(always)]
    pub fn estimate_rounding_error(&self, mean: Vector<S>) -> Vector<S> {
        // A mean cancels only between both signs, and one outlier must not set the scale.
        let (min, max) =
            (A::broadcast(self.stats.min_forecast), A::broadcast(self.stats.max_forecast));
        (min.abs().min(max.abs()) + mean.abs()) * ROUNDING_TOLERANCE
    }

    /// Returns the scalars in one prediction of all learners.
    #[inline(always)]
    pub fn get_prediction_length(&self) -> usize {
        if self.has_points() { A::LEARNER_COUNT } else { self.objective.forecast_width }
    }
}

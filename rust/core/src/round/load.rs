//! Loading a round: validation, and masking of sleeping experts.

use std::marker::PhantomData;

use super::{Round, RoundInput, RoundStats};
use crate::array::{ForecastLayout, Prefetcher};
use crate::error::{Error, Result};
use crate::loss::{ForecastKind, Objective, PointLoss};
use crate::memory::ensure_available;
use crate::simd::{Isa, LANES, LaneAxis, Mask, Vector, as_scalars, kernel, unrolled};

/// Vectors that are loaded between two bursts of prefetches.
const LOAD_TILE_VECTORS: usize = 32;

/// Returns 0 for a missing forecast, and otherwise raises a positive activation to 1e-30, whose
/// product with the smallest prior does not underflow.
#[inline(always)]
pub(crate) fn compute_activation<S: Isa>(given: Vector<S>, is_missing: Mask<S>) -> Vector<S> {
    (!is_missing & given.gt(0.0)).select(given.max(1e-30), 0.0)
}

/// Owns the arrays of a [`Round`], whose fields have the same meaning.
pub(crate) struct RoundBuffer<S: Isa, A> {
    pub expert_count: usize,
    pub forecasts: Vec<Vector<S>>,
    pub activations: Vec<Vector<S>>,
    pub all_awake: bool,
    pub stats: RoundStats<S>,
    densities: Vec<Vector<S>>,
    unanimous_expert_index: Option<usize>,
    /// Point forecasts that were not adjacent in memory.
    pub(super) gathered: Vec<Vector<S>>,
    axis: PhantomData<A>,
}

impl<S: Isa, A: LaneAxis> RoundBuffer<S, A> {
    /// The arrays are allocated on first use, since a scan never needs them.
    pub fn new(expert_count: usize) -> Self {
        Self {
            expert_count,
            forecasts: Vec::new(),
            activations: Vec::new(),
            all_awake: true,
            stats: RoundStats::new(expert_count),
            densities: Vec::new(),
            unanimous_expert_index: None,
            gathered: Vec::new(),
            axis: PhantomData,
        }
    }

    #[inline(always)]
    pub fn ensure_allocated(&mut self, layout: ForecastLayout) -> Result<()> {
        if self.forecasts.is_empty() {
            let length = layout.count_vectors(self.expert_count * A::LEARNER_COUNT);
            ensure_available(2 * length * size_of::<Vector<S>>())?;
            self.allocate_arrays(layout);
        }
        Ok(())
    }

    #[cold]
    pub fn allocate_arrays(&mut self, layout: ForecastLayout) {
        self.activations = A::spread_experts(std::iter::repeat_n(1.0, self.expert_count));
        self.forecasts =
            vec![Vector::zero(); layout.count_vectors(self.expert_count * A::LEARNER_COUNT)];
    }

    #[inline(always)]
    pub fn as_round<'a>(&'a self, objective: &'a Objective<S>) -> Round<'a, S, A> {
        Round {
            objective,
            point_loss: objective.point_loss.as_ref(),
            has_nonlinear_generator: objective.has_nonlinear_generator,
            expert_count: self.expert_count,
            forecasts: &self.forecasts,
            activations: &self.activations,
            all_awake: self.all_awake,
            stats: &self.stats,
            densities: &self.densities,
            unanimous_expert_index: self.unanimous_expert_index,
            prefetcher: Prefetcher::IDLE,
            axis: PhantomData,
        }
    }

    /// As `as_round`, with the properties of points under the plain sum as constants.
    #[inline(always)]
    pub fn as_plain_point_round<'a>(
        &'a self,
        objective: &'a Objective<S>,
        point_loss: &'a PointLoss<S>,
        vector_count: usize,
    ) -> Round<'a, S, A> {
        Round {
            point_loss: Some(point_loss),
            has_nonlinear_generator: false,
            forecasts: &self.forecasts[..vector_count],
            activations: &self.activations[..vector_count],
            ..self.as_round(objective)
        }
    }

    /// As `as_round`, for the predictions that an ensemble's members made in `parent`.
    #[inline(always)]
    pub fn as_member_round<'a>(
        &'a self,
        parent: &Round<'a, S, A>,
        member_count: usize,
    ) -> Round<'a, S, A> {
        Round {
            point_loss: parent.point_loss,
            has_nonlinear_generator: parent.has_nonlinear_generator,
            activations: &self.activations[..A::count_vectors(member_count)],
            all_awake: true,
            ..self.as_round(parent.objective)
        }
    }

    /// Returns `round`, with the forecasts of this buffer if `uses_buffer`.
    #[inline(always)]
    pub fn select_forecasts<'a>(
        &'a self,
        uses_buffer: bool,
        round: &Round<'a, S, A>,
    ) -> Round<'a, S, A> {
        if !uses_buffer {
            return *round;
        }
        Round {
            forecasts: &self.forecasts[..round.forecasts.len()],
            stats: &self.stats,
            unanimous_expert_index: self.unanimous_expert_index,
            ..*round
        }
    }

    /// Loads a round and returns whether it is valid; `find_input_error` finds the cause if not.
    /// Under `LearnerLanes`, the input has an "expert" for each pair of expert and lane.
    #[inline(always)]
    pub fn load_round(&mut self, objective: &Objective<S>, input: RoundInput) -> Result<bool> {
        self.ensure_allocated(objective.layout)?;
        if !A::HAS_ONE_LEARNER || objective.kind == ForecastKind::Point {
            return Ok(self.load_points(input, self.activations.len()));
        }
        // Missing forecasts tend to occur in consecutive rounds. If `all_awake` was false in the
        // previous round, skip the dense loader.
        let tries_dense = self.all_awake && input.awake.is_none();
        let is_valid = (tries_dense && self.load_dense(objective, input))
            || self.load_masked(objective, input);
        self.precompute_combination(objective);
        Ok(is_valid)
    }

    /// Derives what the weighted mean of loaded forecasts other than points needs.
    #[inline(never)]
    pub fn precompute_combination(&mut self, objective: &Objective<S>) {
        let get_entry = |expert, index| objective.layout.get_entry(&self.forecasts, expert, index);
        let activations = as_scalars(&self.activations);
        let mut awake_experts = (0..self.expert_count).filter(|&expert| activations[expert] > 0.0);
        self.unanimous_expert_index = awake_experts.next().filter(|&first| {
            awake_experts.all(|expert| {
                (0..objective.forecast_width).all(|k| get_entry(expert, k) == get_entry(first, k))
            })
        });
        if objective.kind == ForecastKind::LogDensity {
            self.compute_densities();
        }
    }

    fn compute_densities(&mut self) {
        kernel!({
            let mut max = Vector::splat(f64::MIN);
            for (&forecast, activation) in self.forecasts.iter().zip(&self.activations) {
                max = max.max(activation.gt(0.0).select(forecast, f64::MIN));
            }
            self.stats.max_forecast = A::reduce_max(max);
            self.densities.resize(self.forecasts.len(), Vector::zero());
            for (density, &forecast) in self.densities.iter_mut().zip(&self.forecasts) {
                *density = (forecast - self.stats.max_forecast).min(0.0).exp_bounded();
            }
        });
    }

    /// Loads a round after one in which all experts were awake. Returns whether that still holds
    /// and the forecasts are valid.
    #[inline(always)]
    fn load_dense(&mut self, objective: &Objective<S>, input: RoundInput) -> bool {
        let layout = objective.layout;
        let length = layout.get_vectors_per_forecast();
        let forecast_count = LOAD_TILE_VECTORS.div_ceil(length);
        let expert_count = forecast_count * if layout.has_classes_in_lanes() { 1 } else { LANES };
        for (index, tile) in self.forecasts.chunks_mut(forecast_count * length).enumerate() {
            load_tile(layout, input, index * expert_count, tile);
            if !objective.loss.validate_and_normalize(tile, objective.forecast_width).all() {
                return false;
            }
        }
        true
    }

    /// Loads a round with any activations, and returns whether it is valid.
    #[inline(never)]
    fn load_masked(&mut self, objective: &Objective<S>, input: RoundInput) -> bool {
        kernel!({
            self.all_awake = false;
            let (width, expert_count) = (objective.forecast_width, self.expert_count);
            if let Some(awake) = input.awake {
                awake.load_experts(input.round, 0, &mut self.activations);
            }
            let (mut activation_sum, mut min_activation) = (Vector::zero(), Vector::splat(1.0));
            let (group_length, mut first_expert) = (objective.layout.count_vectors(LANES), 0);
            let group_count = LOAD_TILE_VECTORS.div_ceil(group_length);
            let tiles = self.forecasts.chunks_mut(group_count * group_length);
            for (tile, activations) in tiles.zip(self.activations.chunks_mut(group_count)) {
                load_tile(objective.layout, input, first_expert, tile);
                unrolled!(group_length, {
                    // So short a group has its experts in the lanes; the constant removes a branch.
                    let is_short = group_length < LANES;
                    let layout = if is_short {
                        ForecastLayout::ExpertsInLanes(group_length)
                    } else {
                        objective.layout
                    };
                    for (group, activation) in tile.chunks_mut(group_length).zip(activations) {
                        let group = if is_short { &mut group[..group_length] } else { group };
                        let given = if input.awake.is_some() { *activation } else { 1.0.into() };
                        if input.awake.is_some() && !(given.ge(0.0) & given.le(1.0)).all() {
                            return false;
                        }
                        let is_valid_lane = Mask::first(expert_count - first_expert);
                        let is_missing = find_missing(objective.kind, layout, group);
                        *activation = compute_activation(given, is_missing | !is_valid_lane);
                        layout.fill_masked(group, activation.gt(0.0), 1.0 / width as f64);
                        activation_sum += *activation;
                        min_activation = min_activation.min(is_valid_lane.select(*activation, 1.0));
                        first_expert += LANES;
                    }
                });
                if !objective.loss.validate_and_normalize(tile, width).all() {
                    return false;
                }
            }
            self.all_awake = min_activation.eq(1.0).all();
            self.stats.activation_sum = activation_sum.sum().into();
            self.stats.is_dense = Mask::splat(self.all_awake);
            true
        })
    }
}

/// Loads `tile` from `first_expert` on, and prefetches a later one, which may be in the next round.
#[inline(always)]
fn load_tile<S: Isa>(
    layout: ForecastLayout,
    input: RoundInput,
    first_expert: usize,
    tile: &mut [Vector<S>],
) {
    layout.load_round(input.forecasts, input.round, first_expert, tile);
    let prefetcher = input.forecasts.create_prefetcher([input.round, first_expert, 0]);
    prefetcher
        .skip(4 * LOAD_TILE_VECTORS)
        .prefetch_vectors::<S>(tile.len().min(2 * LOAD_TILE_VECTORS));
}

/// Quantiles with a missing level count as missing. Any other partly missing forecast is invalid.
#[inline(always)]
fn find_missing<S: Isa>(
    kind: ForecastKind,
    layout: ForecastLayout,
    group: &[Vector<S>],
) -> Mask<S> {
    let mut is_missing = layout.find_missing(group);
    if kind == ForecastKind::Quantiles {
        for quantile in group {
            is_missing = is_missing | quantile.is_nan();
        }
    }
    is_missing
}

/// Returns the error for the first invalid value of one learner's round, if it has one.
#[cold]
pub(crate) fn find_input_error<S: Isa>(
    objective: &Objective<S>,
    input: RoundInput,
) -> Option<Box<Error>> {
    let RoundInput { forecasts, awake, round } = input;
    let (width, mut forecast_sum) = (objective.forecast_width, 0.0);
    for expert in 0..forecasts.shape[1] {
        let activation = awake.map_or(1.0, |awake| awake.get([round, expert, 0]));
        if !(0.0..=1.0).contains(&activation) {
            let reason = format!("awake must be between 0 and 1, got {activation}");
            return Some(Error::invalid_expert(expert, reason));
        }
        let forecast: Vec<f64> = (0..width).map(|k| forecasts.get([round, expert, k])).collect();
        let missing_count = forecast.iter().filter(|entry| entry.is_nan()).count();
        let is_missing = missing_count == width
            || (missing_count > 0 && objective.kind == ForecastKind::Quantiles);
        if is_missing || activation == 0.0 {
            continue;
        }
        if objective.normalize_forecast(&forecast).is_none() {
            let reason = objective.describe_invalid_forecast(&forecast);
            return Some(Error::invalid_expert(expert, reason));
        }
        forecast_sum += forecast[0].abs();
    }
    (objective.kind == ForecastKind::Point && forecast_sum > f64::MAX / 2.0).then(|| {
        Error::invalid_input("the forecasts are too large for their sum to be finite; rescale them")
    })
}

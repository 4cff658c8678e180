//! Loading point forecasts, with their range and sum, on either lane axis.

use super::{RoundBuffer, RoundInput, RoundStats, compute_activation};
use crate::array::ArrayView;
use crate::simd::{
    AccumulatorSlot, ExpertSum, Isa, LANES, LaneAxis, Mask, Vector, as_scalars, ensure_length,
    fold_in_sum_order, kernel,
};

struct RangeAccumulator<S: Isa, A> {
    min: Vector<S>,
    max: Vector<S>,
    sum: ExpertSum<S, A>,
}

impl<S: Isa, A: LaneAxis> RangeAccumulator<S, A> {
    #[inline(always)]
    fn new() -> Self {
        Self { min: f64::INFINITY.into(), max: f64::NEG_INFINITY.into(), sum: ExpertSum::new() }
    }

    #[inline(always)]
    fn add_forecast(
        &mut self,
        index: usize,
        forecast: Vector<S>,
        activation: Vector<S>,
        is_awake: Mask<S>,
    ) {
        self.min = is_awake.select(self.min.min(forecast), self.min);
        self.max = is_awake.select(self.max.max(forecast), self.max);
        self.sum.add_product(index, forecast, activation);
    }

    /// Returns whether all awake forecasts were finite.
    #[inline(always)]
    fn store_range(&self, stats: &mut RoundStats<S>) -> bool {
        stats.min_forecast = A::reduce_min(self.min);
        stats.max_forecast = A::reduce_max(self.max);
        stats.forecast_sum = self.sum.reduce();
        stats.forecast_sum.is_finite().all()
    }
}

impl<S: Isa, A: LaneAxis> RoundBuffer<S, A> {
    /// Loads a round into the allocated arrays, and returns whether it is valid.
    #[inline(always)]
    pub fn load_points(&mut self, input: RoundInput, vector_count: usize) -> bool {
        // Missing forecasts tend to occur in consecutive rounds, so the dense loader is tried only
        // after a dense round, which also left all activations at 1.
        let is_dense = self.all_awake
            && input.awake.is_none()
            && if A::HAS_ONE_LEARNER
                && vector_count == 1
                && input.forecasts.has_contiguous_experts()
            {
                self.load_dense_points(&input, 1)
            } else if !A::HAS_ONE_LEARNER {
                input
                    .forecasts
                    .get_round_vectors(input.round)
                    .is_some_and(|vectors| self.load_dense_lanes(vectors))
            } else {
                self.load_long_dense_points(&input)
            };
        is_dense || self.load_masked_points(&input)
    }

    /// Recomputes the range and the sum after the forecasts have changed.
    #[inline(always)]
    pub fn refresh_range(&mut self) {
        let mut range = RangeAccumulator::<S, A>::new();
        for (index, &activation) in self.activations.iter().enumerate() {
            range.add_forecast(index, self.forecasts[index], activation, activation.gt(0.0));
        }
        range.store_range(&mut self.stats);
    }

    /// As `load_dense_points`, for one vector per expert.
    #[inline(never)]
    fn load_dense_lanes(&mut self, vectors: &[[f64; LANES]]) -> bool {
        kernel!({
            let (forecasts, stats) = (&mut self.forecasts[..vectors.len()], &mut self.stats);
            let (mut min, mut max) =
                (Vector::splat(f64::INFINITY), Vector::splat(f64::NEG_INFINITY));
            stats.forecast_sum = fold_in_sum_order(
                vectors.len(),
                #[inline(always)]
                |expert, sum| {
                    let forecast = Vector::new(vectors[expert]);
                    (min, max, forecasts[expert]) =
                        (min.min(forecast), max.max(forecast), forecast);
                    sum + forecast
                },
            );
            (stats.min_forecast, stats.max_forecast) = (min, max);
            stats.forecast_sum.is_finite().all()
        })
    }

    #[inline(never)]
    fn load_long_dense_points(&mut self, input: &RoundInput) -> bool {
        kernel!({ self.load_dense_points(input, self.activations.len()) })
    }

    /// Calls `visit(slot, input_forecast, stored_forecast, stored_activation)` for each vector.
    #[inline(always)]
    fn visit_input(
        &mut self,
        input: &RoundInput,
        vector_count: usize,
        mut visit: impl FnMut(AccumulatorSlot, Vector<S>, &mut Vector<S>, &mut Vector<S>),
    ) {
        let gathered_view;
        let (view, round) = if input.forecasts.has_contiguous_experts() {
            (input.forecasts, input.round)
        } else {
            self.gather_points(input);
            gathered_view =
                ArrayView::from_slice(as_scalars(&self.gathered), [1, input.forecasts.shape[1], 1]);
            (&gathered_view, 0)
        };
        let (forecasts, activations) =
            (&mut self.forecasts[..vector_count], &mut self.activations[..vector_count]);
        view.visit_points(
            round,
            vector_count,
            #[inline(always)]
            |slot, forecast| {
                visit(slot, forecast, &mut forecasts[slot.index], &mut activations[slot.index]);
            },
        );
    }

    #[inline(never)]
    fn gather_points(&mut self, input: &RoundInput) {
        kernel!({
            let gathered = ensure_length(&mut self.gathered, self.forecasts.len());
            input.forecasts.load_experts(input.round, 0, gathered);
        });
    }

    /// Returns whether all forecasts are finite.
    #[inline(always)]
    fn load_dense_points(&mut self, input: &RoundInput, vector_count: usize) -> bool {
        let mut range = RangeAccumulator::<S, A>::new();
        self.visit_input(
            input,
            vector_count,
            #[inline(always)]
            |slot, forecast, stored, activation| {
                // Padding lanes repeat an expert, so only the sum must leave them out.
                let activation = if slot.is_last { *activation } else { 1.0.into() };
                range.add_forecast(slot.index, forecast, activation, Mask::splat(true));
                *stored = forecast;
            },
        );
        range.store_range(&mut self.stats)
    }

    /// NaN marks a sleeping expert. No branch depends on which experts sleep.
    #[inline(never)]
    fn load_masked_points(&mut self, input: &RoundInput) -> bool {
        kernel!({
            let mut is_valid = Mask::splat(true);
            if let Some(awake) = input.awake {
                awake.load_experts(input.round, 0, &mut self.activations);
                for activation in &self.activations {
                    is_valid = is_valid & activation.ge(0.0) & activation.le(1.0);
                }
            }
            let is_padding = !A::get_valid_lanes(self.expert_count);
            let (mut range, mut activation_sum) =
                (RangeAccumulator::<S, A>::new(), ExpertSum::<S, A>::new());
            let mut has_sleeping = Mask::splat(false);
            self.visit_input(
                input,
                self.activations.len(),
                #[inline(always)]
                |slot, forecast, stored, activation| {
                    let is_padding = is_padding & Mask::splat(slot.is_last);
                    let given = if input.awake.is_some() { *activation } else { 1.0.into() };
                    *activation = compute_activation(given, forecast.is_nan() | is_padding);
                    let is_awake = activation.gt(0.0);
                    *stored = is_awake.select(forecast, 1.0);
                    range.add_forecast(slot.index, *stored, *activation, is_awake);
                    activation_sum.add(slot.index, *activation);
                    has_sleeping = has_sleeping | (activation.lt(1.0) & !is_padding);
                },
            );
            self.stats.activation_sum = activation_sum.reduce();
            self.stats.is_dense = !A::reduce_any(has_sleeping);
            self.all_awake = !has_sleeping.any();
            range.store_range(&mut self.stats) && is_valid.all()
        })
    }
}

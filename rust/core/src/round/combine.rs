//! The weighted mean of a round's forecasts and its linearized costs, for each kind of forecast.

use super::{PredictionScores, Round, ScoredPrediction};
use crate::loss::{ForecastKind, ROUNDING_TOLERANCE};
use crate::quantiles::{LevelGrid, LinearPool};
use crate::simd::{Isa, LaneAxis, Vector, as_scalars, as_scalars_mut, dot, kernel};

impl<S: Isa, A: LaneAxis> Round<'_, S, A> {
    /// Writes the mean of the forecasts under `weights`, whose sum is `weight_sum`.
    #[inline(always)]
    pub fn compute_weighted_mean(
        &self,
        weights: &[Vector<S>],
        weight_sum: Vector<S>,
        prediction: &mut [f64],
    ) {
        if A::HAS_ONE_LEARNER && !self.has_points() {
            return self.combine_vector_forecasts(weights, weight_sum.first(), prediction);
        }
        let mean = A::dot(weights, &self.forecasts[..weights.len()]) / weight_sum;
        A::store_entry(prediction, 0, self.clamp_to_range(mean));
    }

    /// Returns the unweighted mean of the awake experts' point forecasts.
    #[inline(always)]
    pub fn compute_point_baseline(&self) -> Vector<S> {
        self.clamp_to_range(
            A::broadcast(self.stats.forecast_sum) / A::broadcast(self.stats.activation_sum),
        )
    }

    /// Rounding must not take a mean outside its terms, so that equal forecasts give no regret.
    #[inline(always)]
    fn clamp_to_range(&self, mean: Vector<S>) -> Vector<S> {
        mean.clamp(A::broadcast(self.stats.min_forecast), A::broadcast(self.stats.max_forecast))
    }

    #[inline(never)]
    pub(super) fn combine_vector_forecasts(
        &self,
        weights: &[Vector<S>],
        weight_sum: f64,
        prediction: &mut [f64],
    ) {
        let layout = self.objective.layout;
        if let Some(grid) = &self.objective.linear_pool_grid {
            return self.pool_quantiles(grid, weights, weight_sum, prediction);
        }
        // The counterpart of `clamp_to_range`.
        if let Some(expert) = self.unanimous_expert_index {
            for (index, entry) in prediction.iter_mut().enumerate() {
                *entry = layout.get_entry(self.forecasts, expert, index);
            }
            return;
        }
        let max_entry = match self.objective.kind {
            ForecastKind::LogDensity => {
                return prediction[0] = self.pool_densities(weights, weight_sum);
            }
            ForecastKind::Point | ForecastKind::Quantiles => f64::INFINITY,
            ForecastKind::Probabilities | ForecastKind::Cdf => 1.0,
        };
        layout.compute_weighted_mean(self.forecasts, weights, weight_sum, max_entry, prediction);
    }

    /// Writes the quantiles of the linear pool.
    fn pool_quantiles(
        &self,
        grid: &LevelGrid,
        weights: &[Vector<S>],
        weight_sum: f64,
        prediction: &mut [f64],
    ) {
        let (layout, mut pool) = (self.objective.layout, LinearPool::new(grid));
        for (expert, weight) in as_scalars(weights)[..self.expert_count].iter().enumerate() {
            pool.add_component(weight / weight_sum, |index| {
                layout.get_entry(self.forecasts, expert, index)
            });
        }
        pool.write_quantiles::<S>(prediction);
    }

    /// The case of `linearize_costs` for the linear pool of quantiles.
    fn linearize_pool_costs(
        &self,
        grid: &LevelGrid,
        (scores, index): (&PredictionScores<S>, usize),
        costs: &mut [f64],
    ) {
        let layout = self.objective.layout;
        let [prediction, gradient] = [&scores.predictions, &scores.gradients].map(|values| {
            Vec::from_iter(
                (0..grid.level_count).map(|entry| layout.get_entry(values, index, entry)),
            )
        });
        let get_quantile = |expert, entry| layout.get_entry(self.forecasts, expert, entry);
        let (costs, padding) = costs.split_at_mut(self.expert_count);
        padding.fill(0.0);
        LinearPool::new(grid).linearize_costs::<S>(&prediction, &gradient, &get_quantile, costs);
    }

    /// Returns the log density of the linear pool.
    fn pool_densities(&self, weights: &[Vector<S>], weight_sum: f64) -> f64 {
        kernel!({
            let sum = dot(self.densities, weights).sum();
            if sum > 1e-100 * weight_sum.max(1e-100) {
                return self.stats.max_forecast.first() + (sum / weight_sum).ln();
            }
            // All experts with a weight are far below the largest density.
            let mut max = Vector::splat(f64::MIN);
            for (&forecast, weight) in self.forecasts.iter().zip(weights) {
                max = weight.gt(0.0).select(max.max(forecast), max);
            }
            let (shift, mut sum) = (max.reduce_max(), Vector::zero());
            for (&forecast, &weight) in self.forecasts.iter().zip(weights) {
                sum = (forecast - shift).min(0.0).exp_bounded().mul_add(weight, sum);
            }
            shift + (sum.sum() / weight_sum).ln()
        })
    }

    /// Returns the rounding error that the difference between the prediction's cost and an expert's
    /// may have. `cost` is the former, and is linearized if `is_linearized`.
    #[inline(always)]
    pub fn estimate_cost_error(
        &self,
        scored: &ScoredPrediction<S>,
        cost: Vector<S>,
        is_linearized: bool,
    ) -> Vector<S> {
        let magnitude = if self.has_points() {
            let error = self.estimate_rounding_error(A::broadcast(scored.prediction));
            if is_linearized {
                return error;
            }
            let mut slope = scored.gradient.abs();
            if slope.eq(0.0).any()
                && let (Some(loss), false) = (self.point_loss, self.has_nonlinear_generator)
            {
                // The prediction is exact, but the experts' costs are still rounded.
                std::hint::cold_path();
                let at_min = loss.compute_derivative(self.stats.min_forecast, scored.outcome);
                let at_max = loss.compute_derivative(self.stats.max_forecast, scored.outcome);
                slope = slope.eq(0.0).select(at_min.abs().max(at_max.abs()), slope);
            }
            let error = error.mul_add(slope, cost * ROUNDING_TOLERANCE);
            return error.is_finite().select(error, 0.0);
        } else {
            cost.first().abs() + self.estimate_cost_magnitude(scored)
        };
        Vector::splat(if magnitude.is_finite() { magnitude * ROUNDING_TOLERANCE } else { 0.0 })
    }

    /// For forecasts other than points: returns the size of the terms that may cancel in a cost.
    #[inline(never)]
    fn estimate_cost_magnitude(&self, scored: &ScoredPrediction<S>) -> f64 {
        let (objective, cost) = (self.objective, scored.cost.first().abs());
        match (objective.kind, scored.source) {
            (ForecastKind::Quantiles, Some((source, index))) => {
                let [first, last] = [0, objective.forecast_width - 1]
                    .map(|entry| scored.get_entry(objective.layout, entry).abs());
                let loss = source.losses.lanes()[index];
                cost + first.max(last) * if loss > 0.0 { cost / loss } else { 0.0 }
            }
            (ForecastKind::LogDensity, _) => 0.0,
            _ => cost,
        }
    }

    /// For forecasts other than points: writes each expert's cost on the tangent at the prediction.
    /// Returns the prediction's own cost on that tangent, and the scale of both.
    #[inline(never)]
    pub fn linearize_costs(
        &self,
        scored: &ScoredPrediction<S>,
        costs: &mut [Vector<S>],
    ) -> (f64, f64) {
        kernel!({
            if self.objective.kind == ForecastKind::LogDensity {
                // The pool is linear in the densities, which are taken relative to its own.
                let pool = scored.prediction.first().max(f64::MIN);
                for (cost, &forecast) in costs.iter_mut().zip(self.forecasts) {
                    *cost = (forecast - pool).min(230.0).exp_bounded();
                }
                return (f64::from(pool > f64::MIN), scored.gradient.first().max(-1e40));
            }
            let (source, index) = scored.source.expect("vector forecasts have scores");
            if let Some(grid) = &self.objective.linear_pool_grid {
                self.linearize_pool_costs(grid, (source, index), as_scalars_mut(costs));
                return (0.0, 1.0);
            }
            let only_entry = self.objective.is_local.then_some(scored.outcome.first() as usize);
            let learner_cost = self.objective.layout.compute_dot_products(
                self.forecasts,
                &source.predictions,
                &source.gradients,
                index,
                only_entry,
                costs,
            );
            (learner_cost, 1.0)
        })
    }
}

//! A loss and a generator, instantiated for one forecast width and layout.

use std::sync::Arc;

use super::{ForecastKind, Loss, LossSpec, OutcomeDomain, Pinball, PointLoss, QuantilePool};
use crate::array::{ClassRows, ForecastLayout};
use crate::error::{Error, Result};
use crate::generator::{Generator, GeneratorSpec};
use crate::quantiles::LevelGrid;
use crate::simd::{Isa, Reduction, Vector};
use crate::substitution::{Game, IntervalBounds, SubstitutionProblem};

/// The largest cost u(loss) that is accepted by the rules that square costs.
pub(crate) const MAX_COST: f64 = 1e140;

/// Scratch buffers take about 1 kB per entry of a forecast.
const MAX_FORECAST_WIDTH: usize = 1_000_000;

/// From this class count on, a single round has its classes in the lanes. The expert count does
/// not affect the layout, so that adding experts never changes it.
const MIN_CLASS_COUNT_FOR_CLASS_LANES: usize = 24;

/// Entries of a forecast that an error message shows.
const MAX_DISPLAYED_ENTRIES: usize = 6;

#[derive(Clone)]
pub(crate) struct Objective<S: Isa> {
    pub loss: Arc<dyn Loss<S>>,
    pub generator: Arc<dyn Generator<S>>,
    pub forecast_width: usize,
    pub layout: ForecastLayout,
    pub kind: ForecastKind,
    pub domain: OutcomeDomain,
    /// False for the ordinary sum, in which costs equal losses.
    pub has_nonlinear_generator: bool,
    /// See `Loss::is_local`.
    pub is_local: bool,
    /// `Some` if and only if `kind` is `ForecastKind::Point`.
    pub point_loss: Option<PointLoss<S>>,
    /// `Some` if quantile forecasts are combined by the linear pool.
    pub linear_pool_grid: Option<Arc<LevelGrid>>,
    loss_spec: Arc<LossSpec>,
    generator_spec: GeneratorSpec,
}

impl<S: Isa> Objective<S> {
    /// Returns the objective in `ForecastLayout::ExpertsInLanes`.
    pub fn new(loss: &LossSpec, generator: &GeneratorSpec, forecast_width: usize) -> Result<Self> {
        let layout = ForecastLayout::ExpertsInLanes(forecast_width);
        Self::from_specs(Arc::new(loss.clone()), generator, layout)
    }

    /// Returns the objective with other losses of the same kind, in the layout that is fastest for
    /// one round at a time. Lane i of `point_loss` has the parameter of `losses[i]`, or of the last.
    pub fn with_lane_losses(&self, losses: &[LossSpec]) -> Result<Self> {
        let layout = if self.kind == ForecastKind::Probabilities
            && self.forecast_width >= MIN_CLASS_COUNT_FOR_CLASS_LANES
        {
            ForecastLayout::ClassesInLanes(ClassRows { class_count: self.forecast_width })
        } else {
            ForecastLayout::ExpertsInLanes(self.forecast_width)
        };
        let mut objective =
            Self::from_specs(Arc::new(losses[0].clone()), &self.generator_spec, layout)?;
        if let Some(point_loss) = &mut objective.point_loss {
            point_loss.parameter = Vector::new(std::array::from_fn(|lane| {
                let lane_loss = losses[lane.min(losses.len() - 1)].build_point_loss::<S>();
                lane_loss.map_or(f64::NAN, |loss| loss.parameter.first())
            }));
        }
        Ok(objective)
    }

    /// Returns the objective in `ForecastLayout::ExpertsInLanes`, with one vector per entry. That
    /// layout also serves for rounds or learners in the lanes.
    pub fn with_expert_lanes(&self) -> Result<Self> {
        self.convert()
    }

    /// Like `with_expert_lanes`, for vectors of the type `W`.
    pub fn convert<W: Isa>(&self) -> Result<Objective<W>> {
        let layout = ForecastLayout::ExpertsInLanes(self.forecast_width);
        Objective::from_specs(Arc::clone(&self.loss_spec), &self.generator_spec, layout)
    }

    fn from_specs(
        loss_spec: Arc<LossSpec>,
        generator_spec: &GeneratorSpec,
        layout: ForecastLayout,
    ) -> Result<Self> {
        let forecast_width = layout.get_forecast_width();
        if forecast_width > MAX_FORECAST_WIDTH {
            return Err(Error::invalid_input(format!(
                "a forecast must have at most {MAX_FORECAST_WIDTH} entries, got {forecast_width}"
            )));
        }
        let loss = loss_spec.build_loss::<S>(layout.has_classes_in_lanes());
        if forecast_width == 0 || !loss.supports_width(forecast_width) {
            return Err(Error::invalid_input(format!(
                "{} loss does not support forecasts with {forecast_width} entries",
                loss_spec.get_name()
            )));
        }
        let generator = generator_spec.build_generator();
        let linear_pool_grid = match &*loss_spec {
            LossSpec::Pinball(Pinball { levels, pool: QuantilePool::Linear })
                if levels.len() > 1 =>
            {
                Some(Arc::new(LevelGrid::new::<S::Narrow>(levels)))
            }
            _ => None,
        };
        Ok(Self {
            linear_pool_grid,
            forecast_width,
            layout,
            kind: loss.get_kind(),
            domain: loss.get_outcome_domain(forecast_width),
            has_nonlinear_generator: generator.get_power() != Some(1.0),
            is_local: loss.is_local(),
            point_loss: loss_spec.build_point_loss(),
            loss,
            generator,
            loss_spec,
            generator_spec: generator_spec.clone(),
        })
    }

    /// Returns the value to which the loss raises smaller class probabilities.
    pub fn get_probability_floor(&self) -> f64 {
        if let LossSpec::Log(loss) = &*self.loss_spec { loss.floor } else { 0.0 }
    }

    /// Returns the substitution problem of `game`, which must be the game of `self.loss`.
    #[inline(always)]
    pub fn build_problem<'a>(
        &'a self,
        game: &'a dyn Game<S>,
        bounds: IntervalBounds,
        reduction: Reduction,
    ) -> SubstitutionProblem<'a, S> {
        SubstitutionProblem {
            generator: &*self.generator,
            layout: self.layout,
            game,
            bounds,
            reduction,
        }
    }

    /// Returns one forecast after normalization, or `None` if it is invalid. Under a point loss,
    /// `forecast` may hold several values, such as one per quantile level.
    #[cold]
    pub fn normalize_forecast(&self, forecast: &[f64]) -> Option<Vec<f64>> {
        let layout = if self.layout.has_classes_in_lanes() {
            self.layout
        } else {
            ForecastLayout::ExpertsInLanes(forecast.len())
        };
        let mut group = vec![Vector::zero(); layout.count_vectors(1)];
        layout.pack_forecasts(forecast, 1, &mut group);
        let is_valid = self.loss.validate_and_normalize(&mut group, self.forecast_width).all();
        is_valid
            .then(|| (0..forecast.len()).map(|entry| layout.get_entry(&group, 0, entry)).collect())
    }

    /// Returns the error message for a forecast that `normalize_forecast` rejects.
    #[cold]
    pub fn describe_invalid_forecast(&self, forecast: &[f64]) -> String {
        let entries: Vec<_> =
            forecast.iter().take(MAX_DISPLAYED_ENTRIES).map(|entry| format!("{entry:?}")).collect();
        let ellipsis = if forecast.len() > entries.len() { ", ..." } else { "" };
        let received = match &entries[..] {
            [entry] => entry.clone(),
            _ => format!("({}{ellipsis})", entries.join(", ")),
        };
        format!("forecast must be {}, got {received}", self.loss.describe_constraint())
    }
}

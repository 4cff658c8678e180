//! The layout of one round's forecasts in vectors. A forecast group is the vectors that hold the
//! forecasts of up to eight experts.

mod class_lanes;
mod expert_lanes;

pub(crate) use class_lanes::ClassRows;

use crate::array::ArrayView;
use crate::simd::{Isa, LANES, Mask, Vector, as_scalars, unrolled};

#[derive(Clone, Copy)]
pub(crate) enum ForecastLayout {
    /// A group has one vector per entry, with experts in the lanes. The field is the forecast
    /// width. Padding lanes repeat an expert.
    ExpertsInLanes(usize),
    /// A group has one row of vectors per expert, so that few experts waste no lanes.
    ClassesInLanes(ClassRows),
}

impl ForecastLayout {
    #[inline(always)]
    pub fn get_forecast_width(self) -> usize {
        match self {
            Self::ExpertsInLanes(width) => width,
            Self::ClassesInLanes(rows) => rows.class_count,
        }
    }

    /// Returns the number of vectors that one forecast spans. Other forecasts may share them.
    #[inline(always)]
    pub fn get_vectors_per_forecast(self) -> usize {
        match self {
            Self::ExpertsInLanes(width) => width,
            Self::ClassesInLanes(rows) => rows.get_vectors_per_row(),
        }
    }

    #[inline(always)]
    pub fn has_classes_in_lanes(self) -> bool {
        matches!(self, Self::ClassesInLanes(_))
    }

    /// Returns the number of vectors that hold `expert_count` forecasts.
    #[inline(always)]
    pub fn count_vectors(self, expert_count: usize) -> usize {
        match self {
            Self::ExpertsInLanes(width) => expert_count.div_ceil(LANES) * width,
            Self::ClassesInLanes(rows) => expert_count * rows.get_vectors_per_row(),
        }
    }

    /// Fills `output` with the forecasts of a round, from `first_expert` on.
    #[inline(always)]
    pub fn load_round<S: Isa>(
        self,
        view: &ArrayView,
        round: usize,
        first_expert: usize,
        output: &mut [Vector<S>],
    ) {
        match self {
            Self::ExpertsInLanes(_) => view.load_experts(round, first_expert, output),
            Self::ClassesInLanes(rows) => rows.load_round(view, round, first_expert, output),
        }
    }

    /// Writes `values`, of shape (`forecast_count`, forecast width), to one group.
    #[inline(always)]
    pub fn pack_forecasts<S: Isa>(
        self,
        values: &[f64],
        forecast_count: usize,
        group: &mut [Vector<S>],
    ) {
        match self {
            Self::ExpertsInLanes(width) => {
                unrolled!(width, {
                    expert_lanes::pack_forecasts(values, forecast_count, &mut group[..width]);
                });
            }
            Self::ClassesInLanes(rows) => {
                let view = ArrayView::from_slice(values, [1, forecast_count, rows.class_count]);
                rows.load_round(&view, 0, 0, group);
            }
        }
    }

    /// Returns one entry of one expert's forecast.
    #[inline(always)]
    pub fn get_entry<S: Isa>(
        self,
        forecasts: &[Vector<S>],
        expert: usize,
        entry_index: usize,
    ) -> f64 {
        as_scalars(forecasts)[match self {
            Self::ExpertsInLanes(width) => {
                (expert / LANES * width + entry_index) * LANES + expert % LANES
            }
            Self::ClassesInLanes(rows) => expert * rows.get_vectors_per_row() * LANES + entry_index,
        }]
    }

    /// Returns the experts of a group whose entries are all NaN.
    #[inline(always)]
    pub fn find_missing<S: Isa>(self, group: &[Vector<S>]) -> Mask<S> {
        match self {
            Self::ExpertsInLanes(_) => expert_lanes::find_missing(group),
            Self::ClassesInLanes(rows) => rows.find_missing(group),
        }
    }

    /// Sets all entries to `value` for the experts that are not in `is_kept`.
    #[inline(always)]
    pub fn fill_masked<S: Isa>(self, group: &mut [Vector<S>], is_kept: Mask<S>, value: f64) {
        match self {
            Self::ExpertsInLanes(_) => expert_lanes::fill_masked(group, is_kept, value),
            Self::ClassesInLanes(rows) => rows.fill_masked(group, is_kept, value),
        }
    }

    /// Multiplies each forecast by its lane of `factors`, and clamps it to ±`max_value`.
    #[inline(always)]
    pub fn scale_forecasts<S: Isa>(
        self,
        group: &mut [Vector<S>],
        factors: Vector<S>,
        max_value: Vector<S>,
    ) {
        for (expert, row) in group.chunks_mut(self.get_vectors_per_forecast()).enumerate() {
            let factor = if self.has_classes_in_lanes() {
                as_scalars(&[factors])[expert].into()
            } else {
                factors
            };
            for entry in row {
                *entry = (*entry * factor).clamp(-max_value, max_value);
            }
        }
    }

    /// Writes the mean of `forecasts` under `weights`, which sum to `weight_sum`, capped at
    /// `max_value`.
    #[inline(always)]
    pub fn compute_weighted_mean<S: Isa>(
        self,
        forecasts: &[Vector<S>],
        weights: &[Vector<S>],
        weight_sum: f64,
        max_value: f64,
        output: &mut [f64],
    ) {
        match self {
            Self::ExpertsInLanes(_) => expert_lanes::compute_weighted_mean(
                forecasts, weights, weight_sum, max_value, output,
            ),
            Self::ClassesInLanes(rows) => {
                rows.compute_weighted_mean(forecasts, weights, weight_sum, max_value, output);
            }
        }
    }

    /// Writes each expert's dot product with one gradient, and returns that of one prediction.
    ///
    /// `predictions` and `gradients` are one group each, and `prediction_index` selects from both.
    /// Equal forecasts get equal products. `nonzero_entry`, if known, is the only entry with a
    /// nonzero derivative.
    #[inline(always)]
    pub fn compute_dot_products<S: Isa>(
        self,
        forecasts: &[Vector<S>],
        predictions: &[Vector<S>],
        gradients: &[Vector<S>],
        prediction_index: usize,
        nonzero_entry: Option<usize>,
        output: &mut [Vector<S>],
    ) -> f64 {
        match self {
            Self::ExpertsInLanes(_) => expert_lanes::compute_dot_products(
                forecasts,
                predictions,
                gradients,
                prediction_index,
                nonzero_entry,
                output,
            ),
            Self::ClassesInLanes(rows) => rows.compute_dot_products(
                forecasts,
                predictions,
                gradients,
                prediction_index,
                nonzero_entry,
                output,
            ),
        }
    }
}

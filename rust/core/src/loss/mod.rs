//! Losses.
//!
//! Forecasts are passed as consecutive forecast groups of `forecast_width` vectors each. The lanes
//! of a group are experts, rounds or observations, as the caller chooses.

mod brier;
mod class;
mod class_rows;
mod crps;
mod distance;
mod domain;
mod linear;
mod log;
mod log_density;
mod objective;
mod percentage;
mod pinball;
mod point;
mod spherical;

use std::sync::Arc;

use serde::Deserialize;

use crate::simd::{Isa, Mask, Vector, kernel};
use crate::substitution::Game;
use class::{ClassLoss, Classes};
use class_rows::ClassLaneLoss;

pub(crate) use class::select_by_index;
pub(crate) use domain::OutcomeDomain;
pub(crate) use log::Log;
pub(crate) use objective::{MAX_COST, Objective};
pub(crate) use pinball::{Pinball, QuantilePool, compute_pinball_derivative};
pub(crate) use point::PointLossFormula;

/// Values whose relative difference is smaller count as equal.
pub(crate) const ROUNDING_TOLERANCE: f64 = 1e-14;

macro_rules! register_losses {
    (
        point { $($point:ident($point_type:ty),)* }
        class { $($class:ident($class_type:ty),)* }
        other { $($other:ident($other_type:ty),)* }
    ) => {
        /// A loss and its parameters, tagged by `name` in snake case.
        #[derive(Clone, Debug, Deserialize)]
        #[serde(tag = "name", rename_all = "snake_case")]
        pub enum LossSpec {
            $($point($point_type),)*
            $($class($class_type),)*
            $($other($other_type),)*
        }

        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(crate) enum PointLossKind {
            $($point,)*
        }

        impl LossSpec {
            /// `has_classes_in_lanes` selects `ForecastLayout::ClassesInLanes` for a class loss.
            fn build_loss<S: Isa>(&self, has_classes_in_lanes: bool) -> Arc<dyn Loss<S>> {
                match self {
                    $(Self::$point(formula) => formula.clone().into_loss(),)*
                    $(Self::$class(formula) => build_class_loss(formula, has_classes_in_lanes),)*
                    $(Self::$other(loss) => Arc::new(loss.clone()),)*
                }
            }

            pub(crate) fn build_point_loss<S: Isa>(&self) -> Option<PointLoss<S>> {
                match self {
                    $(Self::$point(formula) => Some(PointLoss {
                        kind: PointLossKind::$point,
                        parameter: formula.get_parameter()?.into(),
                    }),)*
                    _ => None,
                }
            }

            /// Returns the name of the variant, for error messages.
            pub(crate) fn get_name(&self) -> &'static str {
                match self {
                    $(Self::$point(_) => stringify!($point),)*
                    $(Self::$class(_) => stringify!($class),)*
                    $(Self::$other(_) => stringify!($other),)*
                }
            }
        }

        impl<S: Isa> PointLoss<S> {
            #[inline(always)]
            pub fn compute_loss(&self, forecast: Vector<S>, outcome: Vector<S>) -> Vector<S> {
                match self.kind {
                    $(PointLossKind::$point => {
                        <$point_type>::compute_loss(self.parameter, forecast, outcome)
                    })*
                }
            }

            /// Returns the derivative of the loss with respect to `forecast`.
            #[inline(always)]
            pub fn compute_derivative(&self, forecast: Vector<S>, outcome: Vector<S>) -> Vector<S> {
                match self.kind {
                    $(PointLossKind::$point => {
                        <$point_type>::compute_derivative(self.parameter, forecast, outcome)
                    })*
                }
            }

            /// Calls `visit(index, loss)` for each vector of `forecasts`, with one branch in all.
            #[inline(always)]
            pub fn visit_losses(
                &self,
                forecasts: &[Vector<S>],
                outcome: Vector<S>,
                mut visit: impl FnMut(usize, Vector<S>),
            ) {
                let parameter = self.parameter;
                match self.kind {
                    $(PointLossKind::$point => {
                        for (index, &forecast) in forecasts.iter().enumerate() {
                            visit(index, <$point_type>::compute_loss(parameter, forecast, outcome));
                        }
                    })*
                }
            }
        }
    };
}

// One line per loss. A `point` type implements `PointLossFormula`, a `class` type implements
// `ClassLoss`, and any `other` type implements `Loss`.
register_losses! {
    point {
        Square(distance::Distance<true>),
        Absolute(distance::Distance<false>),
        Percentage(percentage::Percentage),
        Pinball(Pinball),
    }
    class {
        Log(Log),
        Brier(brier::Brier),
        Spherical(spherical::Spherical),
        Linear(linear::Linear),
    }
    other {
        Crps(crps::Crps),
        LogDensity(log_density::LogDensity),
    }
}

/// Any loss on point forecasts, in a form that a kernel inlines without a virtual call.
#[derive(Clone, Copy)]
pub(crate) struct PointLoss<S: Isa> {
    pub kind: PointLossKind,
    /// The parameter of each lane: the level for pinball loss, and otherwise unused.
    pub parameter: Vector<S>,
}

fn build_class_loss<S: Isa>(
    formula: &(impl ClassLoss + Clone + 'static),
    has_classes_in_lanes: bool,
) -> Arc<dyn Loss<S>> {
    let loss = Classes(formula.clone());
    if const { S::SUBVECTOR_COUNT == 1 } && has_classes_in_lanes {
        Arc::new(ClassLaneLoss(loss))
    } else {
        Arc::new(loss)
    }
}

/// What the entries of one forecast represent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ForecastKind {
    /// One finite number.
    Point,
    Probabilities,
    Quantiles,
    Cdf,
    LogDensity,
}

pub(crate) trait Loss<S: Isa>: Send + Sync {
    fn get_kind(&self) -> ForecastKind;

    fn supports_width(&self, forecast_width: usize) -> bool;

    fn get_outcome_domain(&self, _forecast_width: usize) -> OutcomeDomain {
        OutcomeDomain::REAL
    }

    /// Normalizes `forecasts` in place. Returns the lanes in which every group is valid.
    fn validate_and_normalize(
        &self,
        forecasts: &mut [Vector<S>],
        _forecast_width: usize,
    ) -> Mask<S> {
        kernel!({
            let mut is_valid = Mask::splat(true);
            for entry in forecasts {
                is_valid = is_valid & entry.is_finite();
            }
            is_valid
        })
    }

    /// Returns what `validate_and_normalize` requires, to follow "must be" in an error message.
    fn describe_constraint(&self) -> &'static str {
        "finite"
    }

    /// Writes one vector of losses per forecast group. All groups share `outcome`.
    fn score_forecasts(
        &self,
        forecasts: &[Vector<S>],
        forecast_width: usize,
        outcome: &Vector<S>,
        output: &mut [Vector<S>],
    );

    /// Writes the derivative of one group's loss with respect to each of its entries.
    fn compute_gradient(
        &self,
        group: &[Vector<S>],
        forecast_width: usize,
        outcome: &Vector<S>,
        output: &mut [Vector<S>],
    );

    /// Like `score_forecasts`, with one vector of `outcomes` per group.
    fn score_observations(
        &self,
        forecasts: &[Vector<S>],
        forecast_width: usize,
        outcomes: &[Vector<S>],
        output: &mut [Vector<S>],
    ) {
        kernel!({
            for ((group, outcome), loss) in
                forecasts.chunks_exact(forecast_width).zip(outcomes).zip(output)
            {
                self.score_forecasts(group, forecast_width, outcome, std::slice::from_mut(loss));
            }
        });
    }

    /// Returns whether the outcome is a class and only that class's entry has a nonzero gradient.
    fn is_local(&self) -> bool {
        false
    }

    fn get_game(&self) -> Option<&dyn Game<S>> {
        None
    }

    /// Returns the formula if this is log loss in `ForecastLayout::ExpertsInLanes`, so that the
    /// kernels of Bayes' rule can inline it.
    fn as_log_loss(&self) -> Option<Log> {
        None
    }
}

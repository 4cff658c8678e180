//! Percentage loss, |forecast − outcome|/|outcome|.

use super::OutcomeDomain;
use super::point::{PointLossFormula, compute_sign};
use crate::simd::{Isa, Vector};

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Percentage;

impl PointLossFormula for Percentage {
    #[inline(always)]
    fn compute_loss<S: Isa>(_: Vector<S>, forecast: Vector<S>, outcome: Vector<S>) -> Vector<S> {
        (forecast - outcome).abs() * (1.0 / outcome.abs())
    }

    #[inline(always)]
    fn compute_derivative<S: Isa>(
        _: Vector<S>,
        forecast: Vector<S>,
        outcome: Vector<S>,
    ) -> Vector<S> {
        compute_sign(forecast - outcome) * (1.0 / outcome.abs())
    }

    fn get_outcome_domain(&self) -> OutcomeDomain {
        OutcomeDomain::NonZero
    }
}

//! The outcomes for which a loss is defined.

use crate::error::Error;
use crate::simd::{Isa, LANES, Mask, Vector, kernel};

#[derive(Clone, Copy)]
pub(crate) enum OutcomeDomain {
    /// The integers from 0 to the class count, exclusive.
    Classes(usize),
    /// A closed interval.
    Interval(f64, f64),
    NonZero,
}

impl OutcomeDomain {
    pub const REAL: Self = Self::Interval(f64::MIN, f64::MAX);

    /// Returns the lanes whose outcome is in the domain or is NaN, which marks a missing outcome.
    #[inline(always)]
    pub fn contains<S: Isa>(self, outcome: Vector<S>) -> Mask<S> {
        match self {
            Self::Classes(class_count) => {
                let nearest_class = outcome.clamp(0.0, (class_count - 1) as f64).floor();
                !(nearest_class.lt(outcome) | nearest_class.gt(outcome))
            }
            Self::Interval(low, high) => !(outcome.lt(low) | outcome.gt(high)),
            Self::NonZero => !(outcome.abs().eq(f64::INFINITY) | outcome.eq(0.0)),
        }
    }

    pub fn contains_all<S: Isa>(self, outcomes: &[Vector<S>]) -> bool {
        kernel!({
            let mut is_contained = Mask::splat(true);
            for &outcome in outcomes {
                is_contained = is_contained & self.contains(outcome);
            }
            is_contained.all()
        })
    }

    /// Returns the index of the first outcome that `contains` rejects.
    #[inline(never)]
    pub fn find_invalid<S: Isa>(self, outcomes: &[f64]) -> Option<usize> {
        kernel!({
            let (vectors, rest) = outcomes.as_chunks::<LANES>();
            for (index, &lanes) in vectors.iter().enumerate() {
                if let Some(lane) = (!self.contains(Vector::<S>::new(lanes))).first_true() {
                    return Some(index * LANES + lane);
                }
            }
            for (index, &outcome) in rest.iter().enumerate() {
                if !self.contains(Vector::<S>::splat(outcome)).all() {
                    return Some(vectors.len() * LANES + index);
                }
            }
            None
        })
    }

    #[cold]
    pub fn build_outcome_error(self, outcome: f64) -> Box<Error> {
        let constraint = match self {
            _ if outcome.is_infinite() => "finite, or NaN if it is missing".into(),
            Self::Classes(class_count) => format!("a class from 0 to {}", class_count - 1),
            Self::Interval(low, high) => format!("within the bounds [{low}, {high}]"),
            Self::NonZero => "nonzero under percentage loss".into(),
        };
        Error::invalid_input(format!("outcome must be {constraint}, got {outcome}"))
    }
}

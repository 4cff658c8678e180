//! The range in which a product of eight probabilities is accurate, and the fallback near 1.

use crate::array::ArrayView;
use crate::scan::config::{RoundRange, ScanConfig};
use crate::simd::{Isa, LANES, Mask, Vector, ensure_length, kernel};

/// With a floor above this value, a product of eight probabilities is far from underflow.
pub(in crate::scan) const MIN_PROBABILITY_FLOOR: f64 = 1e-16;
/// With such a floor, a weight below exp(−this) times the largest cannot change the last bit of a
/// prediction within eight rounds.
pub(in crate::scan) const MAX_RELATIVE_NEG_LOG_WEIGHT: f64 = 380.0;
/// The logarithm of a larger product has too few significant digits.
pub(in crate::scan) const MAX_ACCURATE_PRODUCT: f64 = 0.9999;

/// Returns the summed costs of one vector of experts over the rounds that are due in `rounds`, by
/// loading and scoring them again. `is_awake(round_index)` selects the experts that count.
#[cold]
#[inline(never)]
pub(in crate::scan) fn rescore_experts<S: Isa>(
    config: &ScanConfig<S>,
    view: &ArrayView,
    rounds: RoundRange,
    vector_index: usize,
    scratch: &mut Vec<Vector<S>>,
    is_awake: impl Fn(usize) -> Mask<S>,
) -> Vector<S> {
    kernel!({
        let (loss, width) = (&config.objective.loss, view.shape[2]);
        let (group, mut sum) = (ensure_length(scratch, width), Vector::zero());
        for round_index in 0..rounds.count {
            let (due_round, outcome) = config.get_due_outcome(rounds.first + round_index);
            if outcome >= 0.0 {
                let mut cost = [Vector::zero()];
                view.load_experts(due_round, vector_index * LANES, group);
                loss.validate_and_normalize(group, width);
                loss.score_forecasts(group, width, &outcome.into(), &mut cost);
                sum += is_awake(round_index).select(cost[0], 0.0);
            }
        }
        sum
    })
}

//! The settings of a scan, and the ranges of rounds and experts that its kernels process.

use std::ops::Range;

use crate::array::ArrayView;
use crate::batch::Batch;
use crate::forecaster::AaParameters;
use crate::kernel_choice::Kernel;
use crate::loss::{ForecastKind, Log, MAX_COST, Objective};
use crate::rule::Hedge;
use crate::rule::hedge::MAX_SCALED_COMMON_COST;
use crate::simd::{Isa, LANES, Mask, Vector};
use crate::substitution::{Game, IntervalBounds, SubstitutionMethod};

/// The index of the first round that needs the sequential kernel.
pub(super) type FallbackRound = usize;

/// What is fixed when a scan is selected.
pub(super) struct ScanSettings<S: Isa> {
    pub kernel: Kernel,
    pub objective: Objective<S>,
    pub parameters: AaParameters,
    pub delay: usize,
}

impl<S: Isa> ScanSettings<S> {
    /// Returns `None` unless the loss has a game with bounds.
    pub fn create_config<'a>(
        &'a self,
        batch: &'a Batch<'a>,
        eta: f64,
        has_zero_prior: bool,
    ) -> Option<ScanConfig<'a, S>> {
        let game = self.objective.loss.get_game()?;
        let uses_products =
            matches!(self.kernel, Kernel::ScanBayesRoundLanes | Kernel::ScanBayesExpertLanes);
        // The minimum cost reveals a common cost that would absorb the differences between the
        // experts, unless it may belong to an expert without weight.
        let max_cost =
            if has_zero_prior { MAX_COST.min(MAX_SCALED_COMMON_COST / eta) } else { MAX_COST };
        Some(ScanConfig {
            objective: &self.objective,
            game,
            bounds: game.get_bounds()?,
            method: self.parameters.method,
            rule: &self.parameters.rule,
            eta,
            product_loss: self.objective.loss.as_log_loss().filter(|_| uses_products),
            max_cost,
            batch,
            delay: Some(self.delay),
        })
    }
}

/// What the kernels read while they process a range of rounds.
#[derive(Clone, Copy)]
pub(super) struct ScanConfig<'a, S: Isa> {
    pub objective: &'a Objective<S>,
    pub game: &'a dyn Game<S>,
    pub bounds: IntervalBounds,
    pub method: SubstitutionMethod,
    pub rule: &'a Hedge,
    pub eta: f64,
    /// The loss, if the kernel multiplies probabilities instead of adding costs.
    pub product_loss: Option<Log>,
    /// A round in which an expert's cost reaches this value needs the sequential kernel.
    pub max_cost: f64,
    pub batch: &'a Batch<'a>,
    /// Round t − `delay` is learned after round t is predicted. `None` while no outcome is due.
    pub delay: Option<usize>,
}

impl<S: Isa> ScanConfig<'_, S> {
    /// Returns the config for the rounds from `round` on, and the round before which it is valid.
    pub fn start_at_round(&self, round: usize) -> (Self, usize) {
        match self.delay {
            Some(delay) if round < delay => (Self { delay: None, ..*self }, delay),
            _ => (*self, usize::MAX),
        }
    }

    /// Returns the outcomes of `rounds`, and the lanes that have one.
    #[inline(always)]
    pub fn load_outcomes(&self, rounds: RoundRange) -> (Vector<S>, Mask<S>) {
        let mut outcomes = [Vector::zero()];
        self.batch.outcomes.load_rounds(rounds.first, rounds.count, 0, &mut outcomes);
        (outcomes[0], !outcomes[0].is_nan() & Mask::first(rounds.count))
    }

    /// Returns the rounds that are learned while `rounds` are predicted.
    #[inline(always)]
    pub fn get_due_rounds(&self, rounds: RoundRange) -> RoundRange {
        RoundRange { first: rounds.first - self.delay.unwrap_or(0), ..rounds }
    }

    /// Returns the outcomes of `get_due_rounds`, and the lanes that have one to learn.
    #[inline(always)]
    pub fn load_due_outcomes(&self, rounds: RoundRange) -> (Vector<S>, Mask<S>) {
        let (outcomes, has_outcome) = self.load_outcomes(self.get_due_rounds(rounds));
        (outcomes, has_outcome & Mask::splat(self.delay.is_some()))
    }

    /// Returns the round that is learned after `round` is predicted, and its outcome or NaN.
    #[inline(always)]
    pub fn get_due_outcome(&self, round: usize) -> (usize, f64) {
        let Some(delay) = self.delay else { return (round, f64::NAN) };
        (round - delay, self.batch.outcomes.get([round - delay, 0, 0]))
    }

    /// Returns whether the certificate needs a mixture column for the outcome itself.
    #[inline(always)]
    pub fn has_outcome_column(&self) -> bool {
        self.objective.kind == ForecastKind::Point && self.delay == Some(0)
    }
}

/// Consecutive rounds that fit in the lanes of one vector.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct RoundRange {
    pub first: usize,
    pub count: usize,
}

impl RoundRange {
    /// Splits `rounds` into ranges of `S::LANES` rounds. The last may be shorter.
    pub fn split_rounds<S: Isa>(
        rounds: Range<usize>,
    ) -> impl ExactSizeIterator<Item = Self> + Send {
        let end = rounds.end;
        rounds.step_by(S::LANES).map(move |first| Self { first, count: S::LANES.min(end - first) })
    }

    /// Returns the rounds in one subvector, or the last round if it has none.
    #[inline(always)]
    pub fn get_subvector_rounds(self, subvector_index: usize) -> Self {
        let offset = (subvector_index * LANES).min(self.count - 1);
        Self { first: self.first + offset, count: LANES.min(self.count - offset) }
    }

    /// Returns the rows of these rounds in `array`, whose first row belongs to `first_row_round`.
    #[inline(always)]
    pub fn slice_rows(self, array: &mut [f64], first_row_round: usize, width: usize) -> &mut [f64] {
        &mut array[(self.first - first_row_round) * width..][..self.count * width]
    }

    /// Returns the first round whose lane is not supported as an error.
    #[inline(always)]
    pub fn check_lanes<S: Isa>(self, is_supported: Mask<S>) -> Result<(), FallbackRound> {
        match (!is_supported & Mask::first(self.count)).first_true() {
            Some(lane) => Err(self.first + lane),
            None => Ok(()),
        }
    }
}

/// Consecutive experts. Both slices have one entry per expert, and may be padded to whole vectors.
pub(super) struct ExpertBlock<'a> {
    pub first_expert: usize,
    /// The negative log weights at the start of the chunk, in cost units.
    pub start_neg_log_weights: &'a [f64],
    /// The costs since the start of the chunk.
    pub cumulative_costs: &'a mut [f64],
}

/// Returns the forecasts of at most `max_count` experts from `first_expert` on.
#[inline(always)]
pub(super) fn slice_forecasts<'a, S: Isa>(
    config: &ScanConfig<'a, S>,
    first_expert: usize,
    max_count: usize,
) -> ArrayView<'a> {
    let forecasts = config.batch.forecasts;
    forecasts.slice_experts(first_expert, max_count.min(forecasts.shape[1] - first_expert))
}

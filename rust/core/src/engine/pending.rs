//! The rounds whose outcomes were not yet due when a delayed batch ended.
//!
//! A batch ends by learning them, since the caller has supplied them. A further delayed batch must
//! not use them early, so it returns to the checkpoint and learns them when they are due.

use crate::array::ArrayView;
use crate::error::{Error, Result};
use crate::learner::LearnerShape;
use crate::memory::ensure_available;
use crate::round::RoundInput;

/// All arrays are empty if there are no such rounds.
#[derive(Clone, Default)]
pub struct PendingRounds {
    /// The state before these rounds were learned, without the totals.
    pub checkpoint: Vec<f64>,
    /// The following arrays have one row per round.
    pub outcomes: Vec<f64>,
    pub records: Vec<f64>,
    pub forecasts: Vec<f64>,
    pub awake: Vec<f64>,
}

impl PendingRounds {
    pub(super) fn with_capacity(round_count: usize, shape: &LearnerShape) -> Result<Self> {
        let row_lengths = [
            1,
            shape.get_record_length(),
            shape.expert_count * shape.forecast_width,
            shape.expert_count,
        ];
        ensure_available(round_count * row_lengths.iter().sum::<usize>() * size_of::<f64>())?;
        let [outcomes, records, forecasts, awake] =
            row_lengths.map(|length| Vec::with_capacity(round_count * length));
        Ok(Self { checkpoint: Vec::new(), outcomes, records, forecasts, awake })
    }

    pub(super) fn push_round(
        &mut self,
        input: RoundInput,
        outcome: f64,
        prediction: &[f64],
        member_predictions: &[f64],
    ) {
        self.outcomes.push(outcome);
        self.records.extend(prediction.iter().chain(member_predictions));
        input.forecasts.copy_round(input.round, &mut self.forecasts);
        match input.awake {
            Some(awake) => awake.copy_round(input.round, &mut self.awake),
            None => self.awake.extend(std::iter::repeat_n(1.0, input.forecasts.shape[1])),
        }
    }

    /// Returns the forecasts and the activations.
    pub(super) fn get_views(&self, shape: &LearnerShape) -> [ArrayView<'_>; 2] {
        let round_count = self.outcomes.len();
        [
            ArrayView::from_slice(
                &self.forecasts,
                [round_count, shape.expert_count, shape.forecast_width],
            ),
            ArrayView::from_slice(&self.awake, [round_count, shape.expert_count, 1]),
        ]
    }

    pub(super) fn validate_lengths(&self, shape: &LearnerShape) -> Result<()> {
        let round_count = self.outcomes.len();
        let is_valid = self.checkpoint.len() == round_count.min(1) * shape.weight_state_length
            && self.records.len() == round_count * shape.get_record_length()
            && self.awake.len() == round_count * shape.expert_count
            && self.forecasts.len() == self.awake.len() * shape.forecast_width;
        is_valid.ok_or_else(|| {
            Error::invalid_input("the pending rounds' lengths do not match the settings")
        })
    }
}

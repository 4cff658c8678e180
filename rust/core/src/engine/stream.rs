//! One round at a time: `predict`, and `update` with an outcome that may be late.
//!
//! Each prediction leaves a record, so that its outcome is scored on what was issued and each
//! ensemble member is credited with what it predicted then. The last round is kept apart from the
//! other records, so a loop that updates right after predicting never hashes or stores anything.

use super::issued::{Fingerprint, IssuedRecord, IssuedRecords};
use crate::error::{Error, Result};
use crate::learner::{Learner, LearnerShape, Observation, TotalsToUpdate};
use crate::round::{MinibatchPosition, RoundInput, is_close};

/// A copy of one round's input.
#[derive(Default)]
struct InputCopy {
    forecasts: Vec<f64>,
    /// Empty if none was given.
    awake: Vec<f64>,
}

impl InputCopy {
    fn copy_input(&mut self, input: RoundInput) {
        self.forecasts.clear();
        self.awake.clear();
        input.forecasts.copy_round(input.round, &mut self.forecasts);
        if let Some(awake) = input.awake {
            awake.copy_round(input.round, &mut self.awake);
        }
    }

    fn equals_input(&self, input: RoundInput) -> bool {
        input
            .awake
            .map_or(self.awake.is_empty(), |awake| awake.equals_round(input.round, &self.awake))
            && input.forecasts.equals_round(input.round, &self.forecasts)
    }

    /// Overwrites the copy.
    fn take_fingerprint(&mut self, forecast_width: usize) -> Fingerprint {
        Fingerprint::from_input(&mut self.forecasts, &mut self.awake, forecast_width)
    }
}

pub(super) struct Stream {
    forecast_width: usize,
    level_count: usize,
    records: IssuedRecords,
    last_input: InputCopy,
    /// The prediction and member predictions for the round that the learner predicted last.
    last_record: Vec<f64>,
    /// Whether `predict` issued `last_record` for `last_input`, and the learner has done nothing
    /// since. The record is then not in `records`.
    holds_last_round: bool,
    last_round_id: Option<String>,
}

impl Stream {
    pub fn new(shape: &LearnerShape) -> Self {
        Self {
            forecast_width: shape.forecast_width,
            level_count: shape.level_count,
            records: IssuedRecords::new(shape.get_record_length()),
            last_input: InputCopy::default(),
            last_record: vec![0.0; shape.get_record_length()],
            holds_last_round: false,
            last_round_id: None,
        }
    }

    /// Moves the last round to `records`. It must be called before the learner is used otherwise.
    pub fn release_last_round(&mut self) {
        if std::mem::take(&mut self.holds_last_round) {
            let fingerprint = self.last_input.take_fingerprint(self.forecast_width);
            self.records.insert_record(
                self.last_round_id.take(),
                fingerprint,
                self.last_record.clone(),
            );
        }
    }

    /// Writes `last_record`, and returns whether an expert is awake.
    fn predict_input(&mut self, learner: &mut dyn Learner, input: RoundInput) -> Result<bool> {
        let has_awake = learner.load_round(input)?;
        if has_awake {
            let (prediction, member_predictions) =
                self.last_record.split_at_mut(self.forecast_width);
            learner.predict_round(prediction, member_predictions);
        } else {
            self.last_record.fill(f64::NAN);
        }
        Ok(has_awake)
    }

    pub fn predict(
        &mut self,
        learner: &mut dyn Learner,
        input: RoundInput,
        round_id: Option<String>,
    ) -> Result<&[f64]> {
        self.release_last_round();
        let has_awake = self.predict_input(learner, input)?;
        learner.get_shape().kernel.count_rounds(1);
        if let Some(index) =
            round_id.as_deref().and_then(|round_id| self.records.find_by_id(round_id))
        {
            self.records.remove_record(index);
        }
        if has_awake || round_id.is_some() {
            self.last_input.copy_input(input);
            (self.holds_last_round, self.last_round_id) = (true, round_id);
        }
        Ok(&self.last_record[..self.forecast_width])
    }

    /// Returns whether the outcome was learned.
    pub fn update(
        &mut self,
        learner: &mut dyn Learner,
        input: RoundInput,
        outcome: f64,
        prediction: Option<&[f64]>,
        round_id: Option<&str>,
    ) -> Result<bool> {
        let is_last_round = self.holds_last_round
            && self.last_round_id.as_deref() == round_id
            && (round_id.is_some() || self.records.is_empty())
            && prediction.is_none_or(|prediction| are_close(prediction, &self.last_record))
            && self.last_input.equals_input(input);
        if is_last_round {
            let is_learned =
                self.learn_outcome(learner, outcome, prediction, &self.last_record, true)?;
            self.holds_last_round = false;
            return Ok(is_learned);
        }
        self.release_last_round();
        let has_awake = self.predict_input(learner, input)?;
        let record_index = match round_id {
            Some(round_id) => Some(self.get_record_index(round_id)?),
            None if has_awake => self.find_record(input, prediction)?,
            None => None,
        };
        let substitute_record;
        let record = match (record_index.map(|index| self.records.get_values(index)), prediction) {
            (Some(record), _) if has_awake && !record[0].is_nan() => record,
            (_, Some(prediction)) if has_awake && !are_close(prediction, &self.last_record) => {
                substitute_record =
                    self.build_substitute_record(&learner.validate_prediction(prediction)?);
                &substitute_record
            }
            _ => &self.last_record,
        };
        let is_current = record.iter().zip(&self.last_record).all(|(a, b)| a == b);
        let is_learned = self.learn_outcome(learner, outcome, prediction, record, is_current)?;
        if let Some(index) = record_index {
            self.records.remove_record(index);
        }
        Ok(is_learned)
    }

    /// Finds the record for an update without a `round_id`.
    fn find_record(
        &mut self,
        input: RoundInput,
        prediction: Option<&[f64]>,
    ) -> Result<Option<u64>> {
        let mut index = None;
        if !self.records.is_empty() {
            self.last_input.copy_input(input);
            index = self
                .records
                .find_by_input(&self.last_input.take_fingerprint(self.forecast_width), prediction);
        }
        match prediction {
            Some(prediction) if index.is_none() && !are_close(prediction, &self.last_record) => {
                Ok(self.records.find_by_prediction(prediction))
            }
            None if index.is_none() && self.records.has_evicted => Err(Error::invalid_input(
                "no prediction is recorded for these forecasts, and it may have been evicted because too many \
                 predictions had no outcome; pass the issued value as prediction=, or use round_id=",
            )),
            _ => Ok(index),
        }
    }

    /// Without a record, every member is credited with the prediction that was issued.
    fn build_substitute_record(&self, prediction: &[f64]) -> Vec<f64> {
        let member_length = self.last_record.len() - self.forecast_width;
        let members = (0..member_length).map(|index| match self.level_count {
            1 => prediction[index % self.forecast_width],
            level_count => prediction[index / (member_length / level_count)],
        });
        prediction.iter().copied().chain(members).collect()
    }

    /// Learns the loaded round. `is_current` is true if `record` equals `last_record`.
    fn learn_outcome(
        &self,
        learner: &mut dyn Learner,
        outcome: f64,
        given_prediction: Option<&[f64]>,
        record: &[f64],
        is_current: bool,
    ) -> Result<bool> {
        if learner.find_invalid_outcome(&[outcome]).is_some() {
            return Err(learner.get_shape().outcome_domain.build_outcome_error(outcome));
        }
        let (recorded_prediction, member_predictions) = record.split_at(self.forecast_width);
        if outcome.is_nan() || recorded_prediction[0].is_nan() {
            return Ok(false);
        }
        let prediction = given_prediction.unwrap_or(recorded_prediction);
        let validated = if are_close(prediction, recorded_prediction) {
            None
        } else {
            Some(learner.validate_prediction(prediction)?)
        };
        let observation = Observation {
            outcomes: &[outcome],
            minibatch_position: MinibatchPosition::Only,
            prediction: validated.as_deref().unwrap_or(prediction),
            member_predictions,
            is_current: is_current && validated.is_none(),
            totals: TotalsToUpdate::All,
        };
        learner.learn_round(&observation, &mut [0.0]).map(|()| true)
    }

    fn get_record_index(&self, round_id: &str) -> Result<u64> {
        self.records.find_by_id(round_id).ok_or_else(|| {
            Error::invalid_input(format!("round_id={round_id} has no outstanding prediction; it was never predicted, or was already updated or discarded"))
        })
    }

    pub fn discard(&mut self, round_id: &str) -> Result<()> {
        self.release_last_round();
        self.records.remove_record(self.get_record_index(round_id)?);
        Ok(())
    }

    pub fn export_records(&mut self) -> (Vec<IssuedRecord>, bool) {
        self.release_last_round();
        (self.records.list_records(), self.records.has_evicted)
    }

    pub fn import_records(&mut self, records: Vec<IssuedRecord>, has_evicted: bool) -> Result<()> {
        self.records = IssuedRecords::from_records(self.last_record.len(), records, has_evicted)?;
        self.holds_last_round = false;
        Ok(())
    }
}

/// Compares a prediction with the start of a record.
#[allow(clippy::needless_bitwise_bool, reason = "with no early exit, the first loop vectorizes")]
fn are_close(prediction: &[f64], record: &[f64]) -> bool {
    let pairs = || prediction.iter().zip(record);
    pairs().fold(true, |is_equal, (a, b)| is_equal & (a == b))
        || pairs().all(|(&a, &b)| is_close(a, b))
}

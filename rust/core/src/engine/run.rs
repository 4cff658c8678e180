//! Many rounds of one learner in one call, with outcomes that may be delayed.

use std::ops::Range;

use super::pending::PendingRounds;
use super::schedule::{Schedule, Timeline};
use crate::array::{ArrayView, StreamPrefetcher, TransposeBuffer};
use crate::batch::{Batch, BatchOutputs, Delay};
use crate::error::Result;
use crate::forecaster::Block;
use crate::learner::{ExpertSelection, Learner, LearnerShape, Observation, TotalsToUpdate};
use crate::memory::ensure_available;
use crate::progress::ProgressReporter;
use crate::round::{MinibatchPosition, RoundInput};
use crate::simd::{LANES, SimdLevel};
use crate::state::CostTotals;

/// Rounds are processed in chunks of about this cost, and of at most this many rounds.
const CHUNK_COST: usize = 1 << 18;
const MAX_CHUNK_ROUND_COUNT: usize = 1024;
/// After a scan has stopped early, this many rounds at most are run before it is tried again.
const MAX_SCAN_BACKOFF: usize = 4096;

#[derive(Clone, Copy)]
pub struct RunOptions {
    pub thread_count: usize,
    /// Whether a failure must leave the state unchanged. A temporary engine needs no copy of it.
    pub can_roll_back: bool,
}

pub(super) fn run_batch(
    learner: &mut dyn Learner,
    pending: &mut PendingRounds,
    batch: &Batch,
    outputs: BatchOutputs,
    options: RunOptions,
    simd_level: SimdLevel,
    progress: &mut ProgressReporter,
) -> Result<CostTotals> {
    let (round_count, no_rounds) = (batch.forecasts.shape[0], PendingRounds::default());
    learner.begin_batch(options.can_roll_back);
    if round_count == 0 {
        return Ok(learner.commit_batch());
    }
    let carried = if batch.delay.is_zero() { &no_rounds } else { &*pending };
    let has_scan = if carried.outcomes.is_empty() {
        learner.prepare_scan(batch, options.thread_count)
    } else {
        learner.import_state(0, &carried.checkpoint);
        false
    };
    let result =
        BatchRun::new(learner, carried, batch, outputs, progress).run_rounds(has_scan, simd_level);
    match result.and_then(|remaining| progress.report_progress(round_count).map(|()| remaining)) {
        Ok(remaining) => {
            let totals = learner.commit_batch();
            // A batch that only predicts leaves the rounds of the last delayed batch pending.
            if totals.round_count > 0.0 || !batch.delay.is_zero() {
                *pending = remaining;
            }
            Ok(totals)
        }
        Err(error) => {
            learner.roll_back_batch();
            Err(error)
        }
    }
}

/// Its indices count the carried rounds first, and then those of the batch.
#[derive(Clone, Copy)]
struct DelayTimeline<'a> {
    delay: &'a Delay,
    carried_count: usize,
}

impl Timeline for DelayTimeline<'_> {
    fn get_issue_time(&self, index: usize) -> i64 {
        match self.delay {
            Delay::Fixed(delay) => index as i64 - *delay as i64,
            // The delay of the round after the last is unknown, so it uses no further outcome.
            Delay::PerRound(rounds) => {
                rounds[(index - self.carried_count).min(rounds.len() - 1)]
                    + self.carried_count as i64
            }
        }
    }

    fn get_due_time(&self, index: usize) -> i64 {
        index as i64 + 1
    }
}

/// The rounds that have been predicted, by their index in the timeline.
struct History<'a> {
    batch: &'a Batch<'a>,
    carried: &'a PendingRounds,
    carried_views: [ArrayView<'a>; 2],
    outputs: BatchOutputs<'a>,
    /// One row for each round of the batch from `first_member_round` on.
    member_predictions: Vec<f64>,
    first_member_round: usize,
}

impl History<'_> {
    fn get_round(
        &self,
        index: usize,
        shape: &LearnerShape,
    ) -> (RoundInput<'_>, f64, &[f64], &[f64]) {
        let (width, member_length) = (shape.forecast_width, shape.member_prediction_length);
        if let Some(round) = index.checked_sub(self.carried.outcomes.len()) {
            let input = RoundInput {
                forecasts: &self.batch.forecasts,
                awake: self.batch.awake.as_ref(),
                round,
            };
            let members = &self.member_predictions
                [(round - self.first_member_round) * member_length..][..member_length];
            return (
                input,
                self.batch.outcomes.get([round, 0, 0]),
                &self.outputs.predictions[round * width..][..width],
                members,
            );
        }
        let ([forecasts, awake], length) = (&self.carried_views, shape.get_record_length());
        let (prediction, members) =
            self.carried.records[index * length..][..length].split_at(width);
        (
            RoundInput { forecasts, awake: Some(awake), round: index },
            self.carried.outcomes[index],
            prediction,
            members,
        )
    }
}

struct BatchRun<'a, 'b> {
    learner: &'a mut dyn Learner,
    shape: LearnerShape,
    progress: &'a mut ProgressReporter<'b>,
    history: History<'a>,
    timeline: DelayTimeline<'a>,
    schedule: Schedule,
    /// The outcomes of the current chunk, from `History::first_member_round` on.
    outcomes: Vec<f64>,
    /// The index of the round that the learner predicted last, until it does anything else.
    current_index: Option<usize>,
    /// A delayed scan has already scored the predictions of the rounds before this one.
    first_unscored_round: usize,
}

impl<'a, 'b> BatchRun<'a, 'b> {
    fn new(
        learner: &'a mut dyn Learner,
        carried: &'a PendingRounds,
        batch: &'a Batch<'a>,
        outputs: BatchOutputs<'a>,
        progress: &'a mut ProgressReporter<'b>,
    ) -> Self {
        let (shape, carried_count) = (*learner.get_shape(), carried.outcomes.len());
        let carried_views = carried.get_views(&shape);
        Self {
            learner,
            shape,
            progress,
            history: History {
                batch,
                carried,
                carried_views,
                outputs,
                member_predictions: Vec::new(),
                first_member_round: 0,
            },
            timeline: DelayTimeline { delay: &batch.delay, carried_count },
            schedule: Schedule::with_pending(0..carried_count),
            outcomes: Vec::new(),
            current_index: None,
            first_unscored_round: 0,
        }
    }

    /// Returns the rounds that were not yet due at the end.
    fn run_rounds(mut self, has_scan: bool, simd_level: SimdLevel) -> Result<PendingRounds> {
        let batch = self.history.batch;
        let round_count = batch.forecasts.shape[0];
        let fixed_delay = if let Delay::Fixed(delay) = batch.delay { delay } else { 0 };
        // A block reads the rounds that it learns from the same buffer.
        let mut buffer = TransposeBuffer::try_new(&batch.forecasts, simd_level)
            .filter(|buffer| fixed_delay <= buffer.round_capacity);
        let chunk_length =
            (CHUNK_COST / self.shape.estimate_round_cost()).clamp(1, MAX_CHUNK_ROUND_COUNT);
        let (mut round, mut backoff) = (0, 1);
        while round < round_count {
            let mut end = round_count;
            // A scan stops at a round that needs the sequential kernel. The number of rounds that are
            // then skipped doubles while the scan makes little progress. A delayed scan cannot resume.
            if has_scan && (round == 0 || fixed_delay == 0) && round_count - round >= LANES {
                let scan_end = self.learner.run_scan(
                    batch,
                    &mut self.history.outputs,
                    round,
                    self.progress,
                )?;
                // In the first rounds, it may only be waiting until every expert has been seen.
                let is_stalled = scan_end - round < 8 * LANES && round >= 2 * LANES;
                backoff = if is_stalled { (2 * backoff).min(MAX_SCAN_BACKOFF) } else { 1 };
                (round, self.first_unscored_round, self.current_index) = (scan_end, scan_end, None);
                self.schedule = Schedule::with_pending(round.saturating_sub(fixed_delay)..round);
                end = round_count.min(round + backoff);
            }
            self.shape.kernel.count_rounds(end - round);
            while round < end {
                // A chunk copies one row per pending round, so it has at least as many rounds.
                let (mut chunk_end, mut forecasts) =
                    (end.min(round + chunk_length.max(self.schedule.get_delay())), batch.forecasts);
                if let Some(buffer) = buffer.as_mut().filter(|_| end - round >= LANES) {
                    chunk_end = end.min(round + buffer.round_capacity);
                    forecasts = buffer
                        .transpose_rounds(&forecasts, round.saturating_sub(fixed_delay)..chunk_end);
                }
                self.run_chunk(&forecasts, round..chunk_end)?;
                round = chunk_end;
            }
        }
        self.learn_due_rounds(None)?;
        let remaining = self.collect_pending_rounds()?;
        self.learn_due_rounds(Some(i64::MAX))?;
        Ok(remaining)
    }

    fn run_chunk(&mut self, forecasts: &ArrayView, rounds: Range<usize>) -> Result<()> {
        let invalid_round = self.prepare_chunk(rounds.clone())?;
        let mut round = rounds.start;
        while round < rounds.end {
            round = self.run_block(forecasts, round..invalid_round.unwrap_or(rounds.end))?;
            if round < rounds.end {
                self.predict_round(forecasts, round, invalid_round != Some(round))
                    .map_err(|error| error.with_round(round))?;
                self.learn_due_rounds(None)?;
                round += 1;
            }
        }
        Ok(())
    }

    /// Learns what is due, and moves the buffers. Returns the first round with an invalid outcome.
    fn prepare_chunk(&mut self, rounds: Range<usize>) -> Result<Option<usize>> {
        self.learn_due_rounds(None)?;
        let History { batch, outputs, member_predictions, first_member_round, .. } =
            &mut self.history;
        let first_round =
            self.schedule.get_first_pending_round().saturating_sub(self.timeline.carried_count);
        let (row_count, member_length) =
            (rounds.end - first_round, self.shape.member_prediction_length);
        let old_first_round = std::mem::replace(first_member_round, first_round);
        member_predictions.copy_within(
            (first_round - old_first_round) * member_length
                ..(rounds.start - old_first_round) * member_length,
            0,
        );
        if member_predictions.len() < row_count * member_length {
            ensure_available(2 * row_count * member_length * size_of::<f64>())?;
            member_predictions.resize(row_count * member_length, f64::NAN);
        }
        outputs.losses[rounds.clone()].fill(f64::NAN);
        self.outcomes.clear();
        batch
            .outcomes
            .swap_first_axes()
            .slice_experts(first_round, row_count)
            .copy_round(0, &mut self.outcomes);
        Ok(self
            .learner
            .find_invalid_outcome(&self.outcomes[rounds.start - first_round..])
            .map(|index| rounds.start + index))
    }

    /// Runs as many of `rounds` as the inner loop can, and returns the next round.
    #[inline]
    fn run_block(&mut self, forecasts: &ArrayView, rounds: Range<usize>) -> Result<usize> {
        let (start, delay) = (rounds.start, self.schedule.get_delay());
        let History { batch, outputs, member_predictions, first_member_round, .. } =
            &mut self.history;
        let is_regular = matches!(batch.delay, Delay::Fixed(fixed_delay) if fixed_delay == delay)
            && start >= delay;
        if !(self.shape.has_block_loop && is_regular && outputs.weights.is_empty()) {
            return Ok(start);
        }
        let first_round = *first_member_round;
        let mut block = Block {
            forecasts,
            awake: batch.awake.as_ref(),
            rounds,
            delay,
            first_round,
            outcomes: &self.outcomes,
            predictions: &mut outputs.predictions[first_round..],
            member_predictions,
            losses: &mut outputs.losses[first_round..],
            used_lanes: 1,
            prefetcher: &mut StreamPrefetcher::default(),
        };
        self.learner.run_block(&mut block)?;
        let end = block.rounds.start;
        self.current_index = None;
        self.schedule.skip_regular_rounds(end + self.timeline.carried_count);
        self.progress.record_work(end, (end - start) * self.shape.estimate_round_cost())?;
        Ok(end)
    }

    #[inline]
    fn predict_round(
        &mut self,
        forecasts: &ArrayView,
        round: usize,
        is_outcome_valid: bool,
    ) -> Result<()> {
        let History { batch, outputs, member_predictions, first_member_round, .. } =
            &mut self.history;
        let (width, member_length) =
            (self.shape.forecast_width, self.shape.member_prediction_length);
        let has_awake = self.learner.load_round(RoundInput {
            forecasts,
            awake: batch.awake.as_ref(),
            round,
        })?;
        if !is_outcome_valid {
            return Err(self
                .shape
                .outcome_domain
                .build_outcome_error(batch.outcomes.get([round, 0, 0])));
        }
        let weight_count =
            if outputs.weights.is_empty() { 0 } else { self.shape.get_weight_count() };
        let (prediction, weights) = (
            &mut outputs.predictions[round * width..][..width],
            &mut outputs.weights[round * weight_count..][..weight_count],
        );
        if has_awake {
            self.learner.predict_round(
                prediction,
                &mut member_predictions[(round - *first_member_round) * member_length..]
                    [..member_length],
            );
            if weight_count > 0 {
                self.learner.write_weights(ExpertSelection::AwakeInLoadedRound, weights);
            }
        } else {
            prediction.fill(f64::NAN);
            weights.fill(f64::NAN);
        }
        if let Some(c) = outputs.c.get_mut(round) {
            *c = if has_awake { self.learner.get_last_c() } else { f64::NAN };
        }
        self.current_index = Some(self.schedule.get_next_round());
        self.schedule.mark_predicted(&self.timeline);
        self.progress.record_work(round, self.shape.estimate_round_cost())
    }

    /// Learns the rounds that are due by `time`, or by the next round's issue time.
    #[inline]
    fn learn_due_rounds(&mut self, time: Option<i64>) -> Result<()> {
        let time =
            time.unwrap_or_else(|| self.timeline.get_issue_time(self.schedule.get_next_round()));
        while let Some(index) = self.schedule.pop_round_due_by(&self.timeline, time) {
            let round = index.checked_sub(self.timeline.carried_count);
            self.learn_round(index, round).map_err(|error| error.with_round(round.unwrap_or(0)))?;
        }
        Ok(())
    }

    /// `round` is the index within the batch, and `None` for a carried round.
    #[inline]
    fn learn_round(&mut self, index: usize, round: Option<usize>) -> Result<()> {
        let (input, outcome, prediction, member_predictions) =
            self.history.get_round(index, &self.shape);
        if outcome.is_nan() || prediction[0].is_nan() {
            return Ok(());
        }
        let is_current = self.current_index.take() == Some(index);
        if !is_current {
            self.progress.record_work(round.unwrap_or(0), self.shape.estimate_round_cost())?;
            if !self.learner.load_round(input)? {
                return Ok(());
            }
        }
        let totals = match round {
            None => TotalsToUpdate::None,
            Some(round) if round < self.first_unscored_round => TotalsToUpdate::Experts,
            Some(_) => TotalsToUpdate::All,
        };
        let mut loss = [f64::NAN];
        self.learner.learn_round(
            &Observation {
                outcomes: &[outcome],
                minibatch_position: MinibatchPosition::Only,
                prediction,
                member_predictions,
                is_current,
                totals,
            },
            &mut loss,
        )?;
        if let Some(round) = round.filter(|_| totals == TotalsToUpdate::All) {
            self.history.outputs.losses[round] = loss[0];
            // The outcome can raise the constant.
            if is_current && let Some(c) = self.history.outputs.c.get_mut(round) {
                *c = self.learner.get_last_c();
            }
        }
        Ok(())
    }

    fn collect_pending_rounds(&mut self) -> Result<PendingRounds> {
        let indices = self.schedule.get_first_pending_round()..self.schedule.get_next_round();
        let mut pending = PendingRounds::with_capacity(indices.len(), &self.shape)?;
        if !indices.is_empty() {
            pending.checkpoint.resize(self.shape.weight_state_length, 0.0);
            self.learner.export_state(0, &mut pending.checkpoint);
        }
        for index in indices {
            let (input, outcome, prediction, member_predictions) =
                self.history.get_round(index, &self.shape);
            pending.push_round(input, outcome, prediction, member_predictions);
        }
        Ok(pending)
    }
}

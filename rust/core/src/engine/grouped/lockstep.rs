//! Runs the groups in a learner's lanes in lockstep: all predict their i-th row together.
//!
//! A learner with one lane is the same code with one group. A lane whose group has ended, or that has
//! none, repeats the input of another group, and its results are ignored.

use super::SharedRun;
use super::table::GroupTimeline;
use super::window::Window;
use crate::array::ArrayView;
use crate::engine::schedule::Schedule;
use crate::error::{Error, Result};
use crate::forecaster::Block;
use crate::learner::{ExpertSelection, Learner, LearnerShape, Observation, TotalsToUpdate};
use crate::progress::ProgressReporter;
use crate::round::{MinibatchPosition, RoundInput};
use crate::simd::LANES;

/// Forecast entries that are copied to the window at a time, so that it stays in the L2 cache.
const CHUNK_ENTRIES: usize = 1 << 14;
const MAX_CHUNK_LENGTH: usize = 256;

/// A group that has rows left to predict or learn.
struct ActiveGroup<'a> {
    group: usize,
    lane: usize,
    timeline: GroupTimeline<'a>,
    schedule: Schedule,
}

pub(super) struct LockstepRun<'a> {
    learner: &'a mut dyn Learner,
    shape: LearnerShape,
    shared: &'a SharedRun<'a>,
    window: &'a mut Window,
    groups: Vec<ActiveGroup<'a>>,
    /// The next position to predict.
    position: usize,
    /// The position that the learner predicted last, until it does anything else.
    current_position: Option<usize>,
    /// The first position in the window at which a lane's outcome is invalid.
    invalid_position: Option<usize>,
    state: Vec<f64>,
}

impl<'a> LockstepRun<'a> {
    /// `groups` are not empty, and there are at most as many as the learner has lanes.
    pub fn new(
        learner: &'a mut dyn Learner,
        shared: &'a SharedRun<'a>,
        window: &'a mut Window,
        groups: &[usize],
    ) -> Self {
        let (shape, mut state) = (*learner.get_shape(), Vec::new());
        window.reset(&shape, shared.outputs.weights.row_length);
        for lane in 0..shape.group_count {
            shared.outputs.states.read_row(groups[lane.min(groups.len() - 1)], &mut state);
            learner.import_state(lane, &state);
        }
        let activate = |(lane, &group)| ActiveGroup {
            group,
            lane,
            timeline: shared.table.get_timeline(group),
            schedule: Schedule::default(),
        };
        let groups = groups.iter().enumerate().map(activate).collect();
        Self {
            learner,
            shape,
            shared,
            window,
            groups,
            position: 0,
            current_position: None,
            invalid_position: None,
            state,
        }
    }

    pub fn list_unfinished_groups(&self) -> Vec<usize> {
        self.groups.iter().map(|group| group.group).collect()
    }

    /// An error names a row of the first unfinished group.
    pub fn run_rows(&mut self, mut progress: Option<&mut ProgressReporter>) -> Result<()> {
        while !self.groups.is_empty() {
            self.advance_window()?;
            let row_count = (self.window.positions.end - self.position) * self.groups.len();
            while self.position < self.window.positions.end {
                self.run_block()?;
                if self.position < self.window.positions.end {
                    self.predict_position()
                        .map_err(|error| error.with_round(self.get_table_row(self.position)))?;
                    self.learn_due_rows()?;
                }
            }
            self.finish_groups();
            self.shape.kernel.count_rounds(row_count);
            self.shared.record_work(
                progress.as_deref_mut(),
                row_count,
                row_count * self.shape.estimate_round_cost(),
            )?;
        }
        Ok(())
    }

    fn get_table_row(&self, position: usize) -> usize {
        self.groups[0].timeline.rows.get(position).map_or(0, |&row| row as usize)
    }

    /// Drops the rows that are no longer pending, and appends rows up to the end of a group at most.
    fn advance_window(&mut self) -> Result<()> {
        let start = self
            .groups
            .iter()
            .map(|group| group.schedule.get_first_pending_round())
            .min()
            .unwrap_or(0);
        // Dropping moves the remaining rows, so it waits until they are the smaller part.
        if 2 * (start - self.window.positions.start) > self.window.positions.len() {
            self.groups.iter().for_each(|group| self.write_outputs(group, start));
            self.window.drop_positions(start);
        }
        let entry_count =
            self.shape.expert_count * self.shape.forecast_width * self.shape.group_count;
        let chunk_end =
            self.position + (CHUNK_ENTRIES / entry_count).clamp(LANES, MAX_CHUNK_LENGTH);
        let end =
            self.groups.iter().map(|group| group.timeline.rows.len()).fold(chunk_end, usize::min);
        let mut lane_rows = [&self.groups[0].timeline.rows[self.position..end]; LANES];
        for group in &self.groups {
            lane_rows[group.lane] = &group.timeline.rows[self.position..end];
        }
        self.window.append_rows(self.shared.table, &lane_rows, self.shared.simd_level)?;
        let outcomes =
            &self.window.outcomes.get_lane(self.position - self.window.positions.start, 0)
                [..(end - self.position) * self.shape.group_count];
        self.invalid_position = self
            .learner
            .find_invalid_outcome(outcomes)
            .map(|index| self.position + index / self.shape.group_count);
        Ok(())
    }

    /// Copies a group's results, from the start of the window to `end`, to the table's order.
    fn write_outputs(&self, group: &ActiveGroup, end: usize) {
        let (window, outputs, shape) = (&*self.window, &self.shared.outputs, &self.shape);
        let rows = &group.timeline.rows[window.positions.start..end];
        let (width, lane, stride) = (shape.forecast_width, group.lane, shape.group_count);
        outputs.predictions.write_rows(
            rows,
            0,
            width,
            window.predictions.get_lane(0, lane),
            stride,
        );
        outputs.weights.write_rows(
            rows,
            0,
            shape.get_weight_count(),
            window.weights.get_lane(0, lane),
            stride,
        );
        for (index, &row) in rows.iter().enumerate() {
            if let Some(row) = outputs.find_record_row(row as usize) {
                outputs.records.write_rows(
                    &[row as i64],
                    0,
                    width,
                    window.predictions.get_lane(index, lane),
                    stride,
                );
                outputs.records.write_rows(
                    &[row as i64],
                    width,
                    shape.member_prediction_length,
                    window.member_predictions.get_lane(index, lane),
                    stride,
                );
            }
        }
    }

    fn finish_groups(&mut self) {
        while let Some(index) =
            self.groups.iter().position(|group| group.timeline.rows.len() == self.position)
        {
            let group = self.groups.remove(index);
            self.write_outputs(&group, self.position);
            self.learner.export_state(group.lane, &mut self.state);
            self.shared.outputs.states.write_rows(
                &[group.group as i64],
                0,
                self.state.len(),
                &self.state,
                1,
            );
        }
    }

    /// Runs the positions from the next one on that are regular in all groups, with a common delay.
    fn run_block(&mut self) -> Result<()> {
        let delay = self.groups[0].schedule.get_delay();
        if !self.shape.has_block_loop
            || self.shared.outputs.weights.row_length > 0
            || self.groups.iter().any(|group| group.schedule.get_delay() != delay)
        {
            return Ok(());
        }
        let (mut end, mut used_lanes) =
            (self.invalid_position.unwrap_or(self.window.positions.end), 0);
        for ActiveGroup { lane, timeline, schedule, .. } in &mut self.groups {
            // Nothing is due before a replayed row, so only the first position can be one.
            if timeline.is_replayed(self.position) {
                return Ok(());
            }
            (end, used_lanes) = (schedule.find_regular_end(timeline, end), used_lanes | 1 << *lane);
        }
        if end == self.position {
            return Ok(());
        }
        let Window {
            positions,
            forecasts,
            outcomes,
            predictions,
            member_predictions,
            losses,
            prefetcher,
            ..
        } = &mut *self.window;
        let mut block = Block {
            forecasts: &view_forecasts(&forecasts.values, positions.len(), &self.shape),
            awake: None,
            rounds: self.position - positions.start..end - positions.start,
            delay,
            first_round: 0,
            outcomes: &outcomes.values,
            predictions: &mut predictions.values,
            member_predictions: &mut member_predictions.values,
            losses: &mut losses.values,
            used_lanes,
            prefetcher,
        };
        self.learner.run_block(&mut block)?;
        (self.position, self.current_position) = (positions.start + block.rounds.start, None);
        self.groups.iter_mut().for_each(|group| group.schedule.skip_regular_rounds(self.position));
        Ok(())
    }

    fn load_row(&mut self, index: usize) -> Result<bool> {
        let forecasts =
            view_forecasts(&self.window.forecasts.values, self.window.positions.len(), &self.shape);
        self.learner.load_round(RoundInput { forecasts: &forecasts, awake: None, round: index })
    }

    fn predict_position(&mut self) -> Result<()> {
        let (position, index, lane_count) =
            (self.position, self.position - self.window.positions.start, self.shape.group_count);
        let replayed_count =
            self.groups.iter().filter(|group| group.timeline.is_replayed(position)).count();
        let is_predicted = replayed_count < self.groups.len() && self.load_row(index)?;
        if self.invalid_position == Some(position) {
            return Err(self
                .shape
                .outcome_domain
                .build_outcome_error(self.window.outcomes.get_row(index)[0]));
        }
        let Window { predictions, member_predictions, weights, .. } = &mut *self.window;
        let mut rows =
            [predictions, member_predictions, weights].map(|array| array.get_row_mut(index));
        let [prediction, member_predictions, weights] = &mut rows;
        if is_predicted {
            self.learner.predict_round(prediction, member_predictions);
            if !weights.is_empty() {
                self.learner.write_weights(ExpertSelection::AwakeInLoadedRound, weights);
            }
        }
        for ActiveGroup { lane, timeline, schedule, .. } in &mut self.groups {
            let records =
                self.shared.table.replayed.as_ref().filter(|_| timeline.is_replayed(position));
            if records.is_some() || !is_predicted || rows[0][*lane].is_nan() {
                // The prediction and the member predictions form the record. The weights are NaN.
                let entries =
                    rows.iter_mut().flat_map(|row| row.iter_mut().skip(*lane).step_by(lane_count));
                for (column, entry) in entries.enumerate() {
                    let records = records.filter(|(_, records)| column < records.shape[2]);
                    *entry = records.map_or(f64::NAN, |(_, records)| {
                        records.get([timeline.rows[position] as usize, 0, column])
                    });
                }
            }
            schedule.mark_predicted(timeline);
        }
        (self.position, self.current_position) =
            (position + 1, (replayed_count == 0).then_some(position));
        Ok(())
    }

    /// Returns the window index of each group's next due row that has an outcome and a prediction.
    fn pop_due_rows(&mut self) -> [Option<usize>; LANES] {
        let (window, mut indices) = (&*self.window, [None; LANES]);
        for ActiveGroup { lane, timeline, schedule, .. } in &mut self.groups {
            let due_indices = std::iter::from_fn(|| schedule.pop_due_round(timeline));
            indices[*lane] =
                due_indices.map(|position| position - window.positions.start).find(|&index| {
                    !window.outcomes.get_row(index)[*lane].is_nan()
                        && !window.predictions.get_row(index)[*lane].is_nan()
                });
        }
        indices
    }

    /// Each step learns the next due row of every group that has one.
    fn learn_due_rows(&mut self) -> Result<()> {
        let (start, lane_count) = (self.window.positions.start, self.shape.group_count);
        let (mut due_indices, mut position) = (self.pop_due_rows(), MinibatchPosition::Only);
        while let Some(first_index) = due_indices.into_iter().flatten().next() {
            let next_indices = self.pop_due_rows();
            let continues_minibatch = |group: &ActiveGroup| {
                let pair = due_indices[group.lane].zip(next_indices[group.lane]);
                pair.is_some_and(|(index, next_index)| {
                    group.timeline.are_due_together(start + index, start + next_index)
                })
            };
            position = match (
                position,
                self.shared.learns_per_cutoff && self.groups.iter().any(continues_minibatch),
            ) {
                (_, true) if lane_count > 1 => {
                    return Err(Error::invalid_input(
                        "a minibatch requires a learner of one group",
                    ));
                }
                (_, true) => MinibatchPosition::BeforeLast,
                (MinibatchPosition::BeforeLast, false) => MinibatchPosition::Last,
                (_, false) => MinibatchPosition::Only,
            };
            let outcomes: [f64; LANES] = std::array::from_fn(|lane| {
                due_indices[lane]
                    .map_or(f64::NAN, |index| self.window.outcomes.get_row(index)[lane])
            });
            let indices = due_indices.map(|index| index.unwrap_or(first_index));
            let index = if indices == [first_index; LANES] {
                first_index
            } else {
                self.window.merge_rows(&indices[..lane_count])
            };
            self.learn_row(index, &outcomes[..lane_count], position)
                .map_err(|error| error.with_round(self.get_table_row(start + first_index)))?;
            due_indices = next_indices;
        }
        Ok(())
    }

    fn learn_row(
        &mut self,
        index: usize,
        outcomes: &[f64],
        minibatch_position: MinibatchPosition,
    ) -> Result<()> {
        let is_current = self.current_position.take() == Some(self.window.positions.start + index);
        if is_current || self.load_row(index)? {
            let (prediction, member_predictions) = (
                self.window.predictions.get_row(index),
                self.window.member_predictions.get_row(index),
            );
            let observation = Observation {
                outcomes,
                prediction,
                member_predictions,
                is_current,
                minibatch_position,
                totals: TotalsToUpdate::All,
            };
            self.learner.learn_round(&observation, &mut [0.0; LANES][..outcomes.len()])?;
        }
        Ok(())
    }
}

/// The view includes the scratch row, and has one "expert" for each pair of expert and lane.
fn view_forecasts<'a>(values: &'a [f64], row_count: usize, shape: &LearnerShape) -> ArrayView<'a> {
    ArrayView::from_slice(
        values,
        [row_count + 1, shape.expert_count * shape.group_count, shape.forecast_width],
    )
}

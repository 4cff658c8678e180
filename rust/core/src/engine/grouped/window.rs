//! A sliding copy of consecutive rows of the groups that share a learner.

use std::ops::Range;

use crate::array::{ArrayView, RowSelection, StreamPrefetcher};
use crate::error::Result;
use crate::learner::LearnerShape;
use crate::memory::ensure_available;
use crate::simd::{LANES, SimdLevel, dispatch};

use super::table::GroupedTable;

/// Shape (positions, entries, lanes), where a position is an index within each group.
#[derive(Default)]
pub(super) struct WindowArray {
    pub values: Vec<f64>,
    /// The scalars per position.
    row_length: usize,
}

impl WindowArray {
    #[inline]
    pub fn get_row(&self, index: usize) -> &[f64] {
        &self.values[index * self.row_length..][..self.row_length]
    }

    #[inline]
    pub fn get_row_mut(&mut self, index: usize) -> &mut [f64] {
        &mut self.values[index * self.row_length..][..self.row_length]
    }

    /// Returns the values from the first entry of one lane's row on.
    pub fn get_lane(&self, index: usize, lane: usize) -> &[f64] {
        self.values.get(index * self.row_length + lane..).unwrap_or_default()
    }
}

/// Row i of each array holds the position `positions.start + i`. One more row follows as scratch.
#[derive(Default)]
pub(super) struct Window {
    pub positions: Range<usize>,
    lane_count: usize,
    pub forecasts: WindowArray,
    pub outcomes: WindowArray,
    pub predictions: WindowArray,
    pub member_predictions: WindowArray,
    /// Written by the inner loop, and not read.
    pub losses: WindowArray,
    pub weights: WindowArray,
    /// The rows of the table that follow those last appended.
    pub prefetcher: StreamPrefetcher,
}

impl Window {
    /// The first four are what learning a round reads.
    fn list_arrays(&mut self) -> [&mut WindowArray; 6] {
        [
            &mut self.forecasts,
            &mut self.outcomes,
            &mut self.predictions,
            &mut self.member_predictions,
            &mut self.losses,
            &mut self.weights,
        ]
    }

    /// Empties the window. `weight_count` is 0 if the weights are not kept.
    pub fn reset(&mut self, shape: &LearnerShape, weight_count: usize) {
        let entry_counts = [
            shape.expert_count * shape.forecast_width,
            1,
            shape.forecast_width,
            shape.member_prediction_length,
            1,
            weight_count,
        ];
        for (array, entry_count) in self.list_arrays().into_iter().zip(entry_counts) {
            array.row_length = entry_count * shape.group_count;
        }
        (self.positions, self.lane_count) = (0..0, shape.group_count);
    }

    /// Drops the positions before `start`.
    pub fn drop_positions(&mut self, start: usize) {
        let (dropped_count, row_count) = (start - self.positions.start, self.positions.len());
        for array in self.list_arrays() {
            array
                .values
                .copy_within(dropped_count * array.row_length..row_count * array.row_length, 0);
        }
        self.positions.start = start;
    }

    /// Appends the table's rows `lane_rows[lane]`, which have the same length in all lanes.
    pub fn append_rows(
        &mut self,
        table: &GroupedTable,
        lane_rows: &[&[i64]; LANES],
        simd_level: SimdLevel,
    ) -> Result<()> {
        let (first_index, lane_count) = (self.positions.len(), self.lane_count);
        self.positions.end += lane_rows[0].len();
        let row_count = self.positions.len();
        for array in self.list_arrays() {
            // The padding allows full-vector loads of the scratch row.
            let length = (row_count + 1) * array.row_length + LANES;
            if array.values.len() < length {
                ensure_available(2 * length * size_of::<f64>())?;
                array.values.resize(length, f64::NAN);
            }
        }
        let mut selections = [RowSelection::default(); LANES];
        for (selection, rows) in selections.iter_mut().zip(lane_rows).take(lane_count) {
            *selection = RowSelection::new(rows);
        }
        let gather_column = |column: &ArrayView, array: &mut WindowArray, offset: usize| {
            let output = &mut array.values[first_index * array.row_length + offset..];
            if lane_count == 1 {
                column.gather_rows(selections[0], output, array.row_length);
            } else {
                dispatch!(simd_level, S => column.gather_lanes::<S>(&selections, output, array.row_length));
            }
        };
        for (expert, column) in table.columns.iter().enumerate() {
            gather_column(column, &mut self.forecasts, expert * column.shape[2] * lane_count);
        }
        gather_column(&table.outcomes, &mut self.outcomes, 0);
        self.prefetcher.clear();
        if lane_count > 1 {
            let times = [table.issued_at, table.due_at].map(|times| {
                ArrayView::from_slice(bytemuck::cast_slice(times), [times.len(), 1, 1])
            });
            for next_row in selections.iter().filter_map(RowSelection::get_next_contiguous_row) {
                for view in table.columns.iter().chain([&table.outcomes]).chain(&times) {
                    self.prefetcher.add_stream(view, next_row);
                }
            }
        }
        Ok(())
    }

    /// Copies row `indices[lane]` of each lane to the scratch row, and returns that row's index.
    pub fn merge_rows(&mut self, indices: &[usize]) -> usize {
        let scratch_index = self.positions.len();
        for WindowArray { values, row_length } in self.list_arrays().into_iter().take(4) {
            for (lane, index) in indices.iter().enumerate() {
                for entry in (lane..*row_length).step_by(indices.len()) {
                    values[scratch_index * *row_length + entry] =
                        values[index * *row_length + entry];
                }
            }
        }
        scratch_index
    }
}

//! The inputs and outputs of a grouped run.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::array::ArrayView;
use crate::engine::schedule::Timeline;
use crate::error::{Error, Result};
use crate::learner::LearnerShape;

/// `estimate_delay` reads at most this many rows.
const MAX_ESTIMATED_DELAY: usize = 256;

const RANK_BLOCK_LENGTH: usize = 64;

/// Arrays with one entry per row are in the table's own order.
pub struct GroupedTable<'a> {
    /// One per expert, with shape (rows, 1, forecast width).
    pub columns: &'a [ArrayView<'a>],
    pub outcomes: ArrayView<'a>,
    /// Row indices by group, and within a group in the order of issue.
    pub rows: &'a [i64],
    /// The start of each group in `rows`, and the end of the last.
    pub offsets: &'a [i64],
    pub issued_at: &'a [i64],
    /// The time from which a row's outcome may be used.
    pub due_at: &'a [i64],
    /// For each group, the time up to which it learns after its last row.
    pub until: &'a [i64],
    /// Which rows were predicted in an earlier call, and the records of all rows. Such a row is only
    /// learned, and nothing is learned between it and its predecessor.
    pub replayed: Option<(&'a [bool], ArrayView<'a>)>,
    /// Which rows have their record written. It may be empty.
    pub keeps_record: &'a [bool],
}

impl GroupedTable<'_> {
    pub(super) fn validate_indices(
        &self,
        shape: &LearnerShape,
        state_value_count: usize,
    ) -> Result<()> {
        let row_count = self.outcomes.shape[0];
        let lengths = [
            self.issued_at.len(),
            self.due_at.len(),
            self.replayed.map_or(row_count, |(flags, _)| flags.len()),
        ];
        let is_valid = lengths == [row_count; 3]
            && self.columns.len() == shape.expert_count
            && state_value_count == self.until.len() * shape.state_length
            && self.offsets.len() == self.until.len() + 1
            && self.offsets.is_sorted()
            && self.offsets.iter().all(|&offset| offset as usize <= self.rows.len())
            && self.rows.iter().all(|&row| (row as usize) < row_count);
        is_valid.ok_or_else(|| {
            Error::invalid_input("the states, columns, rows, offsets and times are inconsistent")
        })
    }

    pub(super) fn get_rows(&self, group: usize) -> &[i64] {
        &self.rows[self.offsets[group] as usize..self.offsets[group + 1] as usize]
    }

    /// Returns how many rows of a nonempty group are issued before the first one is due.
    pub(super) fn estimate_delay(&self, group: usize) -> usize {
        let rows = self.get_rows(group);
        let first_due_time = self.due_at[rows[0] as usize];
        rows.iter()
            .take(MAX_ESTIMATED_DELAY)
            .take_while(|&&row| self.issued_at[row as usize] < first_due_time)
            .count()
    }

    pub(super) fn get_timeline(&self, group: usize) -> GroupTimeline<'_> {
        let is_replayed = self.replayed.map_or(&[][..], |(flags, _)| flags);
        GroupTimeline {
            rows: self.get_rows(group),
            issued_at: self.issued_at,
            due_at: self.due_at,
            until: self.until[group],
            is_replayed,
        }
    }
}

/// Its indices are positions within the group.
#[derive(Clone, Copy)]
pub(super) struct GroupTimeline<'a> {
    pub rows: &'a [i64],
    issued_at: &'a [i64],
    due_at: &'a [i64],
    until: i64,
    /// Empty if no row is replayed.
    is_replayed: &'a [bool],
}

impl GroupTimeline<'_> {
    #[inline]
    pub fn is_replayed(&self, position: usize) -> bool {
        self.is_replayed.get(self.rows[position] as usize) == Some(&true)
    }

    /// Returns whether two rows become due together: at the same time, or by the same cutoff.
    pub fn are_due_together(&self, earlier: usize, later: usize) -> bool {
        let (earlier_time, later_time) = (self.get_due_time(earlier), self.get_due_time(later));
        earlier_time == later_time || {
            let position =
                self.rows.partition_point(|&row| self.issued_at[row as usize] < earlier_time);
            self.rows.get(position).is_some_and(|&row| self.issued_at[row as usize] >= later_time)
        }
    }
}

impl Timeline for GroupTimeline<'_> {
    #[inline]
    fn get_issue_time(&self, position: usize) -> i64 {
        match self.rows.get(position) {
            None => self.until,
            Some(_) if self.is_replayed(position) => i64::MIN,
            Some(&row) => self.issued_at[row as usize],
        }
    }

    #[inline]
    fn get_due_time(&self, position: usize) -> i64 {
        self.due_at[self.rows[position] as usize]
    }
}

/// `predictions` and `weights` have one row per row of the table, and `records` one per row in
/// `GroupedTable::keeps_record`. A row in no group gets NaN. `weights` is empty unless requested.
pub struct GroupedOutputs<'a> {
    /// One row per group: its state before the run and, on success, after it.
    pub states: &'a mut [f64],
    pub predictions: &'a mut [f64],
    pub records: &'a mut [f64],
    pub weights: &'a mut [f64],
}

/// A matrix to whose rows several threads write.
pub(super) struct SharedMatrix<'a> {
    values: &'a [AtomicU64],
    pub row_length: usize,
}

impl<'a> SharedMatrix<'a> {
    fn new(values: &'a mut [f64], row_count: usize) -> Self {
        Self {
            row_length: values.len() / row_count.max(1),
            values: AtomicU64::from_mut_slice(bytemuck::cast_slice_mut(values)),
        }
    }

    pub fn read_row(&self, row: usize, values: &mut Vec<f64>) {
        values.clear();
        values.extend(
            self.values[row * self.row_length..][..self.row_length]
                .iter()
                .map(|cell| f64::from_bits(cell.load(Relaxed))),
        );
    }

    /// Writes `column_count` columns from `first_column` on, in each of `rows`. They are read from
    /// `values` in row-major order, `stride` apart.
    pub fn write_rows(
        &self,
        rows: &[i64],
        first_column: usize,
        column_count: usize,
        values: &[f64],
        stride: usize,
    ) {
        if self.values.is_empty() || column_count == 0 {
            return;
        }
        if column_count == 1 {
            for (index, &row) in rows.iter().enumerate() {
                self.values[row as usize * self.row_length + first_column]
                    .store(values[index * stride].to_bits(), Relaxed);
            }
            return;
        }
        for (&row, values) in rows.iter().zip(values.chunks(column_count * stride)) {
            let cells =
                &self.values[row as usize * self.row_length + first_column..][..column_count];
            for (index, cell) in cells.iter().enumerate() {
                cell.store(values[index * stride].to_bits(), Relaxed);
            }
        }
    }
}

pub(super) struct SharedOutputs<'a> {
    pub states: SharedMatrix<'a>,
    pub predictions: SharedMatrix<'a>,
    pub records: SharedMatrix<'a>,
    pub weights: SharedMatrix<'a>,
    keeps_record: &'a [bool],
    /// The number of records before each block of `RANK_BLOCK_LENGTH` rows.
    record_ranks: Vec<usize>,
}

fn count_true(flags: &[bool]) -> usize {
    flags.iter().map(|&flag| usize::from(flag)).sum()
}

impl<'a> SharedOutputs<'a> {
    pub fn new(outputs: GroupedOutputs<'a>, table: &GroupedTable<'a>) -> Self {
        let (row_count, group_count) = (table.outcomes.shape[0], table.until.len());
        let GroupedOutputs { states, predictions, records, weights } = outputs;
        if table.offsets[group_count] - table.offsets[0] < row_count as i64 {
            for values in [&mut *predictions, records, weights] {
                values.fill(f64::NAN);
            }
        }
        let mut record_count = 0;
        let take_rank = |flags| {
            let rank = record_count;
            record_count += count_true(flags);
            rank
        };
        Self {
            record_ranks: table.keeps_record.chunks(RANK_BLOCK_LENGTH).map(take_rank).collect(),
            keeps_record: table.keeps_record,
            states: SharedMatrix::new(states, group_count),
            predictions: SharedMatrix::new(predictions, row_count),
            records: SharedMatrix::new(records, record_count),
            weights: SharedMatrix::new(weights, row_count),
        }
    }

    /// Returns the row of `records` for a row of the table, if its record is kept.
    #[inline]
    pub fn find_record_row(&self, row: usize) -> Option<usize> {
        let (block, offset) = (row / RANK_BLOCK_LENGTH, row % RANK_BLOCK_LENGTH);
        self.keeps_record
            .get(row)?
            .then(|| self.record_ranks[block] + count_true(&self.keeps_record[row - offset..row]))
    }
}

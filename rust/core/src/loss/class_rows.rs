//! The adapter of a class loss to `Loss` in `ForecastLayout::ClassesInLanes`.

use super::class::{ClassLoss, Classes, ProbabilitySums, normalize_probabilities};
use super::{ForecastKind, Loss, OutcomeDomain};
use crate::array::ClassRows;
use crate::simd::{Isa, LANES, Mask, Vector, as_scalars, kernel};
use crate::substitution::{Game, IntervalBounds, Solver};

pub struct ClassLaneLoss<L>(pub Classes<L>);

/// Returns the sums over `row`, broadcast to all lanes.
#[inline(always)]
fn compute_row_sums<S: Isa>(row: &[Vector<S>]) -> ProbabilitySums<S> {
    // Two accumulators hide the latency of an addition.
    let (pairs, remainder) = row.as_chunks();
    let (mut even_sums, mut odd_sums) =
        (ProbabilitySums::from_group(remainder), ProbabilitySums::from_group(&[]));
    for &[first, second] in pairs {
        even_sums.add(first);
        odd_sums.add(second);
    }
    ProbabilitySums {
        minor_sum: (even_sums.minor_sum + odd_sums.minor_sum).sum().into(),
        minor_square_sum: (even_sums.minor_square_sum + odd_sums.minor_square_sum).sum().into(),
        square_sum: (even_sums.square_sum + odd_sums.square_sum).sum().into(),
    }
}

impl<L: ClassLoss> ClassLaneLoss<L> {
    /// Returns the probability of the outcome, and the sums if the loss needs them.
    #[inline(always)]
    fn select_outcome<S: Isa>(row: &[Vector<S>], outcome: f64) -> (Vector<S>, ProbabilitySums<S>) {
        let p = as_scalars(row)[(outcome as usize).min(row.len() * LANES - 1)];
        (
            p.into(),
            if L::IS_LOCAL && p <= 0.5 {
                ProbabilitySums::from_group(&[])
            } else {
                compute_row_sums(row)
            },
        )
    }

    /// Returns the loss of row i in lane i. Padding lanes repeat the last row.
    #[inline(always)]
    fn score_group<S: Isa>(
        &self,
        group: &[Vector<S>],
        row_length: usize,
        outcome: &Vector<S>,
    ) -> Vector<S> {
        let (mut probabilities, mut sums) = (Vector::zero(), ProbabilitySums::from_group(&[]));
        for (lane, (row, &outcome)) in group
            .chunks_exact(row_length)
            .zip(as_scalars(std::slice::from_ref(outcome)))
            .enumerate()
        {
            let ((p, row_sums), is_earlier_lane) =
                (Self::select_outcome(row, outcome), Mask::first(lane));
            probabilities = is_earlier_lane.select(probabilities, p);
            sums = ProbabilitySums {
                minor_sum: is_earlier_lane.select(sums.minor_sum, row_sums.minor_sum),
                minor_square_sum: is_earlier_lane
                    .select(sums.minor_square_sum, row_sums.minor_square_sum),
                square_sum: is_earlier_lane.select(sums.square_sum, row_sums.square_sum),
            };
        }
        self.0.0.compute_loss(probabilities, &sums)
    }
}

impl<S: Isa, L: ClassLoss> Loss<S> for ClassLaneLoss<L> {
    fn get_kind(&self) -> ForecastKind {
        ForecastKind::Probabilities
    }

    fn supports_width(&self, class_count: usize) -> bool {
        class_count > LANES
    }

    fn get_outcome_domain(&self, class_count: usize) -> OutcomeDomain {
        OutcomeDomain::Classes(class_count)
    }

    fn validate_and_normalize(&self, forecasts: &mut [Vector<S>], class_count: usize) -> Mask<S> {
        kernel!({
            let (mut is_valid, rows, floor) =
                (Mask::splat(true), ClassRows { class_count }, self.0.0.get_floor());
            for row in forecasts.chunks_exact_mut(rows.get_vectors_per_row()) {
                is_valid =
                    is_valid & normalize_probabilities(row, floor, Some(rows.get_tail_mask()));
            }
            is_valid
        })
    }

    fn describe_constraint(&self) -> &'static str {
        Loss::<S>::describe_constraint(&self.0)
    }

    fn score_forecasts(
        &self,
        forecasts: &[Vector<S>],
        class_count: usize,
        outcome: &Vector<S>,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            let row_length = ClassRows { class_count }.get_vectors_per_row();
            for (group, output) in forecasts.chunks(LANES * row_length).zip(output) {
                *output = self.score_group(group, row_length, outcome);
            }
        });
    }

    fn score_observations(
        &self,
        forecasts: &[Vector<S>],
        class_count: usize,
        outcomes: &[Vector<S>],
        output: &mut [Vector<S>],
    ) {
        for ((group, outcome), output) in forecasts
            .chunks(LANES * ClassRows { class_count }.get_vectors_per_row())
            .zip(outcomes)
            .zip(output)
        {
            self.score_forecasts(group, class_count, outcome, std::slice::from_mut(output));
        }
    }

    fn compute_gradient(
        &self,
        group: &[Vector<S>],
        class_count: usize,
        outcome: &Vector<S>,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            let (row_length, outcome) =
                (ClassRows { class_count }.get_vectors_per_row(), outcome.first());
            let (vector_index, indicator) =
                (outcome as usize / LANES, Mask::only(outcome as usize % LANES).select(1.0, 0.0));
            for (row, output) in
                group.chunks_exact(row_length).zip(output.chunks_exact_mut(row_length))
            {
                let (p, sums) = Self::select_outcome(row, outcome);
                for (&entry, output) in row.iter().zip(&mut *output) {
                    *output = L::compute_derivative(entry, Vector::zero(), p, &sums);
                }
                output[vector_index] =
                    L::compute_derivative(row[vector_index], indicator, p, &sums);
            }
        });
    }

    fn is_local(&self) -> bool {
        L::IS_LOCAL
    }

    fn get_game(&self) -> Option<&dyn Game<S>> {
        Some(self)
    }
}

impl<S: Isa, L: ClassLoss> Game<S> for ClassLaneLoss<L> {
    fn count_columns(&self, class_count: usize) -> usize {
        class_count
    }

    /// Padding lanes of `output` repeat a class.
    fn write_loss_table(
        &self,
        forecasts: &[Vector<S>],
        class_count: usize,
        _bounds: IntervalBounds,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            let rows = ClassRows { class_count };
            let (row_length, tail_mask) = (rows.get_vectors_per_row(), rows.get_tail_mask());
            for (row, output) in
                forecasts.chunks_exact(row_length).zip(output.chunks_exact_mut(row_length))
            {
                let sums = compute_row_sums(row);
                for (&p, output) in row.iter().zip(&mut *output) {
                    *output = self.0.0.compute_loss(p, &sums);
                }
                output[row_length - 1] = tail_mask.select(output[row_length - 1], output[0]);
            }
        });
    }

    fn get_solver(&self) -> Solver<'_, S> {
        self.0.get_solver()
    }
}

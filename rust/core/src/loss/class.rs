//! The interface of a loss on class probabilities, and its adapter to `Loss`.

use super::{ForecastKind, Log, Loss, OutcomeDomain};
use crate::generator::Dual;
use crate::simd::{Isa, LANES, Mask, Reduction, Vector, as_scalars, kernel, unrolled};
use crate::substitution::{Budgets, Game, IntervalBounds, Minimax, Solver};

/// The maximum distance of a forecast's sum from 1, with a margin for the rounding of the sum.
const PROBABILITY_SUM_TOLERANCE: f64 = 0.020_001;

/// A forecast whose sum is at most this far from 1 is not rescaled.
const NORMALIZED_SUM_TOLERANCE: f64 = 5e-16;

/// Sums over the probabilities of one forecast. The minor sums exclude a class above ½, so they
/// measure its distance from 1 even if its probability was rounded to 1.
#[derive(Clone, Copy)]
#[expect(clippy::struct_field_names, reason = "`minor` or `square` alone would name a term")]
pub struct ProbabilitySums<S: Isa> {
    pub minor_sum: Vector<S>,
    pub minor_square_sum: Vector<S>,
    pub square_sum: Vector<S>,
}

impl<S: Isa> ProbabilitySums<S> {
    #[inline(always)]
    pub(super) fn from_group(group: &[Vector<S>]) -> Self {
        let mut sums = Self {
            minor_sum: Vector::zero(),
            minor_square_sum: Vector::zero(),
            square_sum: Vector::zero(),
        };
        for &p in group {
            sums.add(p);
        }
        sums
    }

    #[inline(always)]
    pub(super) fn add(&mut self, p: Vector<S>) {
        let minor_probability = p.le(0.5).select(p, 0.0);
        self.minor_sum += minor_probability;
        self.minor_square_sum = minor_probability.mul_add(minor_probability, self.minor_square_sum);
        self.square_sum = p.mul_add(p, self.square_sum);
    }

    /// Returns 1 − p with full relative accuracy.
    #[inline(always)]
    pub fn compute_complement(&self, p: Vector<S>) -> Vector<S> {
        p.gt(0.5).select(self.minor_sum, 1.0 - p)
    }
}

/// The formulas of a loss on class probabilities. Generic methods must be `#[inline(always)]`.
pub trait ClassLoss: Send + Sync {
    /// See [`Minimax::is_shift_invariant`].
    const IS_SHIFT_INVARIANT: bool = false;
    /// See [`Minimax::is_bounded`].
    const IS_BOUNDED: bool = true;

    /// See [`Minimax::get_nonsmooth_threshold`]. Near a vertex, a bounded loss has all other
    /// classes on the boundary between zero and positive mass.
    const NONSMOOTH_THRESHOLD: f64 = if Self::IS_BOUNDED { 1e-4 } else { 0.0 };
    /// See [`Loss::is_local`]. If true, `sums` is valid only for a probability above ½.
    const IS_LOCAL: bool = false;

    /// Returns the value to which smaller probabilities are raised.
    fn get_floor(&self) -> f64 {
        0.0
    }

    /// See [`Loss::as_log_loss`].
    fn as_log_loss(&self) -> Option<Log> {
        None
    }

    /// Returns the loss of a forecast that assigns the probability `p` to the outcome.
    fn compute_loss<S: Isa>(&self, p: Vector<S>, sums: &ProbabilitySums<S>) -> Vector<S>;

    /// Returns the derivative with respect to the probability `entry`. `indicator` is 1 if that
    /// entry is the outcome's, and otherwise 0.
    fn compute_derivative<S: Isa>(
        entry: Vector<S>,
        indicator: Vector<S>,
        p: Vector<S>,
        sums: &ProbabilitySums<S>,
    ) -> Vector<S>;

    /// See [`Minimax::compute_infeasibility`].
    fn compute_infeasibility<S: Isa>(budgets: &Budgets<S>) -> Dual<S>;

    /// See [`Minimax::write_minimizer`].
    fn write_minimizer<S: Isa>(budgets: &Budgets<S>, output: &mut [Vector<S>]);
}

/// A class loss in `ForecastLayout::ExpertsInLanes`.
pub struct Classes<L>(pub L);

/// Applies `floor` to a forecast group, normalizes it in place and returns its valid lanes. With a
/// `tail_mask`, `group` is one forecast with classes in the lanes, and the mask marks the valid
/// lanes of its last vector.
#[inline(always)]
pub(super) fn normalize_probabilities<S: Isa>(
    group: &mut [Vector<S>],
    floor: f64,
    tail_mask: Option<Mask<S>>,
) -> Mask<S> {
    let reduction = if tail_mask.is_some() { Reduction::Horizontal } else { Reduction::Vertical };
    let [first, middle @ .., last] = group else { return Mask::splat(false) };
    let (mut sum, mut min_probability) = (*first, *first);
    for &p in &*middle {
        sum += p;
        min_probability = min_probability.min(p);
    }
    sum = reduction.sum(sum + *last);
    min_probability =
        reduction.reduce_min(min_probability.min(fill_padding(tail_mask, *last, 1.0)));
    let error = (sum - 1.0).abs();
    let is_normalized = error.le(NORMALIZED_SUM_TOLERANCE) & min_probability.ge(floor);
    if is_normalized.all() {
        return Mask::splat(true);
    }
    let mut is_valid = error.le(PROBABILITY_SUM_TOLERANCE);
    if min_probability.lt(floor * (1.0 + PROBABILITY_SUM_TOLERANCE)).any() {
        let scaled_floor = is_normalized.select(0.0, sum * floor);
        is_valid = is_valid & min_probability.ge(0.0);
        (*first, *last) =
            (first.max(scaled_floor), fill_padding(tail_mask, last.max(scaled_floor), 0.0));
        sum = *first;
        for p in middle {
            *p = p.max(scaled_floor);
            sum += *p;
        }
        sum = reduction.sum(sum + *last);
    }
    let scale = is_normalized.select(1.0, 1.0 / sum);
    for p in group {
        *p *= scale;
    }
    is_valid
}

impl<L: ClassLoss> Classes<L> {
    /// Returns each lane's probability of its outcome, and the sums if the loss needs them.
    #[inline(always)]
    fn select_outcome<S: Isa>(
        group: &[Vector<S>],
        outcome: Vector<S>,
    ) -> (Vector<S>, ProbabilitySums<S>) {
        let p = select_by_index(group, outcome);
        let can_skip_sums = L::IS_LOCAL && group.len() > 2 * LANES && !p.gt(0.5).any();
        (p, ProbabilitySums::from_group(if can_skip_sums { &[] } else { group }))
    }
}

#[inline(always)]
fn fill_padding<S: Isa>(
    tail_mask: Option<Mask<S>>,
    values: Vector<S>,
    padding_value: f64,
) -> Vector<S> {
    if let Some(tail_mask) = tail_mask { tail_mask.select(values, padding_value) } else { values }
}

/// Returns `group[index]` in each lane. An invalid index yields an arbitrary entry.
#[inline(always)]
pub(crate) fn select_by_index<S: Isa>(group: &[Vector<S>], index: Vector<S>) -> Vector<S> {
    if group.len() > 2 * LANES {
        return Vector::from_subvectors(
            #[inline(always)]
            |subvector_index| {
                let mut lanes = index.get_subvector(subvector_index).lanes();
                for (lane, value) in lanes.iter_mut().enumerate() {
                    *value = as_scalars(&group[(*value as usize).min(group.len() - 1)..])
                        [subvector_index * LANES + lane];
                }
                Vector::new(lanes)
            },
        );
    }
    let (mut selected, mut class_index) = (group[0], Vector::zero());
    for &entry in &group[1..] {
        class_index += 1.0;
        selected = index.eq(class_index).select(entry, selected);
    }
    selected
}

impl<S: Isa, L: ClassLoss> Loss<S> for Classes<L> {
    fn get_kind(&self) -> ForecastKind {
        ForecastKind::Probabilities
    }

    fn supports_width(&self, class_count: usize) -> bool {
        class_count >= 2
    }

    fn get_outcome_domain(&self, class_count: usize) -> OutcomeDomain {
        OutcomeDomain::Classes(class_count)
    }

    fn validate_and_normalize(&self, forecasts: &mut [Vector<S>], class_count: usize) -> Mask<S> {
        kernel!({
            let (mut is_valid, floor) = (Mask::splat(true), self.0.get_floor());
            unrolled!(class_count, {
                for group in forecasts.chunks_exact_mut(class_count) {
                    is_valid = is_valid & normalize_probabilities(group, floor, None);
                }
            });
            is_valid
        })
    }

    fn describe_constraint(&self) -> &'static str {
        "non-negative probabilities with a sum within 0.02 of 1"
    }

    fn score_observations(
        &self,
        forecasts: &[Vector<S>],
        class_count: usize,
        outcomes: &[Vector<S>],
        output: &mut [Vector<S>],
    ) {
        kernel!({
            unrolled!(class_count, {
                for ((group, &outcome), output) in
                    forecasts.chunks_exact(class_count).zip(outcomes).zip(output)
                {
                    let (p, sums) = Self::select_outcome(group, outcome);
                    *output = self.0.compute_loss(p, &sums);
                }
            });
        });
    }

    fn score_forecasts(
        &self,
        forecasts: &[Vector<S>],
        class_count: usize,
        outcome: &Vector<S>,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            let outcome = *outcome;
            unrolled!(class_count, {
                for (group, output) in forecasts.chunks_exact(class_count).zip(output) {
                    let (p, sums) = Self::select_outcome(group, outcome);
                    *output = self.0.compute_loss(p, &sums);
                }
            });
        });
    }

    fn compute_gradient(
        &self,
        group: &[Vector<S>],
        _class_count: usize,
        outcome: &Vector<S>,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            let outcome = *outcome;
            let ((p, sums), mut class_index) =
                (Self::select_outcome(group, outcome), Vector::zero());
            for (&entry, output) in group.iter().zip(output) {
                *output = L::compute_derivative(
                    entry,
                    outcome.eq(class_index).select(1.0, 0.0),
                    p,
                    &sums,
                );
                class_index += 1.0;
            }
        });
    }

    fn as_log_loss(&self) -> Option<Log> {
        self.0.as_log_loss()
    }

    fn is_local(&self) -> bool {
        L::IS_LOCAL
    }

    fn get_game(&self) -> Option<&dyn Game<S>> {
        Some(self)
    }
}

impl<S: Isa, L: ClassLoss> Game<S> for Classes<L> {
    fn count_columns(&self, class_count: usize) -> usize {
        class_count
    }

    fn write_loss_table(
        &self,
        forecasts: &[Vector<S>],
        class_count: usize,
        _bounds: IntervalBounds,
        output: &mut [Vector<S>],
    ) {
        kernel!({
            unrolled!(class_count, {
                for (group, output) in
                    forecasts.chunks_exact(class_count).zip(output.chunks_exact_mut(class_count))
                {
                    let sums = ProbabilitySums::from_group(group);
                    for (&p, output) in group.iter().zip(output) {
                        *output = self.0.compute_loss(p, &sums);
                    }
                }
            });
        });
    }

    fn get_solver(&self) -> Solver<'_, S> {
        Solver::Search(self)
    }
}

impl<S: Isa, L: ClassLoss> Minimax<S> for Classes<L> {
    fn compute_infeasibility(&self, budgets: &Budgets<S>, _bounds: &IntervalBounds) -> Dual<S> {
        kernel!({ L::compute_infeasibility(budgets) })
    }

    fn write_minimizer(&self, budgets: &Budgets<S>, output: &mut [Vector<S>]) {
        kernel!({ L::write_minimizer(budgets, output) });
    }

    fn is_shift_invariant(&self) -> bool {
        L::IS_SHIFT_INVARIANT
    }

    fn get_nonsmooth_threshold(&self) -> f64 {
        L::NONSMOOTH_THRESHOLD
    }

    fn is_bounded(&self) -> bool {
        L::IS_BOUNDED
    }
}

/// Writes (threshold − budget)₊, the minimizer of a bounded loss. A difference of rounding size
/// counts as zero, so that a one-hot pseudo-prediction yields a one-hot prediction. The class with
/// the smallest budget always has positive mass.
#[inline(always)]
pub fn write_thresholded_masses<S: Isa>(
    threshold: Vector<S>,
    budgets: &Budgets<S>,
    output: &mut [Vector<S>],
) {
    budgets.write_mapped(
        output,
        #[inline(always)]
        |budget| (threshold - budget).gt(4e-15).select(threshold - budget, 0.0),
    );
    output[0] = output[0].max(f64::MIN_POSITIVE);
}

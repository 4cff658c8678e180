//! Reductions over slices of vectors.

use super::{ExpertSum, Isa, LaneAxis, Mask, Vector};

/// The direction of a reduction, so that one implementation serves both lane layouts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reduction {
    /// Lanes hold independent problems, such as rounds, and are never combined.
    Vertical,
    /// Lanes hold the terms of one problem. They are reduced, and the result is broadcast.
    Horizontal,
}

impl Reduction {
    /// Returns `Vertical` for wide vectors, which support nothing else, so that their kernels omit
    /// the horizontal case.
    #[inline(always)]
    pub fn specialize<S: Isa>(self) -> Self {
        if S::SUBVECTOR_COUNT == 1 { self } else { Self::Vertical }
    }

    #[inline(always)]
    pub fn sum<S: Isa>(self, x: Vector<S>) -> Vector<S> {
        if self.specialize::<S>() == Self::Horizontal { Vector::splat(x.sum()) } else { x }
    }

    #[inline(always)]
    pub fn reduce_min<S: Isa>(self, x: Vector<S>) -> Vector<S> {
        if self.specialize::<S>() == Self::Horizontal { Vector::splat(x.reduce_min()) } else { x }
    }

    #[inline(always)]
    pub fn reduce_max<S: Isa>(self, x: Vector<S>) -> Vector<S> {
        if self.specialize::<S>() == Self::Horizontal { Vector::splat(x.reduce_max()) } else { x }
    }
}

/// Four independent partial sums, which hide the latency of an addition.
#[derive(Clone, Copy)]
pub(crate) struct Accumulators<S: Isa>([Vector<S>; 4]);

impl<S: Isa> Accumulators<S> {
    #[inline(always)]
    pub fn new() -> Self {
        Self([Vector::zero(); 4])
    }

    #[inline(always)]
    pub fn add_product(&mut self, slot: AccumulatorSlot, a: Vector<S>, b: Vector<S>) {
        self.0[slot.accumulator_index] = a.mul_add(b, self.0[slot.accumulator_index]);
    }

    /// Returns the sum in each lane, after `vector_count` vectors were added.
    #[inline(always)]
    pub fn combine(self, vector_count: usize) -> Vector<S> {
        let [a, b, c, d] = self.0;
        if vector_count <= 4 { a } else { (a + b) + (c + d) }
    }
}

/// The index of a vector in a slice, and the accumulator to which it is added.
#[derive(Clone, Copy)]
pub(crate) struct AccumulatorSlot {
    pub index: usize,
    pub accumulator_index: usize,
    pub is_last: bool,
}

/// Visits the slots of `vector_count` ≥ 1 vectors. All sums that must be bit-identical use this
/// order.
#[inline(always)]
pub(crate) fn visit_with_accumulators(vector_count: usize, mut visit: impl FnMut(AccumulatorSlot)) {
    let (mut index, last_index) = (0, vector_count - 1);
    for _ in 0..last_index / 4 {
        visit(AccumulatorSlot { index, accumulator_index: 0, is_last: false });
        visit(AccumulatorSlot { index: index + 1, accumulator_index: 1, is_last: false });
        visit(AccumulatorSlot { index: index + 2, accumulator_index: 2, is_last: false });
        visit(AccumulatorSlot { index: index + 3, accumulator_index: 3, is_last: false });
        index += 4;
    }
    for index in index..last_index {
        visit(AccumulatorSlot { index, accumulator_index: 0, is_last: false });
    }
    visit(AccumulatorSlot { index: last_index, accumulator_index: 0, is_last: true });
}

/// Returns Σ a·b in each lane.
#[inline(always)]
pub(crate) fn dot<S: Isa>(a: &[Vector<S>], b: &[Vector<S>]) -> Vector<S> {
    let (b, mut sum) = (&b[..a.len()], Accumulators::new());
    visit_with_accumulators(
        a.len(),
        #[inline(always)]
        |slot| sum.add_product(slot, a[slot.index], b[slot.index]),
    );
    sum.combine(a.len())
}

/// Returns the minimum in each lane, capped at `f64::MAX` so that subtracting it from infinity does
/// not yield NaN.
#[inline(always)]
pub(crate) fn reduce_min<S: Isa>(values: &[Vector<S>]) -> Vector<S> {
    let mut min = Vector::splat(f64::MAX);
    for &value in values {
        min = min.min(value);
    }
    min
}

/// The sum and count of the values below `threshold`.
pub(crate) struct ActiveSetSums<S: Isa> {
    threshold: Vector<S>,
    sum: Vector<S>,
    count: Vector<S>,
}

impl<S: Isa> ActiveSetSums<S> {
    #[inline(always)]
    pub fn add(&mut self, value: Vector<S>) {
        let is_active = value.lt(self.threshold);
        self.sum = is_active.select(self.sum + value, self.sum);
        self.count = is_active.select(self.count + 1.0, self.count);
    }

    /// Adds one value per expert. Use it with `Reduction::Vertical`: the sums are learner values.
    #[inline(always)]
    pub fn add_experts<A: LaneAxis>(&mut self, values: &[Vector<S>]) {
        let (mut sum, mut count) = (ExpertSum::<S, A>::new(), ExpertSum::<S, A>::new());
        for (index, &value) in values.iter().enumerate() {
            let is_active = value.lt(self.threshold);
            sum.add(index, is_active.select(value, 0.0));
            count.add(index, is_active.select(1.0, 0.0));
        }
        (self.sum, self.count) = (self.sum + sum.reduce(), self.count + count.reduce());
    }
}

/// Returns the s with `base_count`·s + Σ(s − value)₊ = `target`, by Michelot's method.
///
/// `add_values` must add each value to its argument. The method is a Newton iteration, which
/// decreases monotonically after its first step. `guess` is the starting point, or NaN for none.
#[inline(always)]
pub(crate) fn find_simplex_threshold<S: Isa>(
    target: Vector<S>,
    base_count: f64,
    guess: Vector<S>,
    reduction: Reduction,
    add_values: impl Fn(&mut ActiveSetSums<S>),
) -> Vector<S> {
    let max_threshold = target / base_count;
    let (mut threshold, mut is_upper_bound) =
        (guess.lt(max_threshold).select(guess, max_threshold), !guess.lt(max_threshold));
    loop {
        let mut active_set =
            ActiveSetSums { threshold, sum: Vector::zero(), count: Vector::zero() };
        add_values(&mut active_set);
        let next_threshold = (reduction.sum(active_set.sum) + target)
            / (reduction.sum(active_set.count) + base_count);
        let is_moving =
            next_threshold.lt(threshold) | (!is_upper_bound & next_threshold.gt(threshold));
        if !is_moving.any() {
            return threshold;
        }
        (threshold, is_upper_bound) =
            (is_moving.select(next_threshold, threshold), Mask::splat(true));
    }
}

/// Returns ln Σ `exp(get_term(i))` over `vector_count` vectors of terms.
#[inline(always)]
pub(crate) fn ln_sum_exp<S: Isa>(
    reduction: Reduction,
    vector_count: usize,
    get_term: impl Fn(usize) -> Vector<S>,
) -> Vector<S> {
    let mut max = Vector::splat(f64::MIN);
    for i in 0..vector_count {
        max = max.max(get_term(i));
    }
    let (shift, mut sum) = (reduction.reduce_max(max), Vector::zero());
    for i in 0..vector_count {
        sum += (get_term(i) - shift).exp_bounded();
    }
    shift.is_finite().select(shift + reduction.sum(sum).ln(), shift)
}

/// Adds each of `groups`, of shape (groups, `sums.len()`), to `sums`.
#[inline(always)]
pub(crate) fn add_group_sums<S: Isa>(groups: &[Vector<S>], sums: &mut [Vector<S>]) {
    let width = sums.len();
    for (entry, sum) in sums.iter_mut().enumerate() {
        // Three accumulators hide the latency of an addition.
        let (mut accumulators, triples) =
            ([*sum, Vector::zero(), Vector::zero()], groups.chunks_exact(3 * width));
        for group in triples.remainder().chunks_exact(width) {
            accumulators[0] += group[entry];
        }
        for triple in triples {
            accumulators = [
                accumulators[0] + triple[entry],
                accumulators[1] + triple[width + entry],
                accumulators[2] + triple[2 * width + entry],
            ];
        }
        *sum = accumulators[0] + accumulators[1] + accumulators[2];
    }
}

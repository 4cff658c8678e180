//! What the lanes of the sequential kernel hold, and so how a reduction over experts is computed.
//!
//! A *learner value* is a vector with one value per learner. Under [`ExpertLanes`] all its lanes
//! are equal. Both axes add in the same order, so they return the same bits for up to
//! [`MAX_EXPERTS_FOR_LEARNER_LANES`] experts.

use std::marker::PhantomData;

use super::{Isa, LANES, Mask, Vector, as_scalars, as_scalars_mut, dot};

/// Above this count, `dot` uses several accumulators, whose order `LearnerLanes` does not follow.
pub(crate) const MAX_EXPERTS_FOR_LEARNER_LANES: usize = 4 * LANES;

/// One learner, with eight experts in each vector. Padding lanes have a prior of zero.
#[derive(Clone, Copy)]
pub(crate) struct ExpertLanes;

/// Eight independent learners, with one vector for each expert.
#[derive(Clone, Copy)]
pub(crate) struct LearnerLanes;

impl LaneAxis for ExpertLanes {
    const LEARNER_COUNT: usize = 1;
    type Transposed = LearnerLanes;
}

impl LaneAxis for LearnerLanes {
    const LEARNER_COUNT: usize = LANES;
    type Transposed = ExpertLanes;
}

pub(crate) trait LaneAxis: Copy + Send + Sync + 'static {
    /// The axis that arranges experts as this one arranges learners. It reduces over learners.
    type Transposed: LaneAxis;
    const LEARNER_COUNT: usize;
    const EXPERTS_PER_VECTOR: usize = LANES / Self::LEARNER_COUNT;
    const HAS_ONE_LEARNER: bool = Self::LEARNER_COUNT == 1;

    #[inline(always)]
    fn count_vectors(expert_count: usize) -> usize {
        expert_count.div_ceil(Self::EXPERTS_PER_VECTOR)
    }

    /// Returns the index, in scalars, of one learner's value for `expert` in an array whose
    /// vectors are `stride` apart.
    #[inline(always)]
    fn get_scalar_index(expert: usize, learner: usize, stride: usize) -> usize {
        expert / Self::EXPERTS_PER_VECTOR * stride * LANES
            + expert % Self::EXPERTS_PER_VECTOR
            + learner
    }

    /// Returns the index of each lane's expert in the vector at `vector_index`.
    #[inline(always)]
    fn get_expert_indices<S: Isa>(vector_index: usize) -> Vector<S> {
        if Self::HAS_ONE_LEARNER {
            Vector::new([0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]) + (vector_index * LANES) as f64
        } else {
            Vector::splat(vector_index as f64)
        }
    }

    /// Returns the lanes of the last vector of `expert_count` experts that are not padding.
    #[inline(always)]
    fn get_valid_lanes<S: Isa>(expert_count: usize) -> Mask<S> {
        if Self::HAS_ONE_LEARNER {
            Mask::first((expert_count - 1) % LANES + 1)
        } else {
            Mask::splat(true)
        }
    }

    /// Returns one value per expert, the same for all learners, with zeros in the padding lanes.
    #[allow(clippy::chunks_exact_to_as_chunks, reason = "the chunk size depends on `Self`")]
    fn spread_experts<S: Isa>(values: impl ExactSizeIterator<Item = f64>) -> Vec<Vector<S>> {
        let mut vectors = vec![Vector::zero(); Self::count_vectors(values.len())];
        let scalars = as_scalars_mut(&mut vectors);
        for (lanes, value) in scalars.chunks_exact_mut(Self::LEARNER_COUNT).zip(values) {
            lanes.fill(value);
        }
        vectors
    }

    /// Returns the learner value that `vectors` hold for `expert`.
    #[inline(always)]
    fn get_expert<S: Isa>(vectors: &[Vector<S>], expert: usize) -> Vector<S> {
        if Self::HAS_ONE_LEARNER { as_scalars(vectors)[expert].into() } else { vectors[expert] }
    }

    /// Sets the value of `expert`. Under `ExpertLanes` the later lanes get it too, so experts that
    /// are set in index order leave valid values in the padding lanes.
    #[inline(always)]
    fn set_expert<S: Isa>(vectors: &mut [Vector<S>], expert: usize, value: Vector<S>) {
        let vector = &mut vectors[expert / Self::EXPERTS_PER_VECTOR];
        let lane = expert % Self::EXPERTS_PER_VECTOR;
        *vector = if lane == 0 { value } else { Mask::first(lane).select(*vector, value) };
    }

    /// Reads the learner value at `index` from an array with `LEARNER_COUNT` scalars per entry.
    #[inline(always)]
    fn load_entry<S: Isa>(entries: &[f64], index: usize) -> Vector<S> {
        if Self::HAS_ONE_LEARNER {
            entries[index].into()
        } else {
            Vector::new(entries.as_chunks().0[index])
        }
    }

    #[inline(always)]
    fn store_entry<S: Isa>(entries: &mut [f64], index: usize, value: Vector<S>) {
        if Self::HAS_ONE_LEARNER {
            entries[index] = value.first();
        } else {
            entries.as_chunks_mut().0[index] = value.lanes();
        }
    }

    /// The identity on learner values. It shows the compiler that the lanes are equal under
    /// `ExpertLanes`, so that a vector of several registers is computed only once.
    #[inline(always)]
    fn broadcast<S: Isa>(learner_value: Vector<S>) -> Vector<S> {
        if Self::HAS_ONE_LEARNER { learner_value.first().into() } else { learner_value }
    }

    /// Turns a lane-wise minimum over expert vectors into a learner value.
    #[inline(always)]
    fn reduce_min<S: Isa>(partial: Vector<S>) -> Vector<S> {
        if Self::HAS_ONE_LEARNER { partial.reduce_min().into() } else { partial }
    }

    #[inline(always)]
    fn reduce_max<S: Isa>(partial: Vector<S>) -> Vector<S> {
        if Self::HAS_ONE_LEARNER { partial.reduce_max().into() } else { partial }
    }

    /// Returns the learners for which `partial` is set for some expert.
    #[inline(always)]
    fn reduce_any<S: Isa>(partial: Mask<S>) -> Mask<S> {
        if Self::HAS_ONE_LEARNER { Mask::splat(partial.any()) } else { partial }
    }

    /// Returns Σ a·b over the experts.
    #[inline(always)]
    fn dot<S: Isa>(a: &[Vector<S>], b: &[Vector<S>]) -> Vector<S> {
        if Self::HAS_ONE_LEARNER {
            return dot(a, b).sum().into();
        }
        let b = &b[..a.len()];
        fold_in_sum_order(
            a.len(),
            #[inline(always)]
            |index, sum| a[index].mul_add(b[index], sum),
        )
    }
}

/// Returns what an `ExpertSum` under `LearnerLanes` does, where `add_term(expert, sum)` adds to an
/// accumulator. It completes one accumulator at a time, so they stay in registers.
#[inline(always)]
pub(crate) fn fold_in_sum_order<S: Isa>(
    expert_count: usize,
    mut add_term: impl FnMut(usize, Vector<S>) -> Vector<S>,
) -> Vector<S> {
    macro_rules! accumulate {
        ($first_expert:literal) => {{
            let (mut sum, mut expert) = (Vector::zero(), $first_expert);
            while expert < expert_count {
                (sum, expert) = (add_term(expert, sum), expert + LANES);
            }
            sum
        }};
    }
    let even = (accumulate!(0) + accumulate!(4)) + (accumulate!(2) + accumulate!(6));
    even + ((accumulate!(1) + accumulate!(5)) + (accumulate!(3) + accumulate!(7)))
}

/// A sum over experts. Expert n goes to accumulator n mod 8, and the accumulators are combined as
/// ((0 + 4) + (2 + 6)) + ((1 + 5) + (3 + 7)), which is the order of a horizontal sum.
pub(crate) struct ExpertSum<S: Isa, A> {
    /// Only the first is used under `ExpertLanes`, where its lanes are the accumulators.
    accumulators: [Vector<S>; LANES],
    axis: PhantomData<A>,
}

impl<S: Isa, A: LaneAxis> ExpertSum<S, A> {
    #[inline(always)]
    pub fn new() -> Self {
        Self { accumulators: [Vector::zero(); LANES], axis: PhantomData }
    }

    /// Terms must be added in the order of `vector_index`.
    #[inline(always)]
    pub fn add(&mut self, vector_index: usize, term: Vector<S>) {
        self.accumulators[vector_index % A::LEARNER_COUNT] += term;
    }

    #[inline(always)]
    pub fn add_product(&mut self, vector_index: usize, a: Vector<S>, b: Vector<S>) {
        let accumulator = &mut self.accumulators[vector_index % A::LEARNER_COUNT];
        *accumulator = a.mul_add(b, *accumulator);
    }

    /// Returns the sum as a learner value.
    #[inline(always)]
    pub fn reduce(&self) -> Vector<S> {
        let sums = &self.accumulators;
        if A::HAS_ONE_LEARNER {
            return sums[0].sum().into();
        }
        ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))
    }
}

#[cfg(test)]
mod tests {
    use super::{ExpertLanes, LaneAxis, LearnerLanes, MAX_EXPERTS_FOR_LEARNER_LANES};
    use crate::simd::{Isa, SimdLevel, as_scalars, dispatch};

    fn compute_dot<S: Isa, A: LaneAxis>(expert_count: usize) -> [f64; 8] {
        let a = (0..expert_count).map(|n| (n as f64 * 1.7).sin() * 10_f64.powi(n as i32 % 7));
        let b = (0..expert_count).map(|n| (n as f64 * 0.3).cos());
        A::dot::<S>(&A::spread_experts(a), &A::spread_experts(b)).lanes()
    }

    #[test]
    fn dot_is_bit_identical_on_both_axes() {
        for level in SimdLevel::list_available() {
            dispatch!(level, S => for expert_count in 1..=MAX_EXPERTS_FOR_LEARNER_LANES {
                assert_eq!(
                    compute_dot::<S, ExpertLanes>(expert_count),
                    compute_dot::<S, LearnerLanes>(expert_count)
                );
            });
        }
    }

    #[test]
    fn scalar_index_locates_spread_experts() {
        fn check<S: Isa, A: LaneAxis>() {
            let vectors = A::spread_experts::<S>((0..19).map(f64::from));
            for expert in 0..19 {
                let index = A::get_scalar_index(expert, A::LEARNER_COUNT - 1, 1);
                assert_eq!(as_scalars(&vectors)[index], expert as f64);
                assert_eq!(A::get_expert(&vectors, expert).lanes(), [expert as f64; 8]);
            }
        }
        dispatch!(SimdLevel::list_available()[0], S => {
            check::<S, ExpertLanes>();
            check::<S, LearnerLanes>();
        });
    }
}

//! The sums over the experts from which Bayes' mixture and the unweighted mean follow.
//!
//! They are indexed in this order: the weight sum, the weighted sum of each class, and the
//! unweighted sum of each class.

use crate::array::{ArrayView, Prefetcher};
use crate::loss::select_by_index;
use crate::scan::finalize::PartialSums;
use crate::simd::{
    Isa, LANES, Vector, as_scalars, as_scalars_mut, ensure_length, reset_buffer, unrolled,
};

const MAX_REGISTER_CLASS_COUNT: usize = 6;

/// The sums for as many consecutive classes as fit in the registers.
pub(super) struct RegisterSums<S: Isa> {
    first_class: usize,
    weight_sum: Vector<S>,
    weighted_sums: [Vector<S>; MAX_REGISTER_CLASS_COUNT],
    unweighted_sums: [Vector<S>; MAX_REGISTER_CLASS_COUNT],
}

impl<S: Isa> RegisterSums<S> {
    #[inline(always)]
    pub fn get_class_count() -> usize {
        if Vector::<S>::is_one_register() { MAX_REGISTER_CLASS_COUNT } else { 2 }
    }

    #[inline(always)]
    pub fn new(first_class: usize) -> Self {
        Self {
            first_class,
            weight_sum: Vector::zero(),
            weighted_sums: [Vector::zero(); MAX_REGISTER_CLASS_COUNT],
            unweighted_sums: [Vector::zero(); MAX_REGISTER_CLASS_COUNT],
        }
    }

    /// `activation` is the weight of `group` in the unweighted sums.
    #[inline(always)]
    pub fn add_group(&mut self, group: &[Vector<S>], weight: Vector<S>, activation: Vector<S>) {
        self.weight_sum += weight;
        for index in 0..Self::get_class_count() {
            if let Some(&probability) = group.get(self.first_class + index) {
                self.weighted_sums[index] = probability.mul_add(weight, self.weighted_sums[index]);
                self.unweighted_sums[index] =
                    probability.mul_add(activation, self.unweighted_sums[index]);
            }
        }
    }

    /// Calls `visit(sum_index, sum)` for each sum.
    #[inline(always)]
    pub fn visit_sums(&self, width: usize, mut visit: impl FnMut(usize, Vector<S>)) {
        if self.first_class == 0 {
            visit(0, self.weight_sum);
        }
        for index in 0..Self::get_class_count() {
            let class = self.first_class + index;
            if class < width {
                visit(1 + class, self.weighted_sums[index]);
                visit(1 + width + class, self.unweighted_sums[index]);
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(in crate::scan) struct ClassIndex(pub usize);

impl ClassIndex {
    /// A missing or invalid outcome yields an arbitrary class. The caller must detect it.
    #[inline(always)]
    pub fn new(outcome: f64, width: usize) -> Self {
        Self((outcome as usize).min(width - 1))
    }

    #[inline(always)]
    pub fn select_probability<S: Isa>(self, group: &[Vector<S>]) -> Vector<S> {
        // Indexing would spill a short group from its registers.
        if group.len() <= RegisterSums::<S>::get_class_count() {
            select_by_index(group, (self.0 as f64).into())
        } else {
            group[self.0]
        }
    }
}

/// The sums of a range of rounds that are read with experts in the lanes.
pub(in crate::scan) struct MixtureSums<S: Isa> {
    /// The current round, with experts in the lanes.
    round_sums: Vec<Vector<S>>,
    /// The finished rounds, with rounds in the lanes.
    range_sums: Vec<Vector<S>>,
    /// One tile's forecasts, and its pairs of weight and activation, if the classes are many.
    forecasts: Vec<Vector<S>>,
    weights: Vec<Vector<S>>,
}

impl<S: Isa> MixtureSums<S> {
    pub fn new() -> Self {
        let [round_sums, range_sums, forecasts, weights] = [const { Vec::new() }; 4];
        Self { round_sums, range_sums, forecasts, weights }
    }

    #[inline(always)]
    pub fn begin_round(&mut self, width: usize) {
        reset_buffer(&mut self.round_sums, 1 + 2 * width, Vector::zero());
    }

    /// Adds `vector_count` vectors of experts, from `first_vector` on. `prepare_group(index, group)`
    /// normalizes each forecast group, and returns its weight and its activation.
    #[inline(always)]
    pub fn add_tile(
        &mut self,
        view: &ArrayView,
        round: usize,
        first_vector: usize,
        vector_count: usize,
        mut prefetcher: Prefetcher,
        mut prepare_group: impl FnMut(usize, &mut [Vector<S>]) -> [Vector<S>; 2],
    ) {
        let (width, round_sums) = (view.shape[2], &mut self.round_sums[..]);
        let forecasts = ensure_length(&mut self.forecasts, vector_count * width);
        let weights = ensure_length(&mut self.weights, 2 * vector_count).as_chunks_mut().0;
        unrolled!(width, [2, 3, 4, 5, 6], {
            let fits_registers = width <= RegisterSums::<S>::get_class_count();
            let mut sums = RegisterSums::new(0);
            // Long forecasts are loaded before they are visited, so half the prefetches come first.
            let early_prefetch_count = if fits_registers { 0 } else { width / 2 };
            prefetcher.prefetch_vectors::<S>(early_prefetch_count * vector_count);
            view.visit_groups(
                round,
                first_vector * LANES,
                forecasts,
                width,
                fits_registers,
                #[inline(always)]
                |index, group| {
                    for _ in early_prefetch_count..width {
                        prefetcher.prefetch_next::<S>();
                    }
                    let [weight, activation] = prepare_group(index, group);
                    if fits_registers {
                        sums.add_group(group, weight, activation);
                    } else {
                        weights[index] = [weight, activation];
                    }
                },
            );
            for first_class in (0..width).step_by(RegisterSums::<S>::get_class_count()) {
                if !fits_registers {
                    sums = RegisterSums::new(first_class);
                    for (group, &[weight, activation]) in
                        forecasts.chunks_exact(width).zip(&*weights)
                    {
                        sums.add_group(group, weight, activation);
                    }
                }
                sums.visit_sums(
                    width,
                    #[inline(always)]
                    |sum_index, sum| round_sums[sum_index] += sum,
                );
            }
        });
    }

    /// Reduces the current round's sums into `lane`.
    #[inline(always)]
    pub fn finish_round(&mut self, lane: usize) {
        let range_sums = as_scalars_mut(ensure_length(&mut self.range_sums, self.round_sums.len()));
        for (sum_index, sum) in self.round_sums.iter().enumerate() {
            range_sums[sum_index * LANES + lane] = sum.sum();
        }
    }

    #[inline(always)]
    pub fn get_weight_sum(&self, lane: usize) -> f64 {
        as_scalars(&self.range_sums)[lane]
    }

    #[inline(always)]
    pub fn get_weighted_sum(&self, class: ClassIndex, lane: usize) -> f64 {
        as_scalars(&self.range_sums)[(1 + class.0) * LANES + lane]
    }

    /// The weights are relative to exp(−`log_shift`).
    #[inline(always)]
    pub fn write_partial_sums(&self, log_shift: f64, sums: &mut PartialSums<S>) {
        let (weighted, unweighted) = self.range_sums.split_at(1 + sums.forecast_sums.len());
        sums.mixture.set_means(log_shift.into(), weighted);
        sums.forecast_sums.copy_from_slice(unweighted);
        sums.min_cost = Vector::zero();
    }
}

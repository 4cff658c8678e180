//! Bayes' rule with rounds in the lanes: prefix products of probabilities replace prefix sums of
//! costs. Each subvector holds eight rounds and starts from its own weights.

use super::products::{MAX_ACCURATE_PRODUCT, MAX_RELATIVE_NEG_LOG_WEIGHT};
use super::sums::RegisterSums;
use crate::array::{ArrayView, Prefetcher};
use crate::loss::{Log, select_by_index};
use crate::mixture::Mixture;
use crate::scan::config::{FallbackRound, RoundRange, ScanConfig};
use crate::simd::{
    Isa, LANES, Mask, Vector, as_narrow, as_narrow_mut, as_scalars, as_scalars_mut, ensure_length,
    kernel, reduce_min, unrolled,
};

/// Narrow vectors that are loaded at a time, so that they stay in the L1 cache.
const TILE_FORECAST_VECTORS: usize = 384;

/// The buffers are used as narrow vectors. Their first axis is the subvector.
pub(in crate::scan) struct BayesRoundLaneScan<S: Isa> {
    expert_count: usize,
    /// Shape (subvectors, experts, classes).
    forecasts: Vec<Vector<S>>,
    /// Shape (subvectors, experts): the product of the outcomes' probabilities in the earlier lanes.
    prefix_products: Vec<Vector<S>>,
    /// Shape (subvectors, vectors of experts): first the products over all lanes, and then the
    /// costs from the start of the chunk to the start of the subvector.
    subvector_totals: Vec<Vector<S>>,
}

impl<S: Isa> BayesRoundLaneScan<S> {
    pub fn new() -> Self {
        let [forecasts, prefix_products, subvector_totals] = [const { Vec::new() }; 3];
        Self { expert_count: 0, forecasts, prefix_products, subvector_totals }
    }

    /// Loads and validates the experts of `view`, and adds to their `cumulative_costs`.
    #[inline(never)]
    pub fn score_block(
        &mut self,
        config: &ScanConfig<S>,
        loss: Log,
        view: &ArrayView,
        rounds: RoundRange,
        cumulative_costs: &mut [f64],
        prefetcher: &mut Prefetcher,
    ) -> Result<(), FallbackRound> {
        kernel!({
            let ([_, expert_count, width], due_rounds) =
                (view.shape, config.get_due_rounds(rounds));
            let (outcomes, has_outcome) = config.load_due_outcomes(rounds);
            let outcomes = [has_outcome.select(outcomes, f64::NAN)];
            let (outcomes, entry_count) = (as_narrow(&outcomes), expert_count * width);
            self.expert_count = expert_count;
            let mut is_valid = self.compute_products(loss, view, due_rounds, outcomes, prefetcher);
            self.accumulate_costs(loss, width, outcomes, cumulative_costs);
            for subvector_index in (0..S::SUBVECTOR_COUNT).filter(|_| due_rounds != rounds) {
                let RoundRange { first, count } = rounds.get_subvector_rounds(subvector_index);
                let forecasts = &mut as_narrow_mut(&mut self.forecasts)
                    [subvector_index * entry_count..][..entry_count];
                view.load_rounds(first, count, 0, forecasts);
                for group in forecasts.chunks_exact_mut(width) {
                    is_valid =
                        is_valid.and_subvector(subvector_index, loss.validate_and_normalize(group));
                }
            }
            rounds.check_lanes(is_valid)
        })
    }

    /// Loads `rounds`, computes their products, and returns the valid lanes.
    #[inline(always)]
    fn compute_products(
        &mut self,
        loss: Log,
        view: &ArrayView,
        rounds: RoundRange,
        outcomes: &[Vector<S::Narrow>],
        shared_prefetcher: &mut Prefetcher,
    ) -> Mask<S> {
        let ([_, expert_count, width], ones) = (view.shape, Vector::opaque(1.0));
        let (entry_count, vector_count) = (expert_count * width, expert_count.div_ceil(LANES));
        let forecasts = as_narrow_mut(ensure_length(&mut self.forecasts, entry_count));
        let prefix_products = as_narrow_mut(ensure_length(&mut self.prefix_products, expert_count));
        let products = as_scalars_mut(ensure_length(&mut self.subvector_totals, vector_count));
        let tile_size = (TILE_FORECAST_VECTORS / S::SUBVECTOR_COUNT / width).max(2);
        // A local copy stays in registers.
        let mut prefetcher = *shared_prefetcher;
        let (mut is_valid, mut first_expert) = (Mask::<S>::splat(true), 0);
        while first_expert < expert_count {
            let entries = first_expert * width..expert_count.min(first_expert + tile_size) * width;
            for subvector_index in 0..S::SUBVECTOR_COUNT {
                let RoundRange { first, count } = rounds.get_subvector_rounds(subvector_index);
                let tile = &mut forecasts[subvector_index * entry_count..][entries.clone()];
                view.load_rounds(first, count, first_expert, tile);
            }
            unrolled!(width, [2, 3, 4, 5], {
                for (subvector_index, &outcome) in outcomes.iter().enumerate() {
                    let groups = forecasts[subvector_index * entry_count..][entries.clone()]
                        .chunks_exact_mut(width);
                    let prefixes =
                        &mut prefix_products[subvector_index * expert_count + first_expert..];
                    let products =
                        &mut products[subvector_index * vector_count * LANES + first_expert..];
                    let (has_outcome, mut is_tile_valid) = (!outcome.is_nan(), Mask::splat(true));
                    for ((group, prefix), product) in groups.zip(prefixes).zip(products) {
                        for _ in 0..width {
                            prefetcher.prefetch_next::<S::Narrow>();
                        }
                        is_tile_valid = is_tile_valid & loss.validate_and_normalize(group);
                        let probability = has_outcome.select(select_by_index(group, outcome), 1.0);
                        *prefix = probability.compute_exclusive_prefix_product(ones);
                        *product = (*prefix * probability).last();
                    }
                    is_valid = is_valid.and_subvector(subvector_index, is_tile_valid);
                }
            });
            first_expert += tile_size;
        }
        *shared_prefetcher = prefetcher;
        is_valid
    }

    /// Turns the products in `subvector_totals` into cumulative costs.
    #[inline(always)]
    fn accumulate_costs(
        &mut self,
        loss: Log,
        width: usize,
        outcomes: &[Vector<S::Narrow>],
        cumulative_costs: &mut [f64],
    ) {
        let (expert_count, vector_count) = (self.expert_count, self.expert_count.div_ceil(LANES));
        let subvector_totals = as_narrow_mut(&mut self.subvector_totals);
        for (index, total) in
            cumulative_costs.as_chunks_mut().0.iter_mut().enumerate().take(vector_count)
        {
            let (mut sum, is_expert) =
                (Vector::new(*total), Mask::first(expert_count - index * LANES));
            for (subvector_index, &outcome) in outcomes.iter().enumerate() {
                let slot = &mut subvector_totals[subvector_index * vector_count + index];
                // Padding lanes get an arbitrary product that needs no recomputation.
                let products = is_expert.select(std::mem::replace(slot, sum), 0.5);
                let mut costs = -products.ln_positive();
                if products.gt(MAX_ACCURATE_PRODUCT).any() {
                    let first_entry = (subvector_index * expert_count + index * LANES) * width;
                    let forecasts = &as_narrow(&self.forecasts)[first_entry..];
                    recompute_near_one_costs(
                        loss, forecasts, width, &products, &outcome, &mut costs,
                    );
                }
                sum += costs;
            }
            *total = sum.lanes();
        }
    }

    /// Writes the weights at the start of each subvector, of shape (subvectors, vectors of
    /// experts), relative to exp(−`log_shifts`). Those below exp(−`limit`) become zero.
    #[inline(always)]
    fn write_start_weights(
        &self,
        start_neg_log_weights: &[f64],
        limit: f64,
        weights: &mut [Vector<S::Narrow>],
        log_shifts: &mut [Vector<S::Narrow>],
    ) {
        let (vector_count, starts) =
            (self.expert_count.div_ceil(LANES), start_neg_log_weights.as_chunks().0);
        for (subvector_index, log_shift) in log_shifts.iter_mut().enumerate() {
            let weights = &mut weights[subvector_index * vector_count..][..vector_count];
            let totals = &as_narrow(&self.subvector_totals)[subvector_index * vector_count..];
            for ((weight, &total), &start) in weights.iter_mut().zip(totals).zip(starts) {
                *weight = Vector::new(start) + total;
            }
            *log_shift = reduce_min(weights).reduce_min().into();
            for weight in weights {
                let relative = *weight - *log_shift;
                *weight = relative.lt(limit).select((-relative).exp_bounded(), 0.0);
            }
        }
    }

    /// Sets `mixture` to the sums of the scored block, and adds to the unweighted `forecast_sums`.
    #[inline(never)]
    pub fn mix_block(
        &self,
        start_neg_log_weights: &[f64],
        scratch: &mut Vec<Vector<S>>,
        mixture: &mut Mixture<S>,
        forecast_sums: &mut [Vector<S>],
    ) {
        kernel!({
            let (expert_count, width) = (self.expert_count, forecast_sums.len());
            let vector_count = expert_count.div_ceil(LANES);
            // `results` holds the log shift, the weight sum and the weighted sums.
            let (weights, results) =
                ensure_length(scratch, vector_count + 2 + width).split_at_mut(vector_count);
            let (weights, unweighted) = (as_narrow_mut(weights), as_narrow_mut(forecast_sums));
            let (log_shifts, weighted) = as_narrow_mut(results).split_at_mut(S::SUBVECTOR_COUNT);
            self.write_start_weights(
                start_neg_log_weights,
                MAX_RELATIVE_NEG_LOG_WEIGHT,
                weights,
                log_shifts,
            );
            unrolled!(width, [2, 3, 4, 5], {
                for subvector_index in 0..S::SUBVECTOR_COUNT {
                    let forecasts =
                        &as_narrow(&self.forecasts)[subvector_index * expert_count * width..];
                    let prefixes =
                        &as_narrow(&self.prefix_products)[subvector_index * expert_count..];
                    let weights =
                        &as_scalars(&weights[subvector_index * vector_count..])[..expert_count];
                    for first_class in (0..width).step_by(RegisterSums::<S>::get_class_count()) {
                        let mut sums = RegisterSums::new(first_class);
                        for ((group, &prefix), &weight) in
                            forecasts.chunks_exact(width).zip(prefixes).zip(weights)
                        {
                            sums.add_group(group, prefix * weight, 1.0.into());
                        }
                        sums.visit_sums(
                            width,
                            #[inline(always)]
                            |sum_index, sum| match sum_index.checked_sub(1 + width) {
                                Some(class) => {
                                    unweighted[class * S::SUBVECTOR_COUNT + subvector_index] += sum;
                                }
                                None => {
                                    weighted[sum_index * S::SUBVECTOR_COUNT + subvector_index] =
                                        sum;
                                }
                            },
                        );
                    }
                }
            });
            mixture.set_means(results[0], &results[1..]);
        });
    }

    /// Writes one vector of weights per expert, relative to exp(−shift), and returns that shift.
    #[inline(always)]
    pub fn write_weights(
        &self,
        start_neg_log_weights: &[f64],
        scratch: &mut Vec<Vector<S>>,
        output: &mut [Vector<S>],
    ) -> Vector<S> {
        let (expert_count, vector_count) = (self.expert_count, self.expert_count.div_ceil(LANES));
        let (weights, mut log_shift) =
            (as_narrow_mut(ensure_length(scratch, vector_count)), [Vector::zero()]);
        self.write_start_weights(
            start_neg_log_weights,
            f64::INFINITY,
            weights,
            as_narrow_mut(&mut log_shift),
        );
        let (weights, prefixes) = (as_scalars(weights), as_narrow(&self.prefix_products));
        for (expert, output) in output.iter_mut().enumerate() {
            *output = Vector::from_subvectors(
                #[inline(always)]
                |index| {
                    prefixes[index * expert_count + expert]
                        * weights[index * vector_count * LANES + expert]
                },
            );
        }
        log_shift[0]
    }
}

/// For each expert whose product is above `MAX_ACCURATE_PRODUCT`, sums the costs of its rounds.
#[inline(never)]
fn recompute_near_one_costs<S: Isa>(
    loss: Log,
    forecasts: &[Vector<S>],
    width: usize,
    products: &Vector<S>,
    outcomes: &Vector<S>,
    costs: &mut Vector<S>,
) {
    kernel!({
        for (lane, product) in products.lanes().into_iter().enumerate() {
            if product > MAX_ACCURATE_PRODUCT {
                let round_costs = loss.compute_cost(&forecasts[lane * width..][..width], *outcomes);
                let cost = outcomes.is_nan().select(0.0, round_costs).sum();
                *costs = Mask::only(lane).select(cost, *costs);
            }
        }
    });
}

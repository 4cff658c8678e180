//! Threads take chunks of rounds that fit in the cache. Each scores its chunk, adds the costs to the
//! shared log weights in chunk order, and then mixes and substitutes while the chunk is cached.

use super::driver::{FirstFallbackRound, Partition, RoundChunk};
use crate::batch::{Batch, BatchOutputs};
use crate::scan::config::{RoundRange, ScanConfig};
use crate::scan::finalize::{Finalizer, PartialSums};
use crate::scan::fixed_share::compute_fixed_share_log_weights;
use crate::scan::round_lanes::{RoundLaneMixer, ScoredBlock};
use crate::scan::target::{add_costs, load_neg_log_weights};
use crate::scan::weights::store_normalized_weights;
use crate::simd::{ExpertLanes, Isa, LaneAxis, Vector, as_scalars, as_scalars_mut};
use crate::thread_pool::{OrderedMutex, run_jobs};

/// Input entries in a chunk, unless one vector of rounds has more.
const MAX_CHUNK_ENTRY_COUNT: usize = 1 << 14;
const MAX_CHUNK_LENGTH: usize = 1024;
const MAX_CHUNK_COUNT: usize = 512;
/// A thread's buffers hold about this many values per input entry of its chunk, at most.
const SCRATCH_VALUES_PER_ENTRY: usize = 8;

pub(in crate::scan) struct RoundPartition<S: Isa, W: Isa> {
    chunk_length: usize,
    workers: Vec<Worker<S, W>>,
}

struct Worker<S: Isa, W: Isa> {
    /// One per `RoundRange` of the chunk.
    blocks: Vec<(ScoredBlock<W>, PartialSums<W>)>,
    mixer: RoundLaneMixer<W>,
    finalizer: Finalizer<W>,
    start_neg_log_weights: Vec<Vector<S>>,
}

impl<S: Isa, W: Isa> RoundPartition<S, W> {
    pub fn new(entries_per_round: usize, thread_count: usize) -> Self {
        let create_worker = |_| Worker {
            blocks: Vec::new(),
            mixer: RoundLaneMixer::new(),
            finalizer: Finalizer::new(),
            start_neg_log_weights: Vec::new(),
        };
        let range_count = (MAX_CHUNK_ENTRY_COUNT / W::LANES / entries_per_round)
            .clamp(1, MAX_CHUNK_LENGTH / W::LANES);
        Self {
            chunk_length: range_count * W::LANES,
            workers: (0..thread_count).map(create_worker).collect(),
        }
    }
}

impl<S: Isa, W: Isa> Partition<S, W> for RoundPartition<S, W> {
    fn get_chunk_limits(&self) -> (usize, usize) {
        (self.chunk_length, MAX_CHUNK_COUNT)
    }

    fn estimate_scratch_bytes(&self, batch: &Batch) -> usize {
        let [_, expert_count, width] = batch.forecasts.shape;
        let entry_count = self.workers.len() * self.chunk_length * expert_count * width;
        entry_count * SCRATCH_VALUES_PER_ENTRY * size_of::<f64>()
    }

    fn process_chunks(
        &mut self,
        config: &ScanConfig<W>,
        average: &[Vector<S>],
        chunks: &mut [RoundChunk<S, W>],
        outputs: &mut BatchOutputs,
        fallback: &FirstFallbackRound,
    ) {
        let (shared_average, has_share) =
            (OrderedMutex::new(average.to_vec()), config.rule.has_share());
        // The workers take chunks in turn, so each one's next chunk most likely starts this far on.
        let prefetch_distance = self.chunk_length * self.workers.len();
        let activation_count = config.batch.forecasts.shape[1] * usize::from(has_share);
        let activations = ExpertLanes::spread_experts(std::iter::repeat_n(1.0, activation_count));
        let jobs = chunks.iter_mut().zip(outputs.split_into_chunks(self.chunk_length)).enumerate();
        run_jobs(&mut self.workers, jobs, |worker, (job_index, (chunk, mut outputs))| {
            let ticket = shared_average.get_ticket(job_index);
            worker.score_chunk(config, chunk, prefetch_distance, fallback);
            // After a fallback round the shared state is wrong, but all later chunks are discarded.
            ticket.visit_in_order(|average| {
                let starts = &mut worker.start_neg_log_weights;
                if !has_share {
                    let vector_count = chunk.expert_costs.len();
                    load_neg_log_weights(average, vector_count, 0..vector_count, starts);
                    add_costs(average, &chunk.expert_costs);
                } else if chunk.rounds.end <= fallback.get_round() {
                    let ranges = RoundRange::split_rounds::<W>(chunk.rounds.clone());
                    for (rounds, (block, _)) in ranges.zip(&mut worker.blocks) {
                        compute_fixed_share_log_weights(
                            config,
                            rounds,
                            block,
                            average,
                            &activations,
                            starts,
                        );
                    }
                    starts.fill(Vector::zero());
                    chunk.final_average.get_or_insert_default().clone_from(average);
                }
            });
            if chunk.rounds.end <= fallback.get_round() {
                worker.predict_chunk(config, chunk, &mut outputs, fallback);
            }
        });
    }
}

impl<S: Isa, W: Isa> Worker<S, W> {
    fn score_chunk(
        &mut self,
        config: &ScanConfig<W>,
        chunk: &mut RoundChunk<S, W>,
        prefetch_distance: usize,
        fallback: &FirstFallbackRound,
    ) {
        let ranges = RoundRange::split_rounds::<W>(chunk.rounds.clone());
        let block_count = self.blocks.len().max(ranges.len());
        self.blocks.resize_with(block_count, || (ScoredBlock::new(), PartialSums::new()));
        let costs = as_scalars_mut(&mut chunk.expert_costs);
        costs.fill(0.0);
        let mut prefetcher = config.batch.forecasts.create_prefetcher([
            chunk.rounds.start + prefetch_distance,
            0,
            0,
        ]);
        for (rounds, (block, sums)) in ranges.zip(&mut self.blocks) {
            fallback.run_unless_cancelled(rounds, || {
                sums.reset_sums(config.objective.forecast_width);
                block.prepare_block(config, 0, &self.mixer);
                block.score_block(config, rounds, costs, &mut prefetcher, sums)
            });
        }
    }

    fn predict_chunk(
        &mut self,
        config: &ScanConfig<W>,
        chunk: &mut RoundChunk<S, W>,
        outputs: &mut BatchOutputs,
        fallback: &FirstFallbackRound,
    ) {
        let (starts, first_round) = (as_scalars(&self.start_neg_log_weights), chunk.rounds.start);
        let ranges = RoundRange::split_rounds::<W>(chunk.rounds.clone());
        for (rounds, (block, sums)) in ranges.zip(&mut self.blocks) {
            fallback.run_unless_cancelled(rounds, || {
                self.mixer.mix_block(config, block, rounds, starts, sums);
                self.finalizer.finalize_rounds(
                    config,
                    rounds,
                    sums,
                    outputs,
                    first_round,
                    &mut chunk.totals,
                )?;
                if !outputs.weights.is_empty() {
                    let (weights, _) = self.mixer.compute_weights(config, block, starts);
                    let rows = rounds.slice_rows(outputs.weights, first_round, weights.len());
                    store_normalized_weights(weights, rows);
                }
                Ok(())
            });
        }
    }
}

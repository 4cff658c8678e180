//! Threads take blocks of experts. Each block passes through the whole chunk on its own, and then
//! the blocks' partial sums are merged in block order.

use std::ops::Range;

use super::driver::{FirstFallbackRound, Partition, RoundChunk};
use crate::array::{Prefetcher, TILE_VECTORS};
use crate::batch::{Batch, BatchOutputs};
use crate::scan::bayes::BayesExpertLaneScan;
use crate::scan::config::{ExpertBlock, RoundRange, ScanConfig};
use crate::scan::expert_lanes::ExpertLaneScan;
use crate::scan::finalize::{Finalizer, PartialSums};
use crate::scan::round_lanes::{RoundLaneMixer, ScoredBlock};
use crate::scan::target::{LaneTotals, load_neg_log_weights};
use crate::scan::weights::{normalize_weight_rows, store_neg_log_weights};
use crate::simd::{Isa, LANES, Vector, as_scalars, as_scalars_mut};
use crate::thread_pool::run_jobs;

/// A chunk has at most this many ranges of rounds, and fewer if they would exceed either of the
/// next two limits.
const MAX_RANGE_COUNT: usize = 64;
const MAX_RANGES_TIMES_ENTRIES: usize = 1 << 26;
const MAX_RANGES_TIMES_WIDTH: usize = 1 << 16;
/// Long blocks are read fastest, but the threads need several to share.
const PREFERRED_BLOCK_SIZE: usize = 2048;
const MIN_BLOCK_COUNT: usize = 4;
/// There are more blocks only to keep them near `MAX_BLOCK_SIZE`.
const MAX_BLOCK_COUNT: usize = 16;
const MAX_BLOCK_SIZE: usize = 8192;
/// Vectors of partial sums to merge that justify one more thread.
const MERGED_VECTORS_PER_THREAD: usize = 4096;

pub(in crate::scan) struct ExpertPartition<S: Isa> {
    chunk_length: usize,
    /// Experts per block: a multiple of `LANES`.
    block_size: usize,
    uses_expert_lanes: bool,
    workers: Vec<Worker<S>>,
    /// Shape (blocks, ranges of rounds).
    partial_sums: Vec<Vec<PartialSums<S>>>,
}

struct Worker<S: Isa> {
    expert_lanes: ExpertLaneScan<S>,
    bayes_expert_lanes: BayesExpertLaneScan<S>,
    scored_block: ScoredBlock<S>,
    mixer: RoundLaneMixer<S>,
    finalizer: Finalizer<S>,
    merged_sums: PartialSums<S>,
    scratch: Vec<Vector<S>>,
}

/// One block of experts in one chunk.
struct BlockJob<'a, 'b, S: Isa> {
    block: ExpertBlock<'a>,
    rounds: Range<usize>,
    /// One per range of rounds.
    sums: &'a mut [PartialSums<S>],
    /// The block's columns of each round's output weights, or empty if those are not requested.
    weight_rows: &'a mut [&'b mut [f64]],
}

impl<S: Isa> ExpertPartition<S> {
    /// Without `uses_expert_lanes`, each block is processed in tiles with rounds in the lanes.
    pub fn new(
        expert_count: usize,
        width: usize,
        uses_expert_lanes: bool,
        thread_count: usize,
    ) -> Self {
        let create_worker = |_| Worker {
            expert_lanes: ExpertLaneScan::new(),
            bayes_expert_lanes: BayesExpertLaneScan::new(),
            scored_block: ScoredBlock::new(),
            mixer: RoundLaneMixer::new(),
            finalizer: Finalizer::new(),
            merged_sums: PartialSums::new(),
            scratch: Vec::new(),
        };
        let range_count = (MAX_RANGES_TIMES_ENTRIES / (expert_count * width))
            .clamp(1, MAX_RANGES_TIMES_WIDTH / width + 1)
            .min(MAX_RANGE_COUNT);
        let block_count = expert_count
            .div_ceil(PREFERRED_BLOCK_SIZE)
            .clamp(MIN_BLOCK_COUNT, MAX_BLOCK_COUNT.max(expert_count / MAX_BLOCK_SIZE));
        Self {
            chunk_length: range_count * LANES,
            block_size: expert_count.div_ceil(block_count).next_multiple_of(LANES),
            uses_expert_lanes,
            workers: (0..thread_count).map(create_worker).collect(),
            partial_sums: Vec::new(),
        }
    }

    /// Computes the partial sums of all blocks, and writes negative log weights to `weights`.
    fn sum_blocks(
        &mut self,
        config: &ScanConfig<S>,
        average: &[Vector<S>],
        chunk: &mut RoundChunk<S, S>,
        weights: &mut [f64],
        fallback: &FirstFallbackRound,
    ) {
        let [_, expert_count, width] = config.batch.forecasts.shape;
        let (block_size, vector_count) = (self.block_size, chunk.expert_costs.len());
        self.partial_sums.resize_with(expert_count.div_ceil(block_size), Vec::new);
        let mut weight_rows: Vec<_> = self.partial_sums.iter().map(|_| Vec::new()).collect();
        for row in weights.chunks_exact_mut(expert_count) {
            for (rows, columns) in weight_rows.iter_mut().zip(row.chunks_mut(block_size)) {
                rows.push(columns);
            }
        }
        let costs = as_scalars_mut(&mut chunk.expert_costs).chunks_mut(block_size);
        let jobs = costs.zip(&mut self.partial_sums).zip(&mut weight_rows).enumerate();
        run_jobs(&mut self.workers, jobs, |worker, (block_index, ((costs, sums), weight_rows))| {
            let (first_expert, mut starts) =
                (block_index * block_size, std::mem::take(&mut worker.scratch));
            let vector_indices = first_expert / LANES..(first_expert + costs.len()) / LANES;
            load_neg_log_weights(average, vector_count, vector_indices, &mut starts);
            costs.fill(0.0);
            sums.resize_with(chunk.rounds.len().div_ceil(LANES), PartialSums::new);
            for sums in sums.iter_mut() {
                sums.reset_sums(width);
            }
            let block = ExpertBlock {
                first_expert,
                start_neg_log_weights: as_scalars(&starts),
                cumulative_costs: costs,
            };
            let job = BlockJob { block, rounds: chunk.rounds.clone(), sums, weight_rows };
            if self.uses_expert_lanes {
                worker.sum_with_expert_lanes(config, job, fallback);
            } else {
                worker.sum_with_round_lanes(config, job, fallback);
            }
            worker.scratch = starts;
        });
    }

    /// Merges the partial sums of each range of rounds, and writes its outputs.
    fn finalize_chunk(
        &mut self,
        config: &ScanConfig<S>,
        chunk: &mut RoundChunk<S, S>,
        outputs: &mut BatchOutputs,
        fallback: &FirstFallbackRound,
    ) {
        let ([_, expert_count, width], blocks) = (config.batch.forecasts.shape, &self.partial_sums);
        let ranges = RoundRange::split_rounds::<S>(chunk.rounds.clone());
        let mut totals = vec![LaneTotals::new(); ranges.len()];
        let vector_count = ranges.len() * width * blocks.len() + outputs.weights.len() / LANES;
        let thread_count = self.workers.len().min(1 + vector_count / MERGED_VECTORS_PER_THREAD);
        let jobs = ranges.enumerate().zip(outputs.split_into_chunks(LANES).zip(&mut totals));
        let workers = &mut self.workers[..thread_count];
        run_jobs(workers, jobs, |worker, ((range_index, rounds), (mut outputs, totals))| {
            let sums = &mut worker.merged_sums;
            sums.clone_from(&blocks[0][range_index]);
            for block in &blocks[1..] {
                sums.merge_sums(&block[range_index], config.eta);
            }
            fallback.run_unless_cancelled(rounds, || {
                worker.finalizer.finalize_rounds(
                    config,
                    rounds,
                    sums,
                    &mut outputs,
                    rounds.first,
                    totals,
                )?;
                if !outputs.weights.is_empty() {
                    normalize_weight_rows(
                        outputs.weights,
                        expert_count,
                        config.eta,
                        &mut worker.scratch,
                    );
                }
                Ok(())
            });
        });
        for range_totals in &totals {
            chunk.totals.merge_totals(range_totals);
        }
    }
}

impl<S: Isa> Partition<S, S> for ExpertPartition<S> {
    fn get_chunk_limits(&self) -> (usize, usize) {
        (self.chunk_length, 1)
    }

    fn estimate_scratch_bytes(&self, batch: &Batch) -> usize {
        let [round_count, expert_count, width] = batch.forecasts.shape;
        let range_count = self.chunk_length.min(round_count).div_ceil(LANES);
        // A `PartialSums` has about four vectors per class, and a worker a few per expert and class.
        let sum_vector_count = expert_count.div_ceil(self.block_size) * range_count * 4 * width;
        let worker_vector_count = 4 * self.block_size + 16 * width + expert_count / LANES;
        (expert_count / LANES + sum_vector_count + self.workers.len() * worker_vector_count)
            * size_of::<Vector<S>>()
    }

    fn process_chunks(
        &mut self,
        config: &ScanConfig<S>,
        average: &[Vector<S>],
        chunks: &mut [RoundChunk<S, S>],
        outputs: &mut BatchOutputs,
        fallback: &FirstFallbackRound,
    ) {
        let chunk = &mut chunks[0];
        self.sum_blocks(config, average, chunk, outputs.weights, fallback);
        if chunk.rounds.end <= fallback.get_round() {
            self.finalize_chunk(config, chunk, outputs, fallback);
        }
    }
}

impl<S: Isa> Worker<S> {
    fn sum_with_expert_lanes(
        &mut self,
        config: &ScanConfig<S>,
        job: BlockJob<S>,
        fallback: &FirstFallbackRound,
    ) {
        let BlockJob { mut block, rounds, sums, weight_rows } = job;
        self.expert_lanes.begin_block();
        self.bayes_expert_lanes.begin_block(rounds.start);
        let mut weight_rows = weight_rows.chunks_mut(LANES);
        for (rounds, sums) in RoundRange::split_rounds::<S>(rounds).zip(sums) {
            let rows = weight_rows.next().unwrap_or_default();
            fallback.run_unless_cancelled(rounds, || match config.product_loss {
                Some(loss) => self
                    .bayes_expert_lanes
                    .process_block(config, loss, rounds, &mut block, sums, rows),
                None => self.expert_lanes.process_block(config, rounds, &mut block, sums, rows),
            });
        }
    }

    fn sum_with_round_lanes(
        &mut self,
        config: &ScanConfig<S>,
        job: BlockJob<S>,
        fallback: &FirstFallbackRound,
    ) {
        let BlockJob { block, rounds, sums, weight_rows } = job;
        let [_, expert_count, width] = config.batch.forecasts.shape;
        let tile_size = if config.product_loss.is_some() {
            TILE_VECTORS / width / LANES * LANES
        } else {
            (TILE_VECTORS / width).max(2)
        };
        let tiles = block
            .start_neg_log_weights
            .chunks(tile_size)
            .zip(block.cumulative_costs.chunks_mut(tile_size));
        let (scored_block, mixer) = (&mut self.scored_block, &mut self.mixer);
        for (first_expert, (starts, costs)) in
            (block.first_expert..expert_count).step_by(tile_size).zip(tiles)
        {
            let mut weight_rows = weight_rows.chunks_mut(LANES);
            for (rounds, sums) in RoundRange::split_rounds::<S>(rounds.clone()).zip(&mut *sums) {
                let rows = weight_rows.next();
                fallback.run_unless_cancelled(rounds, || {
                    scored_block.prepare_block(config, first_expert, mixer);
                    scored_block.score_block(
                        config,
                        rounds,
                        costs,
                        &mut { Prefetcher::IDLE },
                        sums,
                    )?;
                    mixer.mix_block(config, scored_block, rounds, starts, sums);
                    if let Some(rows) = rows {
                        let (weights, log_shift) =
                            mixer.compute_weights(config, scored_block, starts);
                        let first_column = first_expert - block.first_expert;
                        store_neg_log_weights(weights, &log_shift, config.eta, rows, first_column);
                    }
                    Ok(())
                });
            }
        }
    }
}

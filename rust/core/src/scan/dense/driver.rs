//! Splits the rounds into chunks, has a `Partition` process them, and commits them in order.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::batch::{Batch, BatchOutputs};
use crate::error::Result;
use crate::progress::ProgressReporter;
use crate::scan::config::{FallbackRound, RoundRange, ScanConfig, ScanSettings};
use crate::scan::target::{LaneTotals, Scan, ScanTarget, add_costs};
use crate::simd::{Isa, LANES, Mask, Vector, kernel};

/// Input entries between two progress reports, at most, unless one chunk has more.
const MAX_ENTRIES_PER_STEP: usize = 1 << 25;
/// Chunks in the first step of a batch. Each step has `STEP_GROWTH_FACTOR` times more than the last.
const INITIAL_CHUNK_COUNT: usize = 32;
const STEP_GROWTH_FACTOR: usize = 4;

/// Consecutive rounds and their results. `S` is the learner's vector type, and `W` the kernel's.
pub(in crate::scan) struct RoundChunk<S: Isa, W: Isa> {
    pub rounds: Range<usize>,
    /// One vector per eight experts.
    pub expert_costs: Vec<Vector<S>>,
    /// The state of the average after the chunk, under fixed share. Otherwise the costs imply it.
    pub final_average: Option<Vec<Vector<S>>>,
    pub totals: LaneTotals<W>,
}

pub(in crate::scan) trait Partition<S: Isa, W: Isa>: Send {
    /// Returns the rounds per chunk, and the most chunks that `process_chunks` accepts.
    fn get_chunk_limits(&self) -> (usize, usize);

    fn estimate_scratch_bytes(&self, batch: &Batch) -> usize;

    /// `average` and `outputs` start at the first chunk. The results of a chunk are valid if it
    /// ends before `fallback`.
    fn process_chunks(
        &mut self,
        config: &ScanConfig<W>,
        average: &[Vector<S>],
        chunks: &mut [RoundChunk<S, W>],
        outputs: &mut BatchOutputs,
        fallback: &FirstFallbackRound,
    );
}

/// The first round that any thread has found to need the sequential kernel.
pub(in crate::scan) struct FirstFallbackRound(AtomicUsize);

impl FirstFallbackRound {
    /// Calls `process` unless `rounds` would be discarded, and records its error.
    pub fn run_unless_cancelled(
        &self,
        rounds: RoundRange,
        process: impl FnOnce() -> std::result::Result<(), FallbackRound>,
    ) {
        if rounds.first < self.get_round()
            && let Err(round) = process()
        {
            self.0.fetch_min(round, Relaxed);
        }
    }

    /// Returns `usize::MAX` if there is none.
    pub fn get_round(&self) -> usize {
        self.0.load(Relaxed)
    }
}

pub(in crate::scan) struct DenseScan<S: Isa, W: Isa> {
    settings: ScanSettings<W>,
    partition: Box<dyn Partition<S, W>>,
    chunks: Vec<RoundChunk<S, W>>,
}

impl<S: Isa, W: Isa> DenseScan<S, W> {
    pub fn create_boxed(
        settings: ScanSettings<W>,
        partition: impl Partition<S, W> + 'static,
    ) -> Box<dyn Scan<S>> {
        Box::new(Self { settings, partition: Box::new(partition), chunks: Vec::new() })
    }
}

impl<S: Isa, W: Isa> Scan<S> for DenseScan<S, W> {
    fn estimate_scratch_bytes(&self, batch: &Batch) -> usize {
        self.partition.estimate_scratch_bytes(batch)
    }

    fn run_rounds(
        &mut self,
        target: &mut ScanTarget<S>,
        batch: &Batch,
        outputs: &mut BatchOutputs,
        first_round: usize,
        progress: &mut ProgressReporter,
    ) -> Result<usize> {
        // Missing forecasts tend to occur in consecutive rounds.
        let expects_missing = first_round > 0 && !target.all_awake_in_last_round;
        if expects_missing || target.status.has_new_experts(None) {
            return Ok(first_round);
        }
        let Some(config) = target.create_config(&self.settings, batch) else {
            return Ok(first_round);
        };
        let [round_count, expert_count, width] = batch.forecasts.shape;
        let (chunk_length, max_chunk_count) = self.partition.get_chunk_limits();
        let chunk_entry_count = chunk_length * expert_count * width;
        let max_chunk_count = max_chunk_count.min(MAX_ENTRIES_PER_STEP / chunk_entry_count).max(1);
        // After one fallback round more are likely, so a resumed scan starts with little to discard.
        let mut chunk_count =
            if first_round == 0 { max_chunk_count.min(INITIAL_CHUNK_COUNT) } else { 1 };
        let (mut round, mut end) = (first_round, round_count);
        while round < end {
            let (config, config_end) = config.start_at_round(round);
            let rounds = round..end.min(config_end).min(round + chunk_length * chunk_count);
            let chunks =
                prepare_chunks(&mut self.chunks, rounds.clone(), chunk_length, expert_count);
            let entry_count = chunks.len() * chunk_entry_count;
            let fallback = FirstFallbackRound(AtomicUsize::new(usize::MAX));
            let outputs = &mut outputs.slice_rounds(rounds);
            self.partition.process_chunks(
                &config,
                target.get_average(),
                chunks,
                outputs,
                &fallback,
            );
            // The rounds of the failed chunk before the fallback round are processed again.
            end = end.min(fallback.get_round());
            for chunk in chunks.iter_mut().take_while(|chunk| chunk.rounds.end <= end) {
                commit_chunk(target, chunk);
                round = chunk.rounds.end;
            }
            chunk_count = max_chunk_count.min(STEP_GROWTH_FACTOR * chunk_count);
            progress.record_work(round, entry_count)?;
        }
        if round > first_round {
            target.finish_scan(&self.settings, batch);
            self.settings.kernel.count_rounds(round - first_round);
            let has_outcomes = target.totals.get_learner_totals().round_count.first() > 0.0;
            if has_outcomes && round > self.settings.delay {
                kernel!({ target.status.mark_seen(None, 1.0, Mask::splat(true)) });
            }
        }
        Ok(round)
    }
}

/// Returns empty chunks that cover `rounds`.
fn prepare_chunks<S: Isa, W: Isa>(
    chunks: &mut Vec<RoundChunk<S, W>>,
    rounds: Range<usize>,
    chunk_length: usize,
    expert_count: usize,
) -> &mut [RoundChunk<S, W>] {
    let (chunk_count, end) = (rounds.len().div_ceil(chunk_length), rounds.end);
    chunks.resize_with(chunk_count.max(chunks.len()), || RoundChunk {
        rounds: 0..0,
        expert_costs: vec![Vector::zero(); expert_count.div_ceil(LANES)],
        final_average: None,
        totals: LaneTotals::new(),
    });
    for (chunk, first) in chunks.iter_mut().zip(rounds.step_by(chunk_length)) {
        (chunk.rounds, chunk.totals) = (first..end.min(first + chunk_length), LaneTotals::new());
    }
    &mut chunks[..chunk_count]
}

fn commit_chunk<S: Isa, W: Isa>(target: &mut ScanTarget<S>, chunk: &RoundChunk<S, W>) {
    match &chunk.final_average {
        Some(average) => target.get_average().copy_from_slice(average),
        None => add_costs(target.get_average(), &chunk.expert_costs),
    }
    target.add_lane_totals(&chunk.totals);
    kernel!({ target.totals.add_expert_costs(&chunk.expert_costs) });
}

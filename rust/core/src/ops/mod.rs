//! Stateless functions on arrays. The round index of an error is the index of the observation.

mod ensemble_scores;
mod group_rows;
mod pool;
mod score;
mod transform;

pub use ensemble_scores::{compute_ensemble_crps, compute_interval_score, compute_normal_crps};
pub use group_rows::group_rows;
pub use pool::{
    PoolLoss, PoolRows, PoolRule, QUANTILE_MEMBER_COUNT, QuantileScales, QuantileTable,
    accumulate_sums, add_pool_rows, add_quantile_rows, blend_rows, clip_deviations,
    combine_quantiles, compute_pool_weights, summarize_quantiles,
};
pub use score::{ScoreOutput, score_observations};
pub use transform::{Transform, apply_transform, compute_log_mixture, substitute_rows};

use crate::error::Result;
use crate::progress::ProgressReporter;
use crate::simd::SimdLevel;
use crate::thread_pool::fill_in_parallel;

/// How a stateless function is executed.
pub struct ExecutionOptions<'a, 'callback> {
    pub simd_level: SimdLevel,
    pub thread_count: usize,
    pub progress: &'a mut ProgressReporter<'callback>,
}

impl ExecutionOptions<'_, '_> {
    /// Calls `fill_in_parallel` with these options.
    fn fill_rows(
        self,
        output: &mut [f64],
        row_width: usize,
        row_cost: usize,
        fill_chunk: impl Fn(usize, &mut [f64]) -> Result<()> + Sync,
    ) -> Result<()> {
        fill_in_parallel(self.thread_count, self.progress, output, row_width, row_cost, &fill_chunk)
    }

    /// Checks that each thread that can get one of `row_count` rows can allocate its scratch.
    fn ensure_scratch(&self, row_count: usize, bytes_per_thread: usize) -> Result<()> {
        crate::memory::ensure_available(
            bytes_per_thread.saturating_mul(self.thread_count.min(row_count)),
        )
    }
}

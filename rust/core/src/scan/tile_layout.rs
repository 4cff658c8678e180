//! The tiles in which kernels with experts in the lanes read each round, and their prefetching.

use crate::array::{ArrayView, Prefetcher};
use crate::simd::LANES;

/// Vectors of forecasts in a tile. With larger tiles, the memory bus idles while the CPU works.
const TILE_FORECAST_VECTORS: usize = 64;
/// In tiles.
const PREFETCH_DISTANCE: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct TileLayout {
    /// Vectors of experts in a tile.
    pub vectors_per_tile: usize,
    tiles_per_round: usize,
    /// `PREFETCH_DISTANCE` as whole rounds and remaining tiles.
    prefetch_round_offset: usize,
    prefetch_tile_offset: usize,
}

impl TileLayout {
    pub fn new(forecasts: &ArrayView) -> Self {
        let vector_count = forecasts.shape[1].div_ceil(LANES);
        let tiles_per_round =
            vector_count.div_ceil(TILE_FORECAST_VECTORS.div_ceil(forecasts.shape[2]));
        Self {
            vectors_per_tile: vector_count.div_ceil(tiles_per_round),
            tiles_per_round,
            prefetch_round_offset: PREFETCH_DISTANCE / tiles_per_round,
            prefetch_tile_offset: PREFETCH_DISTANCE % tiles_per_round,
        }
    }

    /// Returns a prefetcher for the tile that lies `PREFETCH_DISTANCE` tiles after the given one.
    #[inline(always)]
    pub fn create_prefetcher(
        self,
        forecasts: &ArrayView,
        round: usize,
        tile_index: usize,
    ) -> Prefetcher {
        let tile_index = tile_index + self.prefetch_tile_offset;
        let carry = usize::from(tile_index >= self.tiles_per_round);
        let expert = (tile_index - carry * self.tiles_per_round) * self.vectors_per_tile * LANES;
        forecasts.create_prefetcher([round + self.prefetch_round_offset + carry, expert, 0])
    }
}

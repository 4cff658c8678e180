//! Combinations of quantile forecasts other than their level-by-level mean.

mod linear_pool;

pub(crate) use linear_pool::{LevelGrid, LinearPool, pad_levels};

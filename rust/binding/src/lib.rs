//! `quasisum._native`: the Python binding of the core. Its signatures are in `_native.pyi`.

mod arrays;
mod errors;
mod runtime;
mod functions;
mod pool;
mod quantiles;
mod results;
mod engine;
mod grouped;

/// mimalloc retains and reuses large blocks. With the system allocator, page faults take longer
/// than the computation when there are few rounds and many experts.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::engine::Engine;
    #[pymodule_export]
    use crate::errors::InputError;
    #[pymodule_export]
    use crate::functions::{
        crps_ensemble, crps_normal, group_rows, interval_score, log_mix, score, substitute,
        transform,
    };
    #[pymodule_export]
    use crate::grouped::GroupedEngine;
    #[pymodule_export]
    use crate::pool::{
        accumulate_sums, add_pool_rows, blend_rows, clip_deviations, compute_pool_weights,
        count_pool_sums,
    };
    #[pymodule_export]
    use crate::quantiles::{add_quantile_rows, combine_quantiles, summarize_quantiles};
    #[pymodule_export]
    use crate::runtime::{
        force_kernel, get_simd_level, list_simd_levels, set_simd_level, take_kernel_counts,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

"""The environment variables of a benchmark process."""

import os

# These would restrict OpenBLAS to the kernels of an older CPU, which slows the baselines.
REMOVED_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "PJRT_NPROC",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
)


def build_environment(*, is_single_threaded):
    """Return `os.environ` with each library at one thread, or at its default thread count."""
    removed = REMOVED_VARIABLES + THREAD_COUNT_VARIABLES
    environment = {name: value for name, value in os.environ.items() if name not in removed}
    return environment | dict.fromkeys(THREAD_COUNT_VARIABLES if is_single_threaded else (), "1")

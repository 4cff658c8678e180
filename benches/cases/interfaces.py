"""Frames, the command line and import time, against the same work without the interface."""

import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from ..model import Job, compare_to_reference, format_shape
from .workloads import BOA_FEW_EXPERTS, BOA_MANY_EXPERTS

TABLE_WORKLOAD = BOA_FEW_EXPERTS.replace_fields(shape=(200_000, 10))
FRAME_CONSTRUCTORS = {"pandas": "DataFrame", "polars": "DataFrame", "pyarrow": "table"}
COPY_PROGRAM = "import polars, sys; polars.read_{0}(sys.argv[1]).write_{0}(sys.argv[2])"


def make_columns(workload=TABLE_WORKLOAD):
    x, y = workload.load_input()
    return {f"model{n}": column.copy() for n, column in enumerate(x.T)}, y


def prepare_frame(library, workload):
    forecasts, y = make_columns(workload)
    table = getattr(import_module(library), FRAME_CONSTRUCTORS[library])(forecasts)
    return Job(lambda: workload.make_aggregator().run(table, y), len(y) * len(forecasts))


def run_process(*arguments):
    subprocess.run(arguments, check=True, capture_output=True)


def prepare_command(extension, is_library):
    import polars

    forecasts, y = make_columns()
    directory = TemporaryDirectory()
    write_table = getattr(polars.DataFrame(forecasts | {"y": y}), f"write_{extension}")
    write_table(Path(directory.name, f"in.{extension}"))

    def run_command():
        input_path, output_path = (
            Path(directory.name, f"{name}.{extension}") for name in ("in", "out")
        )
        output_path.unlink(missing_ok=True)
        if is_library:
            options = "--target", "y", "--loss", "square", "--out", output_path
            run_process(sys.executable, "-m", "quasisum", "run", input_path, *options)
        else:
            run_process(
                sys.executable, "-c", COPY_PROGRAM.format(extension), input_path, output_path
            )

    return Job(run_command, len(y) * len(forecasts))


def prepare_import(module):
    return Job(partial(run_process, sys.executable, "-c", f"import {module}"), 1)


def list_cases():
    shape = format_shape(TABLE_WORKLOAD.shape)
    for workload in (TABLE_WORKLOAD, BOA_MANY_EXPERTS):
        for library in FRAME_CONSTRUCTORS:
            name = f"{library} {format_shape(workload.shape)}"
            prepare_job = partial(prepare_frame, library, workload)
            yield compare_to_reference("interfaces", name, prepare_job, "array", workload)
    for extension in ("csv", "parquet"):
        prepare_job = partial(prepare_command, extension, True)
        prepare_copy = partial(prepare_command, extension, False)
        name = f"command line {extension} {shape}"
        yield compare_to_reference(
            "interfaces",
            name,
            prepare_job,
            "copying it with polars",
            prepare_copy,
            is_threaded=True,
        )
    prepare_job = partial(prepare_import, "quasisum")
    prepare_numpy = partial(prepare_import, "numpy")
    yield compare_to_reference(
        "interfaces", "import", prepare_job, "importing NumPy", prepare_numpy, is_threaded=True
    )

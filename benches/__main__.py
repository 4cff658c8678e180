"""Run the benchmarks, check that all implementations agree, and print the ratios as Markdown.

Benchmarks are named group/case/implementation/threads, and -k selects them as it does in pytest:

    python -m benches -k "headline and one_thread"
    python -m benches -k "loops and BOA and not NumPy"
    python -m benches -k "batch and quasisum"      # no baselines: the fastest way to time a change

A disagreement or an error makes the command fail. A missed target is only reported.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from .environment import build_environment
from .report import GROUP_TITLES, format_markdown
from .results import collect_results

BENCHMARK_DIRECTORY = Path(__file__).parent
JAX_CACHE_VARIABLES = {
    "JAX_COMPILATION_CACHE_DIR": str(BENCHMARK_DIRECTORY.parent / ".benchmarks" / "jax"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}
START_MARKER, END_MARKER = "<!-- benchmarks -->", "<!-- /benchmarks -->"


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m benches",
        description=__doc__,
        epilog="groups: " + " ".join([*GROUP_TITLES, "memory", "panel"]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("-k", default="", metavar="EXPRESSION", help="select benchmarks")
    add("--seconds", default=0.1, type=float, help="time for each implementation (default 0.1)")
    add("--passes", default=1, type=int, help="run everything this often and keep the best times")
    add(
        "--tables",
        type=Path,
        metavar="PAGE",
        help=f"write the tables between {START_MARKER} and {END_MARKER}",
    )
    add("--chart", type=Path, metavar="FILE", help="draw the chart, as .svg or .png")
    options = parser.parse_args()
    page = options.tables
    if page and not (
        page.is_file() and re.search(f"(?s){START_MARKER}.*{END_MARKER}", page.read_text("utf-8"))
    ):
        parser.error(f"{page} must be a file that contains {START_MARKER} and then {END_MARKER}")
    return options


def pin_to_one_core():
    # XLA has a thread pool that no variable limits.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def run_pytest(options, is_single_threaded):
    """Libraries size their thread pools on import, so each setting needs a process of its own."""
    environment = build_environment(is_single_threaded=is_single_threaded) | JAX_CACHE_VARIABLES
    with TemporaryDirectory() as directory:
        record_path = Path(directory, "record.json")
        command = [
            *(sys.executable, "-m", "pytest", BENCHMARK_DIRECTORY),
            *("-q", "-rfEs", "--tb=short", "-o", "addopts="),
            *("-W", "ignore:Not saving anything"),
            *("-k", options.k, "-m", "one_thread" if is_single_threaded else "not one_thread"),
            *("--benchmark-quiet", "--benchmark-disable-gc", f"--benchmark-json={record_path}"),
            f"--benchmark-max-time={options.seconds}",
        ]
        preexec_function = (
            pin_to_one_core if is_single_threaded and sys.platform == "linux" else None
        )
        exit_code = subprocess.run(
            command, env=environment, stdout=sys.stderr, preexec_fn=preexec_function
        ).returncode
        has_passed = exit_code in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        text = record_path.read_text() if record_path.exists() else ""
    return has_passed, json.loads(text) if text else {"benchmarks": []}


def main():
    options = parse_arguments()
    runs = [
        run_pytest(options, is_single_threaded)
        for _ in range(options.passes)
        for is_single_threaded in (True, False)
    ]
    records = [record for _, record in runs if record["benchmarks"]]
    if not records:
        sys.exit("Nothing was measured.")
    benchmarks = [benchmark for record in records for benchmark in record["benchmarks"]]
    tables = format_markdown(benchmarks, records[0]["machine_info"])
    print(tables)
    if not all(has_passed for has_passed, _ in runs):
        sys.exit(
            "An implementation failed or disagreed, and is omitted from the tables; see above."
        )
    if options.tables:
        head, rest = options.tables.read_text("utf-8").split(START_MARKER, 1)
        options.tables.write_text(
            f"{head}{START_MARKER}\n{tables}{END_MARKER}{rest.split(END_MARKER, 1)[1]}", "utf-8"
        )
    if options.chart:
        from .chart import draw_chart

        draw_chart(collect_results(benchmarks), options.chart)


if __name__ == "__main__":
    main()

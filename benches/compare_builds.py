"""Time the installed build of quasisum beside another build, and print the ratios as Markdown.

    pip install --no-deps --target OTHER_SITE_DIRECTORY quasisum==0.1.1
    python -m benches.compare_builds OTHER_SITE_DIRECTORY -k "panel|auto"

Each build runs in its own process, on one thread. The two alternate, so that both see the same
load, and the minimum CPU time counts. A missed target is only reported.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from .build_cases import BUILD_CASES
from .environment import build_environment

MIN_REPEATS = 3
WORKER_PROGRAM = "from benches.build_cases import serve_requests; serve_requests()"
HEADER = ["Case", "Other, ms", "This, ms", "Speed-up", "Target", "Met"]


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m benches.compare_builds",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("other_site_directory", type=Path, help="the directory that contains the other quasisum/")
    add("-k", default="", metavar="REGEX", help="select the cases whose name matches, in any case")
    add("--seconds", default=0.8, type=float, help="minimum time for each case (default 0.8)")
    add("--scale", default=1.0, type=float, help="factor on the number of rounds (default 1)")
    options = parser.parse_args()
    if not (options.other_site_directory / "quasisum" / "__init__.py").is_file():
        parser.error(f"{options.other_site_directory} does not contain the package quasisum")
    options.cases = [case for case in BUILD_CASES if re.search(options.k, case.name, re.IGNORECASE)]
    if not options.cases:
        names = "\n".join(case.name for case in BUILD_CASES)
        parser.error(f"-k {options.k!r} matches none of the cases:\n{names}")
    return options


@contextlib.contextmanager
def start_worker(site_directory=None):
    """Yield a function that sends a request to `serve_requests` and returns the response."""
    environment = build_environment(is_single_threaded=True)
    paths = [site_directory, Path(__file__).parents[1], environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    command = [sys.executable, "-c", WORKER_PROGRAM]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def send_request(**request):
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (response := process.stdout.readline()):
                sys.exit(f"the build in {site_directory or 'this environment'} failed on {request}")
            return json.loads(response)

        yield send_request


def measure_case(workers, case, options):
    """Return the minimum seconds of each of the case's workloads, for each worker."""
    samples = [[] for _ in workers]
    for send_request in workers:
        send_request(case=case.name, scale=options.scale)  # Builds the input and warms up.
    deadline = time.monotonic() + options.seconds
    while len(samples[0]) < MIN_REPEATS or time.monotonic() < deadline:
        for worker_samples, send_request in zip(samples, workers, strict=True):
            worker_samples.append(send_request(case=case.name, scale=options.scale))
    return [list(map(min, zip(*worker_samples, strict=True))) for worker_samples in samples]


def format_result(case, other_seconds, this_seconds):
    speedup = other_seconds[0] / this_seconds[0]
    if case.reference is None:
        target, is_met = f"speed-up ≥ {case.min_speedup:g}", speedup >= case.min_speedup
    else:
        other_ratio, ratio = (seconds[0] / seconds[1] for seconds in (other_seconds, this_seconds))
        target = (
            f"≤ {case.max_cost_ratio:g}× the time without it: "
            f"this {ratio:.2f}×, other {other_ratio:.2f}×"
        )
        is_met = ratio <= case.max_cost_ratio
    milliseconds = (f"{1e3 * seconds[0]:.2f}" for seconds in (other_seconds, this_seconds))
    return [case.name, *milliseconds, f"{speedup:.2f}×", target, "yes" if is_met else "**no**"]


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    options = parse_arguments()
    with start_worker(options.other_site_directory.resolve()) as other, start_worker() as this:
        print(f"Other: {other()}\nThis: {this()}\n")
        print_row(HEADER)
        print_row(["---"] * len(HEADER))
        for case in options.cases:
            print_row(format_result(case, *measure_case([other, this], case, options)))


if __name__ == "__main__":
    main()

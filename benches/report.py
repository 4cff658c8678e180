"""The results as Markdown tables."""

from statistics import geometric_mean

from .model import LIBRARY_NAME
from .results import collect_results

# The speed-up of AA-QS in batch over the fastest baseline, with default threads.
GEOMETRIC_MEAN_TARGET = 8
# A peak is accurate only to one huge page at each end of an output array.
MEMORY_TOLERANCE_BYTES = 4 * 2**20
RANKING_LENGTH = 10
GROUP_TITLES = {
    "batch": "AA-QS in batch",
    "avx2": "AA-QS with AVX2 forced (the baselines keep their default instruction set)",
    "inputs": "Other inputs",
    "generators": "Other generators",
    "losses": "Other losses",
    "tenfold": "Ten times the size",
    "loops": "EWA, BOA and MLpol",
    "rules": "Other rules",
    "auto": "Auto",
    "backtest": "Panel backtests (series x cutoffs x experts; numba receives arrays)",
    "streaming": "Streaming (an entry is a round)",
    "substitute": "The substitution",
    "scores": "Scores (an entry is an item; either target suffices)",
    "oracles": "Oracles",
    "density": "Density functions",
    "interfaces": "Interfaces",
}
LEGEND = """\
Shapes are rounds x experts x classes. Times are the minimum of several repeats. A baseline's column
is its cost per entry divided by quasisum's, so more than 1 means that quasisum is faster. Pure
Python, the NumPy loops and sktime are timed on a prefix of the rounds, and the other AA-QS
baselines on the first 10 million entries. No baseline in this repository validates its input.
The numba loops call the C library's scalar exp and ln."""


def format_number(x):
    return f"{x:,.0f}" if abs(x) >= 100 else f"{x:#.3g}"


def format_margin(margin):
    return "" if margin is None else "yes" if margin >= 1 else "**no**"


def format_table(title, header, lines):
    all_lines = [header, ["---"] * len(header), *lines]
    return f"### {title}\n\n" + "\n".join("| " + " | ".join(line) + " |" for line in all_lines)


def format_targets(result):
    def format_target(target_result):
        target, name = target_result.target, target_result.implementation
        speedup = target_result.speedup
        if target.is_speedup:
            text, sign = f"{format_number(speedup)}× the speed of {name}", "≥"
        else:
            text, sign = f"{format_number(1 / speedup)}× the cost of {name}", "≤"
        return text + (f" ({sign} {target.factor:,g})" if target.factor else "")

    return "; ".join(map(format_target, result.target_results))


def format_group_table(results):
    column_names = list(dict.fromkeys(name for result in results for name in result.baselines))
    if column_names:
        # A reference case that no target names, such as reading the input, gets its own column.
        for result in results:
            shown_names = {
                LIBRARY_NAME,
                *column_names,
                *(target_result.implementation for target_result in result.target_results),
            }
            column_names += [name for name in result.costs if name not in shown_names]
    lines = [
        [
            result.case,
            format_number(result.costs[LIBRARY_NAME]),
            *(
                format_number(result.compute_speedup(name)) if name in result.costs else ""
                for name in column_names
            ),
            format_targets(result),
            format_margin(result.margin),
        ]
        for result in results
    ]
    threading = "default threads" if results[0].is_threaded else "one thread"
    title = f"{GROUP_TITLES[results[0].group]}, {threading}"
    text = format_table(
        title, ["Case", "ns per entry", *column_names, "Ratio (target)", "Met"], lines
    )
    speedups = [
        result.compute_speedup(result.fastest_baseline) for result in results if result.baselines
    ]
    if results[0].group == "batch" and speedups:
        mean = geometric_mean(speedups)
        text += f"\n\nGeometric mean over the fastest baseline: {format_number(mean)}×."
        if results[0].is_threaded:
            target = GEOMETRIC_MEAN_TARGET
            text += f" The target is {target}×. Met: {format_margin(mean / target)}."
    return text


def format_memory_table(records):
    lines = []
    for record in records:
        prefix_bytes, full_bytes = (max(extra, 0) for extra in record["extra_bytes"])
        sizes = (
            f"{size / 2**20:.1f}" for size in (record["input_bytes"], prefix_bytes, full_bytes)
        )
        is_flat = full_bytes - prefix_bytes <= MEMORY_TOLERANCE_BYTES
        lines.append([record["case"], *sizes, format_margin(is_flat)])
    header = ["Case", "Input", "At a tenth of the rounds", "At all rounds", "Flat"]
    return format_table("Peak memory beyond input and output, MiB", header, lines)


def format_panel_table(benchmarks):
    """The benchmarks of `test_panel.py` compute their own ratios."""

    def format_metrics(info):
        return "; ".join(f"{key}: {value}" for key, value in info.items())

    lines = [
        [b["name"], format_number(b["stats"]["min"]), format_metrics(b["extra_info"])]
        for b in benchmarks
    ]
    return format_table("Panel", ["Benchmark", "Seconds", "Metrics"], lines)


def format_rankings(results):
    with_targets = sorted(
        (result for result in results if result.margin is not None),
        key=lambda result: result.margin,
    )
    if with_targets:
        met_count = sum(result.margin >= 1 for result in with_targets)
        title = (
            f"Worst against their targets ({met_count} of {len(with_targets)} cases meet theirs)"
        )
        lines = [
            [result.title, format_targets(result), f"{result.margin:.0%}"]
            for result in with_targets[:RANKING_LENGTH]
        ]
        yield format_table(title, ["Case", "Ratio (target)", "Fraction of the target speed"], lines)
    with_baselines = [result for result in results if result.baselines]
    if with_baselines:
        with_baselines.sort(key=lambda result: result.compute_speedup(result.fastest_baseline))
        lines = [
            [
                result.title,
                result.fastest_baseline,
                format_number(result.compute_speedup(result.fastest_baseline)),
            ]
            for result in with_baselines[:RANKING_LENGTH]
        ]
        yield format_table(
            "Worst against the fastest baseline", ["Case", "Baseline", "Speed-up"], lines
        )


def format_markdown(benchmarks, machine):
    results = collect_results(benchmarks)
    cpu = machine["cpu"]
    hardware = f"{cpu['brand_raw']}, {cpu['count']} cores, Python {machine['python_version']}."
    parts = [f"Measured on {hardware}\n{LEGEND}"]
    for group in GROUP_TITLES:
        for is_threaded in (False, True):
            if selected := [
                result
                for result in results
                if (result.group, result.is_threaded) == (group, is_threaded)
            ]:
                parts.append(format_group_table(selected))
    if memory := [b["extra_info"]["memory"] for b in benchmarks if "memory" in b["extra_info"]]:
        parts.append(format_memory_table(memory))
    if panel := [b for b in benchmarks if "test_panel" in b["fullname"]]:
        parts.append(format_panel_table(panel))
    return "\n\n".join([*parts, *format_rankings(results)]) + "\n"

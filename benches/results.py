"""Conversion of pytest-benchmark's records to one result for each case, with its targets."""

from dataclasses import dataclass, field

from .model import FASTEST_BASELINE, LIBRARY_NAME, Target


@dataclass(frozen=True)
class TargetResult:
    target: Target
    implementation: str
    speedup: float

    @property
    def margin(self):
        """At least 1 if the target is met, and None if the ratio is only reported."""
        if self.target.factor is None:
            return None
        factor = self.target.factor
        return self.speedup / factor if self.target.is_speedup else self.speedup * factor


@dataclass
class CaseResult:
    group: str
    case: str
    is_threaded: bool
    one_target_suffices: bool
    targets: list = field(default_factory=list)
    # Nanoseconds per entry, the minimum over all repeats.
    costs: dict = field(default_factory=dict)
    baselines: list = field(default_factory=list)

    @property
    def title(self):
        return f"{self.group}: {self.case}" + ", default threads" * self.is_threaded

    @property
    def fastest_baseline(self):
        return min(self.baselines, key=self.costs.get, default=None)

    def compute_speedup(self, implementation):
        return self.costs[implementation] / self.costs[LIBRARY_NAME]

    @property
    def target_results(self):
        aliases = {FASTEST_BASELINE: self.fastest_baseline}
        names = (
            aliases.get(target.implementation, target.implementation) for target in self.targets
        )
        return [
            TargetResult(target, name, self.compute_speedup(name))
            for target, name in zip(self.targets, names, strict=True)
            if name in self.costs
        ]

    @property
    def margin(self):
        margins = [result.margin for result in self.target_results if result.margin is not None]
        return (max if self.one_target_suffices else min)(margins, default=None)


def collect_results(benchmarks):
    results = {}
    for benchmark in benchmarks:
        if not (info := benchmark["extra_info"].get("matrix")):
            continue
        key, name = (info["group"], info["case"], info["is_threaded"]), info["implementation"]
        result = results.setdefault(key, CaseResult(*key, info["one_target_suffices"]))
        if info["is_baseline"] and name not in result.baselines:
            result.baselines.append(name)
        if name == LIBRARY_NAME:
            result.targets = [Target(**target) for target in info["targets"]]
        cost = 1e9 * benchmark["stats"]["min"] / info["entry_count"]
        result.costs[name] = min(cost, result.costs.get(name, cost))
    return [result for result in results.values() if LIBRARY_NAME in result.costs]

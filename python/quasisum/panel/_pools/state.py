"""What a panel stores to learn across series and horizons, and its transition in a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from quasisum import losses, rules
from quasisum._definitions.base import Spec
from quasisum._engine.config import LearnerConfig
from quasisum._engine.grouped import GroupedLearners
from quasisum._utils.validation import FloatArray
from quasisum.panel._factorize import IntArray
from quasisum.panel._pools.combiner import (
    GROUP,
    SERIES,
    SHARED,
    Combination,
    Combiner,
    CombinerInput,
)
from quasisum.panel._pools.points import build_point_spec, combine_points
from quasisum.panel._pools.quantiles import build_quantile_spec, combine_quantiles
from quasisum.panel._pools.starts import find_sharing_times, list_group_starts, merge_starts
from quasisum.panel._pools.timeline import (
    BoolArray,
    PartitionTimeline,
    PoolSums,
    RowSchedule,
    Timeline,
)
from quasisum.panel._rows import ForecastRows, KeyColumns
from quasisum.panel._settings import Settings
from quasisum.panel._times import MAX_TIME
from quasisum.rules._linear_pools import find_clip_record_index

_COMBINERS: Mapping[str, Combiner] = {"points": combine_points, "quantiles": combine_quantiles}
# The steps that a pool stores up to its checkpoint. They serve series whose cutoffs run behind.
_HISTORY_LENGTHS = {SHARED: 64, SERIES: 1, GROUP: 1}


class Exchange(NamedTuple):
    """What one partition of a table knows of the others. See `PartitionTimeline`."""

    stage: int = 0
    # The sums of the shared pools, and the first cutoffs of their groups. None in stage 0.
    totals: PoolSums | None = None
    starts: PoolSums | None = None

    def advance_stage(self, merged: Exchange) -> Exchange:
        """Add the merged exports of all partitions."""
        assert merged.totals is not None
        sums = {**(self.totals.sums if self.totals else {}), **merged.totals.sums}
        return Exchange(self.stage + 1, replace(merged.totals, sums=sums), merged.starts)


def merge_exports(*exports: Exchange) -> Exchange:
    """Add up what `PoolState.export_partition` returned. An empty partition has `Exchange()`."""
    totals = [export.totals for export in exports if export.totals]
    if not totals:
        return Exchange()
    starts = [export.starts for export in exports if export.starts]
    return Exchange(0, PoolSums.add_all(totals), merge_starts(starts, list(totals[0].keys)))


def build_pool_spec(
    settings: Settings, key_columns: KeyColumns, config: LearnerConfig
) -> Spec | None:
    """Return the spec of the combiner, or None if each group learns from its own rows only."""
    assert config.rule_spec is not None
    by, ids = settings.by, key_columns.ids
    # Without times, the rows of different series cannot be ordered.
    if key_columns.separates_rows(settings) or settings.time_col is None:
        return None
    clip_index = find_clip_record_index(config.rule_spec)
    if not isinstance(config.rule, rules.Auto) or clip_index is None:
        return None
    # In a mixable game, AA is the top rule of each group, which bounds its regret in advance.
    if clip_index and by is None:
        return None
    if isinstance(config.loss, losses.Pinball) and config.loss.kind == "quantile":
        # Relative pinball losses have no counterpart under another generator.
        return build_quantile_spec(config.loss) if config.generator.is_sum else None
    return build_point_spec(
        config,
        1 + clip_index,
        has_by=by is not None,
        has_prior=settings.prior is not None,
        is_per_series=bool(ids) and set(ids) <= set(by or ()),
    )


@dataclass(frozen=True)
class PoolState:
    """The sums of the rows that have been committed, and the records of the retained rows."""

    # It is saved, so a state is not affected when the default changes.
    spec: Spec
    # By scope.
    sums: Mapping[str, PoolSums]
    # The first cutoffs of the two earliest groups in each shared pool.
    starts: PoolSums
    # For each group, the totals of the predictions that were issued, up to its checkpoint.
    scorers: GroupedLearners
    records: FloatArray
    # Shape (retained rows, scopes): whether `sums` includes the row.
    is_committed: BoolArray

    @classmethod
    def create(
        cls,
        spec: Spec,
        by: Sequence[str],
        ids: Sequence[str],
        horizon: str,
        scorers: GroupedLearners,
    ) -> PoolState:
        key_names = {SHARED: by, SERIES: (*by, *ids), GROUP: (*by, *ids, horizon)}
        sums = {scope: PoolSums.create(key_names[scope]) for scope in spec["scopes"]}
        starts = PoolSums.create(key_names[GROUP])
        return cls(spec, sums, starts, scorers, np.empty((0, 0)), np.empty((0, len(sums)), bool))

    def export_partition(self) -> Exchange:
        """Return the results of a run with an `Exchange`."""
        return Exchange(0, self.sums[SHARED], self.starts)

    def take_rows(self, indices: IntArray) -> PoolState:
        return replace(self, records=self.records[indices], is_committed=self.is_committed[indices])

    def combine_rows(
        self,
        rows: ForecastRows,
        schedule: RowSchedule,
        local_records: FloatArray,
        threads: int | None,
        exchange: Exchange | None = None,
    ) -> tuple[PoolState, Combination]:
        """Combine rows that begin with the retained ones. The new state retains them all."""
        is_committed = np.pad(self.is_committed, [(0, len(rows) - len(self.records)), (0, 0)])
        timelines = {
            scope: PartitionTimeline(exchange.totals or sums, schedule, exchange.stage)
            if exchange is not None and scope == SHARED
            else Timeline(sums, schedule, was_committed, _HISTORY_LENGTHS[scope])
            for (scope, sums), was_committed in zip(self.sums.items(), is_committed.T, strict=True)
        }
        by, known_starts = list(self.sums[SHARED].keys), exchange and exchange.starts
        starts = merge_starts([known_starts or self.starts, list_group_starts(schedule)], by)
        sharing_times = find_sharing_times(starts, schedule, by)
        inputs = CombinerInput(
            timelines=timelines,
            forecasts=rows.forecasts,
            outcomes=rows.outcomes,
            prior=self.scorers.prior,
            local_records=local_records,
            issued_records=self.records,
            is_alone=schedule.cutoffs.decoded() < sharing_times[schedule.groups],
            is_group_alone=sharing_times == MAX_TIME,
            threads=threads,
        )
        combination = _COMBINERS[self.spec["name"]](self.spec, inputs)
        state = replace(
            self,
            starts=starts,
            sums={scope: timeline.export_sums() for scope, timeline in timelines.items()},
            records=combination.records,
            is_committed=np.column_stack([line.is_committed for line in timelines.values()]),
        )
        return state, combination

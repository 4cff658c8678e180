"""The default ensemble of weighted means."""

from quasisum import losses
from quasisum._definitions.base import Spec
from quasisum.generators import Generator
from quasisum.rules._base import (
    Rule,
    build_average_spec,
    build_ensemble_spec,
    compute_mixable_rate,
)
from quasisum.rules._named import AA, FixedShare, Mean, MLpol
from quasisum.rules._robust import RelativeLoss

# In the default's BOA, an expert's V is at least this fraction of the experts' mean V.
MIN_VARIANCE_RATIO = 0.1


def build_floored_boa_spec() -> Spec:
    weight_rule = {"name": "boa", "min_variance_ratio": MIN_VARIANCE_RATIO}
    return build_average_spec(weight_rule, gradient=True)


def build_linear_auto_spec(loss: losses.Loss, generator: Generator, width: int) -> Spec:
    def build_spec(rule: Rule) -> Spec:
        return rule._build_spec(loss, generator, width)

    boa, best_expert = build_floored_boa_spec(), build_spec(MLpol(gradient=False))
    mean, mlpol = build_spec(Mean()), build_spec(MLpol(forget=0.02))
    aa = None if compute_mixable_rate(loss, generator, width) is None else build_spec(AA())
    if loss.kind in ("point", "quantile"):
        # The Rust core inlines this structure on points; see `InlinedDefault`.
        recent = RelativeLoss()._build_ratio_spec(loss, generator)
        top = RelativeLoss(16, forget=0.02)._build_ratio_spec(loss, generator)
        inner = build_ensemble_spec(boa, (mean, 2), (boa, 3), (mlpol, 1), (recent, 10))
        guarded = build_ensemble_spec(top, (inner, 15), (best_expert, 1))
        clipped = {"name": "clipped", "inner": guarded}
        # The certificate is relative to the raw forecasts, so its member is not clipped.
        return clipped if aa is None else build_ensemble_spec(aa, (aa, 1), (clipped, 15))
    fixed_share = build_spec(FixedShare(gradient=False))
    inner = build_ensemble_spec(boa, (mean, 1), (boa, 1), (mlpol, 1), (fixed_share, 1))
    if aa is not None:
        return build_ensemble_spec(aa, (aa, 1), (boa, 2), (inner, 13))
    if loss.kind == "density" or (isinstance(loss, losses.Log) and loss.floor == 0):
        return inner
    return build_ensemble_spec(build_spec(MLpol()), (inner, 15), (best_expert, 1))


def find_clip_record_index(spec: Spec) -> int | None:
    """Return the index of the clipped median among the member predictions, or None.

    The radius, the scale and the inner prediction follow it.
    """
    if spec["name"] == "clipped":
        return 0
    members = spec.get("members", ())
    # The members before the last have no member predictions of their own.
    return len(members) if members and members[-1]["name"] == "clipped" else None

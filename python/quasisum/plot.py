"""Plots of runs and generators, drawn with matplotlib.

Each function draws on `ax`, or on a new figure if it is None, and returns the axes.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quasisum import generators, scoring
from quasisum._utils.alignment import check_row_indexes
from quasisum._utils.formatting import escape_control_characters
from quasisum._utils.imports import import_optional
from quasisum._utils.validation import FloatArray
from quasisum.results import Certificate

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

__all__ = ["loss_histogram", "profiles", "regret", "weights"]

_MAX_POINTS = 1000  # About one per pixel; more would only enlarge the file.
_MAX_LABEL_LENGTH = 32
# The default color cycle without gray, which is reserved for the unlabeled experts.
_COLORS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9")


def weights(
    run: Any, names: Iterable[object] | None = None, *, top: int = 8, ax: Axes | None = None
) -> Axes:
    """Draw the experts' weights over time.

    Weights that can be negative are drawn as lines. The axis ends below 1 if the labeled experts
    have little weight. Long histories are averaged over windows of rounds.

    Args:
        run: A run with `keep_weights=True`, or an array of rounds × experts. Weights per quantile
            level are averaged over the levels.
        names: The experts' names. By default they come from `run`.
        top: The number of experts to label, by mean plus final weight. The rest share a gray band.
        ax: The axes to draw on, or None for a new figure.
    """
    history = getattr(run, "weights", run)
    if history is None:
        raise ValueError("this run did not keep its weights; pass keep_weights=True to run")
    history = np.asarray(history)
    if not all(isinstance(value, Real | np.bool_) for value in np.atleast_1d(history)[:1].flat):
        raise TypeError(
            "weights must be numbers, rounds × experts. For a Panel, backtest with "
            "keep_weights=True and pass the combined_weight_ columns of one series and horizon, "
            "sorted by time; see 'Drawing weights' in docs/tables.md"
        )
    history = history.astype(float, copy=False)
    if history.ndim == 3:
        history = history.mean(axis=2)
    if history.ndim != 2 or not history.size:
        raise ValueError(f"weights must be rounds × experts and not empty, got {history.shape}")
    if top < 1:
        raise ValueError(f"top must be at least 1, got {top}")
    labels = _get_expert_names(run, names, history.shape[1])

    edges = _compute_window_edges(len(history))
    means = np.array([_compute_nan_mean(window) for window in np.split(history, edges[1:-1])])
    ranking = np.argsort(-np.abs(means).mean(axis=0) - np.abs(means[-1]), kind="stable")
    labeled_indices, other_indices = np.split(
        ranking, [top if len(ranking) > top + 1 else len(ranking)]
    )
    bands = [means[:, n] for n in labeled_indices]
    labels = [_truncate_label(labels[n]) for n in labeled_indices]
    colors = [_COLORS[i % len(_COLORS)] for i in range(len(labeled_indices))]
    if len(other_indices):
        bands.append(means[:, other_indices].sum(axis=1))
        labels.append(f"{len(other_indices):,} others")
        colors.append("0.82")

    ax = _ensure_axes(ax)
    steps = np.pad(bands, ((0, 0), (0, 1)), mode="edge")
    handles: Sequence[Artist]
    if (means < 0).any():
        handles = [
            ax.step(edges, s, c, where="post")[0] for s, c in zip(steps, colors, strict=True)
        ]
    else:
        handles = ax.stackplot(edges, steps, colors=colors, step="post", linewidth=0)
        # If thousands of experts share the weight, a full-height axis would be almost all gray.
        ax.set_ylim(0, min(1, 1.5 * means[:, labeled_indices].sum(axis=1).max()) or 1)
    ax.set(xlabel="round", ylabel="weight", xlim=(0, len(history)))
    _add_legend(ax, handles, labels, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def regret(
    run: Any,
    expert_losses: ArrayLike,
    *,
    certificate: Certificate | None = None,
    generator: generators.Generator | str = "sum",
    ax: Axes | None = None,
) -> Axes:
    """Draw the regret to the best expert so far, Σ u(learner's loss) − minₙ Σ u(expert n's loss).

    Args:
        run: A run, or its losses.
        expert_losses: Rounds × experts. A NaN here or in `run` adds no regret.
        certificate: The run's certificate. A dashed line marks its bound on the final regret.
        generator: The run's generator u.
        ax: The axes to draw on, or None for a new figure.
    """
    check_row_indexes(run=run, expert_losses=expert_losses)
    u = generators.resolve(generator)
    learner, experts = _get_losses(run), np.asarray(expert_losses, dtype=float)
    if experts.ndim != 2 or len(experts) != len(learner) or not experts.size:
        raise ValueError(
            f"expert_losses must be {len(learner)} rounds × experts and not empty, "
            f"got {experts.shape}"
        )
    edges = _compute_window_edges(len(learner))
    regrets = scoring.regret(learner, experts, generator=u)[edges[1:] - 1]
    curve = np.append(0, np.where(np.isnan(regrets), 0, regrets))

    regret_bound = np.inf
    if certificate is not None and certificate.bound is not None:
        total = u.aggregate(learner[~np.isnan(learner)])
        if not np.isclose(total, certificate.learner, rtol=1e-6, atol=0):
            raise ValueError(
                f"the certificate is for a loss of {certificate.learner:g}, but these losses sum "
                f"to {total:g}; pass every round that it covers, and the run's generator"
            )
        regret_bound = float(u(certificate.bound)) - float(u(np.min(certificate.experts)))

    ax = _ensure_axes(ax)
    ax.axhline(0, color="0.82", linewidth=1)
    handles, labels = ax.plot(edges, curve), ["regret to the best expert"]
    if np.isfinite(regret_bound):
        handles.append(ax.plot([0, len(learner)], [regret_bound] * 2, "C3--")[0])
        labels.append(f"bound on the final regret, {regret_bound:.4g}")
    unit = "" if u.is_sum else " in u(loss)"
    ax.set(xlabel="round", ylabel=f"regret{unit}", xlim=(0, len(learner)))
    _add_legend(ax, handles, labels)
    return ax


def loss_histogram(
    runs: Any, *, bins: int = 34, limit: float | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a histogram of the losses, with a dotted line at their mean. NaN is omitted.

    Args:
        runs: A run, its losses, or a mapping from names to either.
        bins: The number of bins up to `limit`.
        limit: Losses above it, including infinite ones, are counted in one extra bar. The default
            is the maximum finite loss.
        ax: The axes to draw on, or None for a new figure.
    """
    runs_by_name = runs if isinstance(runs, Mapping) else {"": runs}
    samples = [losses[~np.isnan(losses)] for losses in map(_get_losses, runs_by_name.values())]
    if not samples or not all(len(losses) for losses in samples):
        raise ValueError("there are no losses to draw")
    finite = np.concatenate([losses[np.isfinite(losses)] for losses in samples])
    min_loss = finite.min(initial=0)
    if limit is not None and not min_loss < limit < np.inf:
        raise ValueError(f"limit must be finite and above {min_loss:g}, got {limit}")
    max_loss = finite.max(initial=min_loss) if limit is None else limit
    edges = np.linspace(min_loss, max_loss if max_loss > min_loss else min_loss + 1, bins + 1)
    width = edges[1] - edges[0]

    ax = _ensure_axes(ax)
    handles, labels = [], []
    for i, (name, losses) in enumerate(zip(runs_by_name, samples, strict=True)):
        style: dict[str, Any] = {"color": f"C{i}", "fill": len(samples) == 1, "linewidth": 1.5}
        handles.append(ax.stairs(np.histogram(losses, edges)[0], edges, **style))
        label = f"mean {losses.mean():.4g}"
        if overflow_count := np.count_nonzero(losses > edges[-1]):
            ax.stairs([overflow_count], edges[-1] + width * np.array([1, 2]), **style)
            label += f", {overflow_count:,} above {edges[-1]:.3g}"
        if losses.mean() <= edges[-1]:
            ax.axvline(losses.mean(), color="k" if style["fill"] else f"C{i}", linestyle=":")
        labels.append(f"{_truncate_label(str(name))}: {label}" if name != "" else label)
    ax.set(xlabel="loss", ylabel="rounds")
    _add_legend(ax, handles, labels, loc="upper right")
    return ax


def profiles(
    generator: Any, eta: ArrayLike = 1, *, limit: float = 3.4, ax: Axes | None = None
) -> Axes:
    """Draw the weighting profile exp(−η u(loss)) for each generator and learning rate.

    Args:
        generator: A generator, a list of generators, or a mapping from names to generators.
        eta: One learning rate η, or several.
        limit: The maximum loss on the axis.
        ax: The axes to draw on, or None for a new figure.
    """
    if not isinstance(generator, Mapping):
        generator_list = generator if isinstance(generator, list | tuple) else [generator]
        generator = {repr(u): u for u in map(generators.resolve, generator_list)}
    if not 0 < limit < np.inf:
        raise ValueError(f"limit must be positive and finite, got {limit}")
    rates = np.ravel(np.asarray(eta, dtype=float))
    losses = np.linspace(0, limit, 400)
    curves, labels = [], []
    for (name, u), rate in product(generator.items(), rates):
        curves.append(generators.resolve(u).profile(losses, eta=float(rate)))
        labels.append(
            (f"{_truncate_label(str(name))}, " if len(generator) > 1 else "") + f"η = {rate:g}"
        )

    ax = _ensure_axes(ax)
    handles = ax.plot(losses, np.transpose(curves))
    ax.set(xlabel="loss", ylabel="factor on the weight", xlim=(0, limit), ylim=(-0.03, 1.03))
    _add_legend(ax, handles, labels)
    return ax


def _ensure_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    pyplot = import_optional("matplotlib.pyplot", extra="plot")
    new_axes: Axes = pyplot.subplots(figsize=(8, 4), layout="constrained")[1]
    return new_axes


def _add_legend(
    ax: Axes, handles: Sequence[Artist], labels: Sequence[str], **legend_options: Any
) -> None:
    # The labels are set afterwards, because matplotlib would hide "_a" and typeset "$a$".
    legend = ax.legend(
        handles, ["."] * len(handles), frameon=False, fontsize="small", **legend_options
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=escape_control_characters(label), parse_math=False, usetex=False)


def _get_expert_names(run: Any, names: Iterable[object] | None, expert_count: int) -> list[str]:
    for source in (names, getattr(run, "experts", None), getattr(run, "columns", None)):
        if source is not None:
            labels = [str(name) for name in source]
            if len(labels) != expert_count:
                raise ValueError(f"got {len(labels)} names for {expert_count} experts")
            return labels
    return [f"expert {n}" for n in range(expert_count)]


def _truncate_label(name: str) -> str:
    """Elide the middle of a long name, because names often differ only at the end."""
    half = _MAX_LABEL_LENGTH // 2
    return name if len(name) <= _MAX_LABEL_LENGTH else f"{name[: half - 1]}…{name[-half:]}"


def _get_losses(run: Any) -> FloatArray:
    losses = np.asarray(getattr(run, "losses", run), dtype=float)
    if losses.ndim != 1:
        raise ValueError(f"run must be a run or one loss per round, got shape {losses.shape}")
    return losses


def _compute_window_edges(round_count: int) -> NDArray[np.intp]:
    return np.linspace(0, round_count, min(round_count, _MAX_POINTS) + 1).round().astype(np.intp)


def _compute_nan_mean(window: FloatArray) -> FloatArray:
    valid_counts = np.count_nonzero(~np.isnan(window), axis=0)
    means: FloatArray = np.nansum(window, axis=0) / np.maximum(valid_counts, 1)
    return means

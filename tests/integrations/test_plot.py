"""The data and the labels that each plot draws."""

import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import quasisum as qs
from quasisum import plot


@pytest.fixture
def ax():
    return Figure().subplots()


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def render_svg(ax):
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(text, format="svg")
    return text.getvalue()


def make_run(generator="sum", **options):
    rng = np.random.default_rng(0)
    x, y = rng.dirichlet([2, 2], (200, 3)), rng.integers(2, size=200)
    learner = qs.Aggregator(
        "log", generator=generator, rule=qs.rules.AA(eta=1), experts=list("abc")
    )
    return learner.run(x, y, **options), -np.log(x[np.arange(200), :, y]), learner.certificate()


def test_weights_legend_groups_remaining_experts(ax):
    weights = np.full((50, 3000), 0.2 / 2998)
    weights[:, [2500, 17]] = 0.5, 0.3
    assert plot.weights(weights, top=2, ax=ax) is ax
    assert get_legend_labels(ax) == ["expert 2500", "expert 17", "2,998 others"]
    tops = [band.get_paths()[0].vertices[:, 1].max() for band in ax.collections]
    assert_allclose(tops, [0.5, 0.8, 1])


def test_weights_axis_shrinks_for_uniform_weights(ax):
    plot.weights(np.full((5, 3000), 1 / 3000), ax=ax)
    assert 8 / 3000 < ax.get_ylim()[1] < 16 / 3000


def test_weights_legend_renders_names_literally(ax):
    names = ["_first", r"$\nonsense{$", "x" * 200 + "end"]
    plot.weights([[0.5, 0.3, 0.2]], names, ax=ax)
    assert get_legend_labels(ax)[:2] == names[:2]
    assert get_legend_labels(ax)[2] == "x" * 15 + "…" + "x" * 13 + "end"
    assert names[1] in render_svg(ax)


def test_weights_legend_escapes_control_characters(ax):
    plot.weights([[1.0]], ["a\x1b[2J"], ax=ax)
    assert get_legend_labels(ax) == [r"a\x1b[2J"]


def test_weights_uses_expert_names_of_run(ax):
    plot.weights(make_run(keep_weights=True)[0], ax=ax)
    assert sorted(get_legend_labels(ax)) == ["a", "b", "c"]
    with pytest.raises(ValueError, match="keep_weights=True"):
        plot.weights(make_run()[0], ax=ax)


def test_weights_draws_subsampled_lines_for_signed_history(ax):
    weights = np.tile([[2.0, -1.0], [np.nan, np.nan]], (50_000, 1))
    plot.weights(weights, ax=ax)
    assert_array_equal([line.get_ydata() for line in ax.lines], np.outer([2, -1], np.ones(1001)))


def test_regret_bound_is_log_expert_count_under_bayes(ax):
    run, experts, certificate = make_run()
    curve, bound = plot.regret(run, experts, certificate=certificate, ax=ax).lines[1:]
    assert_allclose(curve.get_ydata()[1:], run.losses.cumsum() - experts.cumsum(0).min(1))
    assert_allclose(bound.get_ydata(), np.log(3))


def test_regret_requires_matching_generator(ax):
    square = qs.generators.Power(2)
    run, experts, certificate = make_run(square)
    with pytest.raises(ValueError, match="the run's generator"):
        plot.regret(run, experts, certificate=certificate, ax=ax)
    plot.regret(run, experts, certificate=certificate, generator=square, ax=ax)
    final, bound = (line.get_ydata()[-1] for line in ax.lines[1:])
    assert final == pytest.approx((run.losses**2).sum() - (experts**2).sum(0).min())
    assert final <= bound


def test_regret_ignores_missing_losses(ax):
    plot.regret([2, 2, np.nan], [[1, 3], [np.nan, 3], [0, 0]], ax=ax)
    assert_array_equal(ax.lines[1].get_ydata(), [0, 1, 1, 1])


def test_loss_histogram_counts_overflow(ax):
    losses = {"_a": [0.1, 0.2, 1.5, 9, np.inf, np.nan], "b": [2.0]}
    plot.loss_histogram(losses, bins=2, limit=2, ax=ax)
    assert [bars.get_data().values.tolist() for bars in ax.patches] == [[2, 1], [2], [0, 1]]
    assert get_legend_labels(ax) == ["_a: mean inf, 2 above 2", "b: mean 2"]


@pytest.mark.parametrize("losses", [[0.0, 0.0], [-3.0, -1.0], [np.inf, np.inf]])
def test_loss_histogram_counts_constant_negative_and_infinite_losses(ax, losses):
    plot.loss_histogram(losses, ax=ax)
    assert sum(bars.get_data().values.sum() for bars in ax.patches) == 2


def test_profiles_draws_each_generator_and_rate(ax):
    plot.profiles({"plain": "sum", "square": qs.generators.Power(2)}, [0.5, 2], ax=ax)
    assert get_legend_labels(ax) == [
        "plain, η = 0.5",
        "plain, η = 2",
        "square, η = 0.5",
        "square, η = 2",
    ]
    x, y = ax.lines[2].get_data()
    assert_allclose(y, np.exp(-0.5 * x**2))


def test_plot_creates_figure_without_axes():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    figure = plot.profiles("sum").figure
    assert figure is pyplot.gcf()
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.weights([0.5, 0.5]), "rounds × experts"),
        (lambda: plot.weights([[0.5, 0.5]], ["a"]), "1 names for 2 experts"),
        (lambda: plot.regret([1, 2], [[1, 2]]), "2 rounds × experts"),
        (lambda: plot.regret(pd.Series([1], [1]), pd.DataFrame([[1]], [2])), "same index"),
        (lambda: plot.loss_histogram([np.nan]), "no losses"),
        (lambda: plot.profiles("sum", limit=0), "limit"),
    ],
)
def test_plot_raises_on_invalid_arguments(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import quasisum as qs
from quasisum import hub
from support.hubs import (
    CATEGORIES,
    LEVELS,
    MODELS,
    ROUND_DATES,
    compute_unweighted_mean,
    make_model_output,
    make_target_data,
    run_backtest,
    run_first_round,
    select_rows,
)
from support.tables import KINDS


@pytest.mark.parametrize("model_count", [2, 3])
@pytest.mark.parametrize("extra_level", [0.01, 0.6])
def test_extra_level_of_one_model_changes_no_result(model_count, extra_level):
    output = make_model_output(models=MODELS[:model_count])
    extra = select_rows(output, model_id=MODELS[0], output_type_id=0.5)
    extended = pd.concat([extra.assign(output_type_id=extra_level), output])
    target_data = make_target_data(output)
    assert_frame_equal(run_backtest(extended, target_data), run_backtest(output, target_data))


def test_model_sleeps_in_task_where_level_is_missing():
    output = make_model_output()
    is_incomplete = (output["model_id"] == MODELS[1]) & (output["location"] == "01")
    incomplete = output[~is_incomplete | (output["output_type_id"] != 0.75)]
    target_data = make_target_data(output)
    expected = run_backtest(output[~is_incomplete], target_data)
    assert_frame_equal(run_backtest(incomplete, target_data), expected)


def test_to_wide_is_nan_for_model_without_median():
    output = make_model_output(models=MODELS[:2])
    wide = hub.to_wide(output.query("model_id != 'team-b' or output_type_id != 0.5"))
    assert wide["team-b_q0.25"].isna().all()
    assert wide["team-a_1_q0.25"].notna().all()


def test_backtest_keeps_rounds_from_before_levels_were_added():
    output = make_model_output(labels=(0.1, 0.25, 0.5, 0.6, 0.75))
    is_added = ~output["output_type_id"].isin(LEVELS)
    output = output[~is_added | (output["reference_date"] > ROUND_DATES[2])]
    result = run_backtest(output, make_target_data(output), rule="mean")
    assert_allclose(result["value"], compute_unweighted_mean(output))


def test_issue_warns_if_all_models_add_level():
    panel = hub.panel(make_model_output())
    with pytest.warns(UserWarning, match=r"every model gives the levels '0\.9'"):
        hub.issue(panel, make_model_output(labels=(*LEVELS, 0.9)))


def test_issue_warns_if_task_has_no_level_of_panel():
    panel = hub.panel(make_model_output(), qs.losses.Pinball(LEVELS))
    other = make_model_output(labels=(0.1, 0.9), locations=("72",))
    with pytest.warns(UserWarning, match="12 tasks are not in the ensemble.*location=72"):
        hub.issue(panel, pd.concat([make_model_output(), other]))


@pytest.mark.parametrize("levels", [[0.25, 0.75], [0.75]])
def test_loss_selects_levels(levels):
    submissions, result = run_first_round(
        make_model_output(), loss=qs.losses.Pinball(levels), rule="mean"
    )
    expected = compute_unweighted_mean(submissions[submissions["output_type_id"].isin(levels)])
    assert_allclose(result["value"], expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("first_spellings", "other_spellings", "expected"),
    [
        ([0.1 + 0.05, 0.1 + 0.2], [0.15, 0.3], [0.15, 0.3]),
        ([0.1 + 0.05, 0.1 + 0.2], [0.1 + 0.05, 0.1 + 0.2], [0.15, 0.3]),
        (np.float32([0.15, 0.3]).tolist(), [0.15, 0.3], [0.15, 0.3]),
        (["1.5e-1", ".3"], ["0.150", "0.300"], ["0.150", "0.300"]),
        (["0.15000000000000002", "0.3"], ["0.15000000000000002", "0.3"], ["0.15", "0.3"]),
        ([1 / 3, 2 / 3], [1 / 3, 2 / 3], [1 / 3, 2 / 3]),
    ],
)
def test_levels_are_compared_by_value(kind, first_spellings, other_spellings, expected):
    output = make_model_output(labels=(0.15, 0.3), horizons=(0,), locations=("01",))[:6]
    expected_values = compute_unweighted_mean(output)
    native = KINDS[kind](output.assign(output_type_id=first_spellings + 2 * other_spellings))
    result = hub.issue(hub.panel(native, rule="mean"), native)
    assert np.asarray(result["output_type_id"]).tolist() == expected
    assert_allclose(result["value"], expected_values)


def test_float32_levels_keep_dtype():
    output = make_model_output(labels=(0.1, 0.9)).astype({"output_type_id": "float32"})
    panel = hub.panel(output)
    assert hub.issue(panel, output)["output_type_id"].dtype == np.float32
    assert panel.labels == ("0.1", "0.9")


def test_numeric_categories_are_compared_by_value():
    output = make_model_output("pmf", ("0.5", "1", "2"))
    target_data = make_target_data(output)
    expected = run_backtest(output, target_data)
    is_first = output["model_id"] == MODELS[0]
    output.loc[is_first, "output_type_id"] = output["output_type_id"].map(
        lambda k: f"{float(k):.2f}"
    )
    assert_frame_equal(run_backtest(output, target_data.astype({"observation": float})), expected)


def test_issue_writes_category_that_all_models_omit():
    output = make_model_output("pmf", CATEGORIES[:2])
    result = run_first_round(output, rule="mean", classes=CATEGORIES)[1]
    assert result["output_type_id"][:3].tolist() == list(CATEGORIES)
    assert_allclose(select_rows(result, output_type_id=CATEGORIES[2])["value"], 0, atol=1e-12)


def test_issue_raises_on_new_category():
    panel = hub.panel(make_model_output("pmf", CATEGORIES[:2]))
    with pytest.raises(ValueError, match=r"holds 'stable'.*classes="):
        hub.issue(panel, make_model_output("pmf"))


def test_panel_raises_on_percent_levels():
    with pytest.raises(ValueError, match=r"number in \(0, 1\).*got '25'"):
        hub.panel(make_model_output(labels=(25, 50)))

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.linear_model import LinearRegression
from support.columns import SPLIT_ROW, ColumnPlant, simulate_column
from support.plants import simulate_ar1

from softsense.analysis.model_summary import describe_regression_model
from softsense.errors import InputError
from softsense.monitor.soft_sensors.regression.fit import ard
from softsense.monitor.soft_sensors.regression.predictor import OnlineRegressor
from softsense.utils.durations import MINUTE


def test_dead_time_is_found_and_beats_every_baseline(plant, model, reference_prediction):
    report = model.validation_report
    assert report.verdict == "deploy" and report.results == 150
    assert {"mean", "last lab value", "static PLS", "PLS with bias update"} == set(report.baselines)
    assert plant.compute_rmse(reference_prediction) < 0.09
    assert plant.compute_rmse(reference_prediction) < 1.1 * report.rmse < 0.3 * min(report.baselines.values())
    assert report.rmse == pytest.approx(np.sqrt(np.mean((report.trace.predicted - report.trace.lab) ** 2)))
    assert describe_regression_model(model)[0].startswith("purity: deploy.")


def test_tags_are_ranked_with_their_gains_and_delays(model):
    first, second, third = model.validation_report.influences[:3]
    assert (first.tag, second.tag) == ("TI-0", "TI-1") and third.share < second.share / 2
    assert (first.gain, second.gain) == pytest.approx((1, -0.6), abs=0.06)
    assert (first.delay / MINUTE, second.delay / MINUTE) == pytest.approx((15, 3), abs=1.5)


def test_rmse_if_lost_matches_the_error_with_a_reconstructed_tag(plant, model):
    for importance in model.validation_report.influences[:3]:
        tag, values = int(importance.tag[3:]), plant.values.copy()
        others = np.delete(values, tag, 1)
        values[:, tag] = LinearRegression().fit(others[:SPLIT_ROW], values[:SPLIT_ROW, tag]).predict(others)
        prediction = replace(plant, values=values).run_regressor(model, adapt=False)
        assert plant.compute_rmse(prediction) == pytest.approx(importance.rmse_if_lost, rel=0.15, abs=0.03)


def test_curvature_is_found():
    plant = simulate_column(curvature=0.6)
    model = plant.train_model()
    assert (
        plant.compute_rmse(plant.run_regressor(model)) < 0.22
    )  # the product of the two tags alone would leave 0.55
    assert "curved" in model.validation_report.structure[-1]


def test_the_ard_gradient_matches_finite_differences(monkeypatch):
    def check_gradient(compute_cost, start, **_):
        parameters = np.random.default_rng(1).normal(size=len(start)) / 3
        np.testing.assert_allclose(
            compute_cost(parameters)[1], approx_fprime(parameters, lambda x: compute_cost(x)[0]), atol=1e-4
        )

    monkeypatch.setattr(ard, "minimize", check_gradient)
    rng = np.random.default_rng(0)
    ard.fit_ard(
        rng.normal(size=(30, 3, 4)),
        rng.random((6, 4)),
        np.arange(30.0),
        rng.normal(size=30),
        rng.normal(size=(30, 2)),
    )


@pytest.mark.parametrize("autocorrelation", [0, 0.95, 0.998])
@pytest.mark.parametrize("seed", range(3))
def test_an_unrelated_target_is_not_deployed_at_any_autocorrelation(seed, autocorrelation):
    plant = simulate_column(1300, seed, split_row=1200)
    plant = replace(
        plant, truth=simulate_ar1(np.random.default_rng(100 + seed), 1300, 1, autocorrelation)[:, 0]
    )
    model = plant.train_model()
    assert model.validation_report.verdict == "do-not-deploy" and "RMSE" in model.validation_report.reason
    assert plant.run_regressor(model).is_uncertain.all()


def test_walk_forward_predictions_do_not_depend_on_later_data(plant, model):
    rows = np.arange(6000)
    modified = replace(
        plant, truth=plant.truth + 0.3 * (rows >= 2500), values=plant.values + (rows > 2500)[:, None]
    )
    is_earlier = model.validation_report.trace.time <= plant.to_timestamp(2500)
    np.testing.assert_allclose(
        modified.train_model().validation_report.trace.predicted[: is_earlier.sum()],
        model.validation_report.trace.predicted[is_earlier],
    )


@pytest.mark.parametrize("options", [{}, {"method": "mlr", "lags": [3, 15]}])
def test_training_is_robust_to_typos(plant, options):
    labs = plant.list_lab_results(0, SPLIT_ROW)
    clean = plant.train_model(labs, **options)
    for index, value in (9, 9999.0), (40, 9.5), (100, 105.0):
        labs[index] = replace(labs[index], value=value)
    contaminated = plant.train_model(labs, **options)
    assert contaminated.validation_report.left_out == {
        "far from all others": 2,
        "lone outliers, from the RMSE only": 1,
    }
    assert contaminated.validation_report.verdict == "deploy"
    assert plant.compute_rmse(plant.run_regressor(contaminated)) < 1.1 * plant.compute_rmse(
        plant.run_regressor(clean)
    )
    assert contaminated.validation_report.rmse < 1.3 * clean.validation_report.rmse


def test_training_uses_the_final_result_of_each_sample(plant):
    later_time = plant.to_timestamp(2000)
    labs = [
        plant.create_lab_result(40, value=50.0),
        *plant.list_lab_results(0, 600)[3:],
        plant.create_lab_result(40, available=later_time),
    ]
    labs += [
        plant.create_lab_result(60, value=None, available=later_time),
        plant.create_lab_result(5, value="n/a"),
        plant.create_lab_result(5000),
    ]
    report = plant.train_model(labs).validation_report
    assert report.results == 27
    assert list(report.left_out.items()) == [
        ("repeated, corrected or withdrawn later", 2),
        ("not numbers", 1),
        ("sampled when readings were absent or left out", 1),
    ]


@pytest.mark.parametrize("result_count", [5, 12])
def test_a_few_results_give_a_sensor_that_is_not_to_be_deployed(plant, result_count):
    model = plant.train_model(plant.list_lab_results(0)[:result_count])
    assert (
        model.validation_report.verdict == "do-not-deploy"
        and f"Its {result_count} lab results" in describe_regression_model(model)[0]
    )
    assert np.isfinite(plant.run_regressor(model, plant.list_lab_results(end=3500)).high).all()


def test_too_few_results_or_a_constant_target_are_rejected(plant):
    with pytest.raises(
        InputError, match="purity has 0 usable lab results, and 150 sampled when readings were"
    ):
        plant.train_model(plant.list_lab_results())
    with pytest.raises(InputError, match=r"Every result for purity is 14\.62"):
        plant.train_model([replace(lab, value=14.62) for lab in plant.list_lab_results(0)])


def test_training_is_robust_to_constant_huge_tiny_and_duplicate_tags(plant, reference_prediction):
    values = np.c_[plant.values, np.full(6000, 14.62), plant.values[:, 0], 1e9 + plant.values[::-1, 2]]
    values[:, 1] *= 1e-9
    values[SPLIT_ROW:, 8] = 14.72
    rescaled = replace(plant, values=values, truth=plant.truth * 1e-6)
    assert 1e6 * rescaled.compute_rmse(
        rescaled.run_regressor(rescaled.train_model())
    ) < 1.1 * plant.compute_rmse(reference_prediction)


def test_constant_tags_give_a_recommendation_and_no_exception(plant):
    constant = replace(plant, values=np.ones((6000, 1)), split_row=800)
    assert constant.train_model().validation_report.verdict == "do-not-deploy"


def test_the_relevant_tags_are_selected_among_hundreds():
    plant = simulate_column(3500, tag_count=300)
    model = plant.train_model()
    assert [importance.tag for importance in model.validation_report.influences[:2]] == ["TI-0", "TI-1"]
    assert plant.compute_rmse(plant.run_regressor(model)) < 0.2


def test_a_result_on_every_row():
    plant = simulate_column(2300, tag_count=3, interval_rows=1, delay_rows=30, split_row=2000)
    model = plant.train_model()
    assert (
        model.validation_report.verdict == "deploy" and plant.compute_rmse(plant.run_regressor(model)) < 0.15
    )


def test_separate_runs_and_shutdowns(plant):
    values = plant.values.copy()
    values[500:700] = np.nan
    stopped = replace(plant, values=values)
    model = plant.train_model(runs=[stopped.get_rows(1800, SPLIT_ROW), stopped.get_rows(0, 1500)])
    assert model.validation_report.results == 125 and plant.compute_rmse(plant.run_regressor(model)) < 0.2


def test_a_digital_state_is_one_hot_encoded_and_an_unseen_level_is_uncertain(plant):
    grade = np.arange(6000) // 170 % 3
    graded_plant = ColumnPlant(np.c_[plant.values, grade], plant.truth + np.array([0, 2, -1])[grade])
    model = graded_plant.train_model(grid=graded_plant.build_grid(levels={"TI-8": ["A", "B", "C"]}))
    assert graded_plant.compute_rmse(graded_plant.run_regressor(model)) < 0.2
    graded_plant.values[SPLIT_ROW + 5, 8] = -1
    assert np.flatnonzero(OnlineRegressor(model).step(graded_plant.get_rows()).is_uncertain).tolist() == [5]


def test_predictions_stay_bounded_when_a_nearly_constant_tag_starts_to_vary(plant):
    values = plant.values[:, :1].copy()
    values[100:2000] = values[100] + 1e-9 * values[100:2000]
    nearly_constant = ColumnPlant(values, plant.truth, split_row=2000)
    assert (
        np.abs(
            nearly_constant.run_regressor(
                nearly_constant.train_model(nearly_constant.list_lab_results(200, 2000))
            ).value
            - 95
        ).max()
        < 20
    )


@pytest.mark.parametrize("interpolated", [False, True])
def test_another_result_of_the_same_samples_is_no_input(plant, interpolated):
    rows, values = np.arange(6000), plant.values.copy()
    values[:, 7] = (
        np.interp(rows, rows[::20], plant.truth[::20]) if interpolated else plant.truth[rows // 20 * 20]
    )
    leaky = replace(plant, values=values)
    model = leaky.train_model()
    assert "does not use TI-7:" in model.validation_report.structure[0]
    assert leaky.compute_rmse(leaky.run_regressor(model)) < 0.09


def test_non_detects_that_were_predicted_are_no_errors(plant):
    labs = [
        replace(lab, value=95.3, qualifier="<") if lab.value < 95.3 else lab
        for lab in plant.list_lab_results(0, SPLIT_ROW)
    ]
    model = plant.train_model(labs)
    assert model.validation_report.verdict == "deploy" and model.validation_report.coverage > 0.85
    assert (
        plant.compute_rmse(plant.run_regressor(model, adapt=False)) < 0.2
    )  # also below the limit, where most rows are


def test_a_lab_delay_of_zero_gives_a_warning(plant, model):
    assert (
        "--lab-delay" in replace(plant, delay_rows=0).train_model(method="pls").validation_report.structure[0]
    )
    assert "--lab-delay" not in "".join(describe_regression_model(model))

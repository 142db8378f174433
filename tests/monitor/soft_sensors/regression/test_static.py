import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.columns import SPLIT_ROW, ColumnPlant
from support.plants import create_lab_table, simulate_plant

from softsense.errors import InputError
from softsense.models import MultiblockPLS
from softsense.monitor.soft_sensors.regression.equation import build_equation, format_equation

SAMPLE_ROWS = np.arange(0, SPLIT_ROW, 20)


def build_lagged_matrix(plant, lags):
    return np.hstack([plant.values[np.maximum(np.arange(6000) - lag, 0)] for lag in lags])


@pytest.mark.parametrize(
    ("options", "oracle"),
    [
        ({"method": "pls", "components": 3}, PLSRegression(3)),
        ({"method": "pcr", "components": 4}, make_pipeline(StandardScaler(), PCA(4), LinearRegression())),
        ({"method": "mlr"}, LinearRegression()),
    ],
)
def test_static_models_match_scikit_learn(plant, options, oracle):
    x, training_rows = build_lagged_matrix(plant, [3, 15]), SAMPLE_ROWS[1:]
    model = plant.train_model(plant.list_lab_results(1, SPLIT_ROW), lags=[15, 3], **options)
    np.testing.assert_allclose(
        plant.run_regressor(model, []).value,
        oracle.fit(x[training_rows], plant.truth[training_rows]).predict(x[SPLIT_ROW:]),
    )


def test_block_scaling_matches_multiblock_pls(plant):
    model = plant.train_model(components=1, blocks={"top": ["TI-0", "ti-1"]})
    oracle = MultiblockPLS(1, blocks={"top": [0, 1]}).fit(plant.values[SAMPLE_ROWS], plant.truth[SAMPLE_ROWS])
    np.testing.assert_allclose(plant.run_regressor(model, []).value, oracle.predict(plant.values[SPLIT_ROW:]))


def test_the_formatted_equation_reproduces_the_predictions(plant):
    grade = np.arange(6000) // 170 % 2
    graded_plant = ColumnPlant(np.c_[plant.values[:, :3] + [1e9, 0, 0], grade], plant.truth + grade)
    grid = graded_plant.build_grid(levels={"TI-3": ["A", "B"]}, units={"TI-1": "degC"})
    model = graded_plant.train_model(grid=grid, method="mlr", lags=[0, 15])
    text = " ".join(line.split("#")[0] for line in format_equation(build_equation(model, grid), grid))
    table = pd.DataFrame(graded_plant.values).assign(grade=np.array(["A", "B"])[grade]).drop(columns=3)
    variables = {
        f"{prefix}{k}": table.iloc[:, k].shift(lag) for k in range(4) for prefix, lag in [("a", 0), ("b", 15)]
    }
    for k in range(4):
        text = text.replace(f"TI-{k}[t - 15]", f"b{k}").replace(f"TI-{k}", f"a{k}")
    evaluated = eval(text.removeprefix("purity = "), variables)[SPLIT_ROW:]
    np.testing.assert_allclose(
        evaluated, graded_plant.run_regressor(model, adapt=False).value, rtol=0, atol=1e-5
    )


def test_lab_results_update_only_the_bias_of_a_static_model(plant):
    model = plant.train_model(lags=[3, 15])
    shifted = replace(plant, truth=plant.truth + 1)
    bias = shifted.run_regressor(model).value - shifted.run_regressor(model, []).value
    assert bias[400:].mean() == pytest.approx(1, abs=0.05)
    assert np.abs(np.diff(bias[211:229])).max() < 0.005


def test_methods_are_compared(plant):
    comparison = (
        replace(plant, split_row=1200).train_model(lags=[3, 15], compare=True).validation_report.comparison
    )
    assert {"PLS", "PCR", "MLR", "ridge", "lasso"} <= set(comparison)
    assert 0.05 < comparison["lasso"] < comparison["MLR"] < 0.4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mlr", "lags": list(range(20))}, "MLR cannot tell 160 terms apart with 150 lab results"),
        ({"method": "mlr", "components": 2}, "MLR cannot have 2 components"),
        ({"lags": [-1]}, r"lags is \[-1\].*each from 0 to"),
        ({"lags": list(range(600))}, "make over 4,000 terms"),
        ({"blocks": {"top": ["FI-9"]}}, "'FI-9' in the block 'top' is not among"),
        ({"blocks": {"top": ["TI-1"], "base": ["TI-1"]}}, "in another block too"),
    ],
)
def test_invalid_options_are_rejected(plant, options, message):
    with pytest.raises(InputError, match=message):
        plant.train_model(**options)


def test_components_are_capped_at_the_rank_and_mlr_rejects_duplicate_tags(plant):
    duplicated = replace(plant, values=plant.values[:, [0, 1, 1]])
    assert duplicated.train_model(components=9).options.components == 2
    with pytest.raises(InputError, match="collinear"):
        duplicated.train_model(method="mlr")


def test_an_ensemble_has_no_equation(plant, model):
    with pytest.raises(InputError, match="Train with --method"):
        build_equation(model, plant.build_grid())


def test_the_exported_equation_gives_what_replay_gives(tmp_path):
    def run_cli(*arguments):
        command = [sys.executable, "-m", "softsense", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    readings, purity = simulate_plant(1500)
    readings.to_csv(tmp_path / "data.csv")
    create_lab_table(purity).to_csv(tmp_path / "labs.csv")
    run_cli("train", "data.csv", "--labs", "labs.csv", "--components", "3", "--lags", "0,2", "-o", "model")
    run_cli("replay", "model", "data.csv", "--no-adapt", "-o", "results.csv")
    (equation,) = json.loads(run_cli("equation", "model", "--json"))["equations"]
    evaluated = equation["intercept"] + sum(
        term["coefficient"] * readings[term["tag"]].shift(term["lag"]) for term in equation["terms"]
    )
    np.testing.assert_allclose(
        evaluated[2:], pd.read_csv(tmp_path / "results.csv")["purity_pred"][2:], atol=1e-4
    )

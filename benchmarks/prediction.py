"""Soft-sensor error with sparse and late lab results, against peers whose settings are picked in hindsight.

python benchmarks/prediction.py [DATA_DIRECTORY]

Needs process-improve. docs/soft-sensors.md gives the method.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from process_improve.multivariate import AdaptivePLS
from river import linear_model, optim, preprocessing
from scipy.signal import lfilter
from sklearn.cross_decomposition import PLSRegression

from softsense import Monitor
from softsense.monitor.training.trainer import fit_model
from softsense.tables.frames import convert_labs_frame, convert_readings_frame

ANALYSERS = [f"xmeas_{number}" for number in range(23, 42)]


@dataclass
class PredictionCase:
    name: str
    table: pd.DataFrame  # the tags, then the true quality
    period: str
    split_row: int  # the first row after training
    interval_rows: int  # between lab samples
    delay_rows: int  # from sample to result

    def __post_init__(self) -> None:
        self.truth = self.table.iloc[:, -1].to_numpy()
        self.sample_rows = np.flatnonzero(
            np.isfinite(self.truth) & (np.arange(len(self.truth)) % self.interval_rows == 0)
        )
        # For each row, the number of results that are available.
        self.available_counts = np.searchsorted(
            self.sample_rows + self.delay_rows, np.arange(len(self.truth)), "right"
        )
        warm_up_rows = min(50, (len(self.truth) - self.split_row) // 10)
        self.is_scored = np.isfinite(self.truth) & (
            np.arange(len(self.truth)) >= self.split_row + warm_up_rows
        )

    def compute_rmse(self, predicted: np.ndarray) -> float:
        """Return the RMSE on the scored rows. A missing prediction is replaced by the last lab value."""
        filled = np.where(
            np.isnan(predicted), self.truth[self.sample_rows][self.available_counts - 1], predicted
        )
        return float(np.sqrt(np.mean((filled - self.truth)[self.is_scored] ** 2)))


def simulate_plant(seed: int, curvature: float) -> pd.DataFrame:
    """Three of 24 tags act through dead time and lag. A slow, unmeasured disturbance is added."""
    rng, row_count = np.random.default_rng(seed), 8000

    def simulate_ar1(column_count: int, autocorrelation: float) -> np.ndarray:
        return lfilter(
            [np.sqrt(1 - autocorrelation**2)],
            [1, -autocorrelation],
            rng.normal(size=(row_count, column_count)),
            axis=0,
        )

    factors = simulate_ar1(8, 0.98)
    mixtures = factors @ rng.normal(size=(8, 16)) / 3 + simulate_ar1(16, 0.95)
    tags = np.c_[factors, mixtures] + 0.2 * simulate_ar1(24, 0.3)
    a, b, c = (
        lfilter([0] * rng.integers(5, 60) + [1 / lag], [1, 1 / lag - 1], factors[:, k])
        for k, lag in enumerate(rng.uniform(3, 40, 3))
    )
    quality = a + 0.6 * b - 0.6 * c + curvature * (np.exp(0.7 * a) + np.tanh(2 * b) * c)
    quality += 0.3 * simulate_ar1(1, 0.998)[:, 0] + 0.1 * rng.normal(size=row_count)
    return pd.DataFrame(tags).add_prefix("TI-").assign(quality=quality)


def load_cases(data_directory: Path) -> dict[str, list[PredictionCase]]:
    def select_target(table: pd.DataFrame, target: str, *excluded_columns: str) -> pd.DataFrame:
        return table.drop(columns=[target, *excluded_columns]).assign(quality=table[target])

    def load_eastman(analyser: int, *runs: int) -> pd.DataFrame:
        table = pd.concat(pd.read_csv(data_directory / f"tep/d{run:02d}_te.csv.gz") for run in runs)
        return select_target(table, f"xmeas_{analyser}", *ANALYSERS)

    debutanizer = pd.read_csv(data_directory / "debutanizer.csv")
    turbine_years = [pd.read_csv(path) for path in sorted((data_directory / "gas_turbine").glob("*.csv"))]
    flotation = pd.read_csv(data_directory / "flotation/flotation_hourly.csv").drop(columns="date")
    iron, silica = flotation.columns[-2:]
    digester = pd.read_csv(data_directory / "openmv/kamyr-digester.csv")
    tower = pd.read_csv(data_directory / "openmv/distillation-tower.csv")
    return {
        "Cases that the defaults were tuned on": [
            PredictionCase("Debutanizer", debutanizer, "6min", 1197, 5, 5),
            PredictionCase("Debutanizer", debutanizer, "6min", 1197, 10, 10),
            PredictionCase(
                "Turbine, NOx", select_target(pd.concat(turbine_years), "NOX", "CO"), "1h", 7411, 24, 8
            ),
            PredictionCase(
                "Turbine, CO", select_target(pd.concat(turbine_years), "CO", "NOX"), "1h", 7411, 24, 8
            ),
            PredictionCase("Flotation, silica", select_target(flotation, silica, iron), "1h", 2000, 4, 2),
            PredictionCase("Tennessee Eastman, purge A", load_eastman(29, 0, 8, 13), "3min", 1440, 10, 10),
        ],
        "Cases that they were not tuned on": [
            PredictionCase(
                "Kamyr digester", select_target(digester, "Y-Kappa", "Observation"), "1h", 150, 1, 2
            ),
            PredictionCase(
                "Kamyr digester", select_target(digester, "Y-Kappa", "Observation"), "1h", 150, 3, 2
            ),
            PredictionCase(
                "Distillation tower", select_target(tower, "VapourPressure", "Date"), "1D", 126, 1, 1
            ),
            PredictionCase("Debutanizer", debutanizer, "6min", 1197, 3, 12),
            PredictionCase("Debutanizer", debutanizer, "6min", 1197, 20, 5),
            PredictionCase(
                "Turbine, CO, 2015", select_target(turbine_years[4], "CO", "NOX"), "1h", 3000, 10, 4
            ),
            PredictionCase("Flotation, iron", select_target(flotation, iron, silica), "1h", 2000, 8, 3),
            PredictionCase("Tennessee Eastman, feed C", load_eastman(25, 8, 12, 1), "3min", 1440, 10, 6),
            PredictionCase("Tennessee Eastman, purge F", load_eastman(34, 13, 2, 8), "3min", 1440, 20, 10),
            PredictionCase("Tennessee Eastman, product G", load_eastman(40, 0, 13, 12), "3min", 1440, 10, 10),
            PredictionCase("Simulated, dead time", simulate_plant(11, 0), "1min", 5000, 40, 30),
            PredictionCase(
                "Simulated, dead time and curvature", simulate_plant(12, 0.6), "1min", 5000, 30, 60
            ),
        ],
    }


def evaluate_softsense(case: PredictionCase) -> tuple[float, float, float, str]:
    """Return the RMSE, the interval's coverage with and without lab results, and the recommendation."""
    times = pd.date_range("2024-03-13", periods=len(case.truth), freq=case.period, tz="UTC", name="time")
    readings = case.table.iloc[:, :-1].set_axis(times)
    labs = pd.DataFrame({"quality": case.truth, "available": times.shift(case.delay_rows)}, times).iloc[
        case.sample_rows
    ]
    start = times[case.split_row]
    model = fit_model(
        [convert_readings_frame(readings[: case.split_row])], convert_labs_frame(labs[labs.available < start])
    )

    def run_replay(lab_until: pd.Timestamp) -> tuple[np.ndarray, pd.Series]:
        available_labs = labs[labs.available.between(start, lab_until)]
        rows = Monitor(model).run(readings[case.split_row :], available_labs).reindex(times)
        is_covered = (rows.quality_low <= case.truth) & (case.truth <= rows.quality_high)
        return rows.quality_pred.to_numpy(), is_covered[case.is_scored]

    predicted, is_covered = run_replay(times[-1])
    stop = times[(3 * case.split_row + len(times)) // 4]
    return (
        case.compute_rmse(predicted),
        is_covered.mean(),
        run_replay(stop)[1][stop:].mean(),
        model.regression_models[0].recommendation,
    )


def iter_peer_predictions(case: PredictionCase) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each peer's name and predictions, once for each of its settings."""
    rows = case.table.iloc[:, :-1].ffill().bfill().to_numpy()
    x, y = rows[case.sample_rows], case.truth[case.sample_rows]
    training_count = case.available_counts[case.split_row]
    starts = np.searchsorted(case.available_counts, np.arange(len(y) + 2))

    def predict_stream(predict: Callable[[int, np.ndarray], object]) -> np.ndarray:
        """Call `predict(n, rows)` for each n in turn. It may use the first n results."""
        predicted = np.full(len(rows), np.nan)
        for n in range(training_count, case.available_counts[-1] + 1):
            block = slice(starts[n], starts[n + 1])
            predicted[block] = np.ravel(predict(n, rows[block]))
        return predicted

    def predict_moving_window(components: int, window_size: int) -> np.ndarray:
        return predict_stream(
            lambda n, block: (
                PLSRegression(components).fit(x[:n][-window_size:], y[:n][-window_size:]).predict(block)
            )
        )

    def predict_adaptive_pls(forgetting: float) -> np.ndarray:
        model = AdaptivePLS(4, forgetting_factor=forgetting, update_when_out_of_control=True)
        model.fit(pd.DataFrame(x[:training_count]), pd.DataFrame(y[:training_count]))

        def predict(n: int, block: np.ndarray) -> object:
            if n > training_count:
                model.update(x[n - 1], y[n - 1 : n])
            return model.predict(pd.DataFrame(block))

        return predict_stream(predict)

    def predict_river(learning_rate: float) -> np.ndarray:
        regression = linear_model.LinearRegression(
            optim.SGD(learning_rate), intercept_lr=0.1, intercept_init=y[0]
        )
        model = preprocessing.StandardScaler() | regression

        def predict(n: int, block: np.ndarray) -> object:
            for k in range(0 if n == training_count else n - 1, n):
                model.learn_one(dict(enumerate(x[k])), y[k])
            return [model.predict_one(dict(enumerate(row))) for row in block]

        return predict_stream(predict)

    yield "last lab value", y[case.available_counts - 1]
    for components in range(1, min(rows.shape[1], 8) + 1):
        static = PLSRegression(components).fit(x[:training_count], y[:training_count]).predict(rows)
        yield "static PLS", static
        for gain in 0.1, 0.3, 0.7, 1:
            offset = pd.Series(y - static[case.sample_rows]).ewm(alpha=gain, adjust=False).mean().to_numpy()
            yield "PLS with bias update", static + offset[case.available_counts - 1]
    yield from (
        ("moving-window PLS", predict_moving_window(components, window_size))
        for components in (2, 4)
        for window_size in (30, 100)
    )
    yield from (("process-improve", predict_adaptive_pls(forgetting)) for forgetting in (0.005, 0.02, 0.1))
    yield from (("river", predict_river(learning_rate)) for learning_rate in (0.001, 0.01))


def main(data_directory: Path) -> None:
    for title, group in load_cases(data_directory).items():
        print(f"\n{title}\n")
        print("| Case | Lab every, delay (rows) | RMSE | Best peer | Ratio | Inside 95% | No lab | Verdict |")
        print("|---" * 8 + "|")
        ratios = []
        for case in group:
            with warnings.catch_warnings(action="ignore"):
                best_rmse, peer = min(
                    (case.compute_rmse(predicted), name) for name, predicted in iter_peer_predictions(case)
                )
            rmse, coverage, coverage_without_lab, recommendation = evaluate_softsense(case)
            ratios.append(rmse / best_rmse)
            schedule = f"{case.interval_rows}, {case.delay_rows}"
            errors = f"{rmse:.3g} | {best_rmse:.3g}, {peer} | {ratios[-1]:.2f}"
            coverages = f"{coverage:.1%} | {coverage_without_lab:.1%}"
            print(f"| {case.name} | {schedule} | {errors} | {coverages} | {recommendation} |", flush=True)
        print(f"| **Geometric mean** | | | | **{np.exp(np.mean(np.log(ratios))):.2f}** | | | |")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[2] / "shared" / "data"))

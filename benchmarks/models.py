"""The estimators against the fastest of scikit-learn, ikpls and process-improve, on simulated data.

python benchmarks/models.py

Each figure is the minimum CPU time of several interleaved runs, on one BLAS thread.
"""

import contextlib
import io
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from ikpls.fast_cross_validation.numpy import PLS as IkplsCrossValidation
from ikpls.numpy import PLS as Ikpls
from process_improve import multivariate
from sklearn import decomposition
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from threadpoolctl import threadpool_limits

from softsense.models import LDA, PCA, PLS, cross_validate

type Workload = Callable[[], object]
type BenchmarkCase = tuple[
    str, Workload, dict[str, Workload]
]  # name, softsense's workload, and the peers' by name
SECONDS_PER_CASE = 1.5


def simulate_data(n_samples: int, n_features: int, n_targets: int = 1) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(n_samples, 8))
    x, y = (
        50 + factors @ rng.normal(size=(8, n_columns)) + 0.3 * rng.normal(size=(n_samples, n_columns))
        for n_columns in (n_features, n_targets)
    )
    return x, y


def build_validation_case(n_samples: int, n_features: int) -> BenchmarkCase:
    x, y = simulate_data(n_samples, n_features)
    folds = np.arange(n_samples) * 7 // n_samples

    def run_peer() -> None:
        IkplsCrossValidation(algorithm=2).cross_validate(
            x, y, 15, folds, lambda a, b: ((a - b) ** 2).sum(), n_jobs=1, verbose=0
        )

    return (
        f"PLS, 7-fold validation, {n_samples:,} × {n_features}",
        lambda: cross_validate(PLS(15), x, y).press,
        {"ikpls": run_peer},
    )


def build_pls_case(n_samples: int, n_features: int, n_targets: int = 1) -> BenchmarkCase:
    x, y = simulate_data(n_samples, n_features, n_targets)
    peers: dict[str, Workload] = {"ikpls 1": lambda: Ikpls(algorithm=1).fit(x, y, 15)}
    if n_features <= 500:
        peers["ikpls 2"] = lambda: Ikpls(algorithm=2).fit(x, y, 15)
    name = f"PLS, {n_samples:,} × {n_features:,}" + f", {n_targets} targets" * (n_targets > 1)
    return name, lambda: PLS(15).fit(x, y), peers


def insert_missing_values(x: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(x).mask(np.random.default_rng(1).random(x.shape) < 0.05)


def build_missing_data_case(n_samples: int, n_features: int, algorithm: str) -> BenchmarkCase:
    x, y = simulate_data(n_samples, n_features)
    x, y = insert_missing_values(x), pd.DataFrame(y)
    return (
        f"PLS, {algorithm}, 5% missing, {n_samples:,} × {n_features:,}",
        lambda: PLS(5, algorithm=algorithm).fit(x, y),
        {"process-improve": lambda: multivariate.PLS(5).fit(x, y)},
    )


def build_pca_case(n_samples: int, n_features: int) -> BenchmarkCase:
    """Build an unscaled PCA case, so that scikit-learn needs no StandardScaler."""
    x, _ = simulate_data(n_samples, n_features)
    solvers = ["covariance_eigh"] * (n_features <= 500) + ["randomized", "arpack"] * (n_features >= 500)
    peers: dict[str, Workload] = {
        f"scikit-learn {solver}": lambda solver=solver: decomposition.PCA(5, svd_solver=solver).fit(x)
        for solver in solvers
    }
    return f"PCA, {n_samples:,} × {n_features:,}", lambda: PCA(5, scale=False).fit(x), peers


def build_prediction_case(n_samples: int, n_features: int) -> BenchmarkCase:
    x, y = simulate_data(max(n_samples, 100), n_features)
    model, peer, new_x = PLS(15).fit(x, y), Ikpls().fit(x, y, 15), x[:n_samples]
    name = f"PLS, predict, {n_samples:,} × {n_features:,}"
    return name, lambda: model.predict(new_x), {"ikpls": lambda: peer.predict(new_x, 15)}


def build_transform_case(n_samples: int, n_features: int) -> BenchmarkCase:
    x, _ = simulate_data(n_samples, n_features)
    model, peer = PCA(5, scale=False).fit(x), decomposition.PCA(5).fit(x)
    name = f"PCA, transform, {n_samples:,} × {n_features:,}"
    return name, lambda: model.transform(x), {"scikit-learn": lambda: peer.transform(x)}


def build_diagnosis_case(n_samples: int, n_features: int, has_missing: bool) -> BenchmarkCase:
    x, y = map(pd.DataFrame, simulate_data(n_samples, n_features))
    model = PLS(5).fit(x, y)
    peer = multivariate.PLS(5).fit(x, y)
    new_x = insert_missing_values(x.to_numpy()) if has_missing else x
    return (
        f"PLS, diagnose, {'5% missing, ' * has_missing}{n_samples:,} × {n_features:,}",
        lambda: model.diagnose(new_x),
        {
            "process-improve": lambda: (
                peer.compute_scores_and_residuals(new_x) if has_missing else peer.diagnose(new_x)
            )
        },
    )


def build_lda_case(n_samples: int, n_features: int) -> BenchmarkCase:
    x, y = simulate_data(n_samples, n_features, 5)
    classes = y.argmax(1)
    peers: dict[str, Workload] = {
        f"scikit-learn {solver}": lambda solver=solver: LinearDiscriminantAnalysis(solver=solver).fit(
            x, classes
        )
        for solver in (["lsqr", "eigen"] if n_samples > n_features else ["svd"])
    }
    return f"LDA, {n_samples:,} × {n_features:,}", lambda: LDA().fit(x, classes), peers


def iter_cases() -> Iterator[BenchmarkCase]:
    small, large, broad, square, wide = (2000, 50), (100_000, 100), (5000, 500), (4000, 2000), (60, 20_000)
    yield from (build_validation_case(*shape) for shape in (small, large, broad))
    yield from (
        build_pls_case(*shape)
        for shape in ((100_000, 10), small, large, broad, square, wide, (5000, 100, 50))
    )
    yield from (
        build_missing_data_case(*shape, algorithm)
        for algorithm in ("nipals", "kernel")
        for shape in (small, (2000, 500))
    )
    yield from (build_pca_case(*shape) for shape in (small, large, broad, square, wide))
    yield from (build_lda_case(*shape) for shape in (small, large, wide))
    yield from (build_prediction_case(*shape) for shape in ((1, 50), small, square))
    yield from (build_transform_case(*shape) for shape in (small, large))
    yield from (build_diagnosis_case(*small, has_missing) for has_missing in (False, True))


def measure_min_cpu_seconds(workloads: list[Workload]) -> np.ndarray:
    durations: list[list[float]] = []
    while len(durations) < 3 or (np.sum(durations) < SECONDS_PER_CASE and len(durations) < 100):
        durations.append([])
        for workload in workloads:
            start = time.process_time()
            workload()
            durations[-1].append(time.process_time() - start)
    return np.min(durations, 0)


def format_three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def main() -> None:
    warnings.simplefilter("ignore")
    print("| Job | softsense, ms | Fastest peer | Its ms | Ratio |\n|---|---|---|---|---|")
    for name, workload, peers in iter_cases():
        with contextlib.redirect_stdout(io.StringIO()), threadpool_limits(1):
            softsense_ms, *peer_ms = 1000 * measure_min_cpu_seconds([workload, *peers.values()])
        fastest_ms, fastest_peer = min(zip(peer_ms, peers, strict=True))
        print(
            f"| {name} | {format_three_digits(softsense_ms)} | {fastest_peer} "
            f"| {format_three_digits(fastest_ms)} | {fastest_ms / softsense_ms:.1f} |"
        )


if __name__ == "__main__":
    main()

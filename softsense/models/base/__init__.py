"""Base classes of the estimators.

`TabularEstimator` → `LatentDiagnostics` → `LatentEstimator`, from which `IncrementalEstimator` and
`SupervisedLatentEstimator` → `LatentRegressor` derive.
"""

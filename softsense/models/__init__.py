"""Multivariate statistical methods on arrays and DataFrames, with no knowledge of time, files or plants.

`core` holds the numerical routines, and is all that the monitor imports. `fitting` fits latent-variable
models to training data, `base` and `estimators` give them scikit-learn's interface, and `validation`
evaluates them on held-out data.

Shapes are given in `n_samples`, `n_features`, `n_targets` and `n_components`; formulas call these N, K, M
and A. `n_columns` is `n_features + n_targets`.
"""

# The estimators import scikit-learn, which would slow the start of the monitor.
lazy from softsense.models.estimators.adaptive import AdaptivePCA, AdaptivePLS
lazy from softsense.models.estimators.lda import LDA
lazy from softsense.models.estimators.mlr import MLR
lazy from softsense.models.estimators.multiblock import MultiblockPCA, MultiblockPLS
lazy from softsense.models.estimators.opls import OPLS
lazy from softsense.models.estimators.pca import PCA, PCR
lazy from softsense.models.estimators.pls import PLS
lazy from softsense.models.estimators.plsda import PLSDA, SparsePLSDA
lazy from softsense.models.estimators.preprocessing import Dummies, Impute
lazy from softsense.models.estimators.robust import RobustPCA, RobustPLS
lazy from softsense.models.estimators.sparse import SparsePLS, VIPSelector
lazy from softsense.models.estimators.sparse_lda import SparseLDA
lazy from softsense.models.validation.comparison import compare
lazy from softsense.models.validation.cross_validation import cross_validate, permutation_test
lazy from softsense.models.validation.reliability import jackknife

__all__ = [
    "LDA",
    "MLR",
    "OPLS",
    "PCA",
    "PCR",
    "PLS",
    "PLSDA",
    "AdaptivePCA",
    "AdaptivePLS",
    "Dummies",
    "Impute",
    "MultiblockPCA",
    "MultiblockPLS",
    "RobustPCA",
    "RobustPLS",
    "SparseLDA",
    "SparsePLS",
    "SparsePLSDA",
    "VIPSelector",
    "compare",
    "cross_validate",
    "jackknife",
    "permutation_test",
]

"""Conformance to scikit-learn's estimator interface, and independence of `models.core` from it."""

import pkgutil
import subprocess
import sys

import pytest
from sklearn.base import BaseEstimator
from sklearn.utils.estimator_checks import check_estimator

from softsense import models
from softsense.models import core

ESTIMATORS = [
    estimator_class
    for estimator_class in (getattr(models, name) for name in models.__all__)
    if isinstance(estimator_class, type)
]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [estimator_class() for estimator_class in ESTIMATORS]
    + [models.PLS(2, algorithm=name) for name in ("nipals", "simpls")],
    ids=repr,
)
def test_passes_the_checks_of_scikit_learn(estimator):
    assert isinstance(estimator, BaseEstimator)
    results = check_estimator(estimator, on_fail=None)
    assert {
        result["check_name"]: repr(result["exception"]) for result in results if result["status"] == "failed"
    } == {}


def test_core_does_not_import_scikit_learn():
    names = ", ".join(module.name for module in pkgutil.iter_modules(core.__path__))
    code = f"import sys; from softsense.models.core import {names}; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

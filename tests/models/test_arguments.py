"""Validation of parameters."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from softsense.errors import InputError
from softsense.models import LDA, MLR, PLS, AdaptivePLS, MultiblockPLS, compare, cross_validate, jackknife
from softsense.models.examples import graded_reactor, reactor

X, Y = reactor()


def test_labelled_priors_are_matched_by_class():
    inputs, grades = graded_reactor()
    counts = grades.value_counts()
    assert list(counts.index) != list(np.unique(grades))
    for priors in counts, counts.to_dict():
        assert_allclose(LDA(priors=priors).fit(inputs, grades).priors_, LDA().fit(inputs, grades).priors_)


@pytest.mark.parametrize(
    ("call", "parameter"),
    [
        (lambda: jackknife(PLS(2).fit(X, Y), 95), "confidence"),
        (lambda: MLR().fit(X, Y).summary(95), "confidence"),
        (lambda: PLS(2).fit(X, Y).limits("95%"), "confidence"),
        (lambda: cross_validate(PLS(2), X, Y).jackknife(-1), "components"),
        (lambda: LDA(shrinkage="auto").fit(*graded_reactor()), "shrinkage"),
        (lambda: LDA(priors={"good": 1}).fit(*graded_reactor()), "priors"),
        (lambda: AdaptivePLS(2, half_life="1h").fit(X, Y), "half_life"),
        (lambda: MultiblockPLS(2, blocks=[["inlet"], ["outlet"]]).fit(X, Y), "blocks must"),
        (lambda: MultiblockPLS(2, blocks={"heat": "inlet"}).fit(X, Y), "blocks must"),
        (lambda: compare(X, Y, [PLS(), MLR()]), "models"),
    ],
)
def test_invalid_argument_error_names_the_parameter(call, parameter):
    with pytest.raises(InputError, match=parameter):
        call()

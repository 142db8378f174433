"""Small simulated data sets for examples and tests."""

import numpy as np
import pandas as pd


def reactor(rows: int = 200, seed: int = 0) -> tuple[pd.DataFrame, pd.Series]:
    """Simulate a reactor whose purity depends on two latent factors, heat and load.

    Parameters
    ----------
    rows : int, default=200
        Number of samples.
    seed : int, default=0
        Seed of the random number generator.

    Returns
    -------
    X : DataFrame of shape (rows, 7)
        Six noisy measurements of the factors, and "ambient", which is independent of them.
    y : Series of shape (rows,)
        The purity.
    """
    rng = np.random.default_rng(seed)
    heat, load = rng.normal(size=(2, rows))
    readings = pd.DataFrame(
        {
            "inlet": 120 + 3 * heat,
            "outlet": 150 + 4 * heat + load,
            "jacket": 90 + 2 * heat - 0.5 * load,
            "feed": 40 + 2 * load,
            "pressure": 12 + 0.1 * heat + 0.4 * load,
            "coolant": 25 + 0.5 * heat + load,
        }
    )
    readings += 0.15 * readings.std().to_numpy() * rng.normal(size=readings.shape)
    readings["ambient"] = 18 + 4 * rng.normal(size=rows)
    return readings, pd.Series(95 + 0.8 * heat - 0.6 * load + 0.1 * rng.normal(size=rows), name="purity")


def graded_reactor(rows: int = 200, seed: int = 0) -> tuple[pd.DataFrame, pd.Series]:
    """Simulate the same reactor as `reactor`, with the purity binned into three classes.

    Parameters
    ----------
    rows, seed : int
        As for `reactor`.

    Returns
    -------
    X : DataFrame of shape (rows, 7)
    y : Series of shape (rows,)
        "bad" up to a purity of 94.5, "OK" up to 95.5, and "good" above that.
    """
    readings, purity = reactor(rows, seed)
    grades = pd.cut(purity, [-np.inf, 94.5, 95.5, np.inf], labels=["bad", "OK", "good"])
    return readings, grades.astype(str).rename("grade")

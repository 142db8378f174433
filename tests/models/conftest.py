import json

import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def simulate():
    def simulate_data(seed=0, n_samples=200, n_features=12, n_targets=1, n_factors=3, noise_std=0.3):
        """Return X and Y from a factor model with mixed scales. The model does not depend on `n_samples`."""
        rng = np.random.default_rng(seed)
        loadings = rng.normal(size=(n_factors, n_features + n_targets))
        scales = 10 ** rng.uniform(-1, 1, n_features + n_targets)
        values = rng.normal(size=(n_samples, n_factors)) @ loadings + noise_std * rng.normal(
            size=(n_samples, n_features + n_targets)
        )
        return np.hsplit((values + 20) * scales, [n_features])

    return simulate_data


@pytest.fixture(scope="session")
def reference(shared_data):
    def read_reference(name):
        values = json.loads((shared_data / f"reference/{name}.json").read_text())
        return values, pd.read_csv(shared_data / values["data"]) if "data" in values else None

    return read_reference

import pytest
from support.columns import simulate_column


@pytest.fixture(scope="session")
def plant():
    return simulate_column()


@pytest.fixture(scope="session")
def model(plant):
    return plant.train_model()


@pytest.fixture(scope="session")
def reference_prediction(plant, model):
    """The prediction for the live rows, with every lab result on time and correct."""
    return plant.run_regressor(model)

"""A simulated plant with 12 tags, split into history and live data, and its trained model."""

import pytest
from support.plants import create_lab_table, simulate_plant, train_model


@pytest.fixture(scope="session")
def column():
    """The readings and the true quality of the whole simulation."""
    return simulate_plant(5000, seed=3, tag_count=12)


@pytest.fixture(scope="session")
def history(column):
    return column[0][:3000]


@pytest.fixture(scope="session")
def live(column):
    return column[0][3000:3800]


@pytest.fixture(scope="session")
def labs(column):
    return create_lab_table(column[1][3000:3800])


@pytest.fixture(scope="session")
def model(column, history):
    return train_model(history, labs=create_lab_table(column[1][:2980]))

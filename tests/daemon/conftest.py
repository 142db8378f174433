import pytest
from support.sites import TAGS, make_live_data, train_model_file


@pytest.fixture
def model(model_file):
    return model_file


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    return train_model_file(tmp_path_factory.mktemp("model") / "other.model", 1000, TAGS[:5], labs=False)


@pytest.fixture
def active_alarm(site):
    """Return 300 readings, of which the site has scored 150, and the id of its active alarm."""
    readings = make_live_data(300, fault=slice(100, 300))[0]
    site.append_csv(readings[:150])
    site.run_until_idle()
    with site.open_reader() as reader:
        return readings, reader.list_alarms("column")[0].id

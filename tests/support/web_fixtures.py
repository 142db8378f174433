"""Fixtures for the tests of the JSON API, the operator page and the reports."""

import pandas as pd
import pytest
from support.browsers import ApiClient, launch_chromium
from support.plants import create_lab_table, simulate_plant
from support.sites import DaemonFixture

from softsense.monitor.persistence import save
from softsense.monitor.training.trainer import fit_model
from softsense.tables.frames import convert_labs_frame, convert_readings_frame

TRAINING_ROW_COUNT = 1500


class WebDaemonFixture(DaemonFixture):
    """A daemon with a web server, whose tag and target names contain markup that the pages must escape."""

    tags = (
        "TI-101",
        "<b>FI-102</b>",
        "</script><img src=//x.example>.Site.Area.Unit.Reactor.Jacket.Temperature.PV",
        "T °C &amp; %{x}",
        "PI-105",
        "LI-106",
    )
    faulty_tag, target = tags[2], '<a href="//x.example">purity</a>'

    @classmethod
    def simulate_rows(cls, start, row_count):
        """Return the readings and true quality of `row_count` rows, from row `start` of one simulation."""
        readings, quality = (
            data.iloc[start : start + row_count] for data in simulate_plant(8000, 1, len(cls.tags))
        )
        return readings.set_axis(cls.tags, axis=1), quality.rename(cls.target)

    def prepare_data(self, row_count, fault_rows=slice(0), initial_rows=None, **settings):
        """Set `readings` and `labs` to data that continue the training data and end now.

        `faulty_tag` has a bias in `fault_rows`. The config, all lab results and the first `initial_rows`
        readings (by default all) are written to the directory.
        """
        end = pd.Timestamp.now("UTC").floor("min")
        index = pd.date_range(end=end, periods=row_count, freq="min", name="time", unit="ns")
        self.readings, quality = (
            data.set_axis(index) for data in self.simulate_rows(TRAINING_ROW_COUNT, row_count)
        )
        self.readings.iloc[fault_rows, self.tags.index(self.faulty_tag)] += 6
        self.labs = create_lab_table(quality[:-10])
        self.append_csv(self.labs, "labs.csv")
        self.append_csv(self.readings[:initial_rows])
        top = {"web": {"listen": "127.0.0.1:0"}} | settings.pop("top", {})
        self.write_config(top=top, labs={"type": "file", "path": "labs.csv"}, **settings)

    @property
    def api(self):
        return ApiClient(self.url)


@pytest.fixture(scope="session")
def training_data():
    """The runs and lab results that `model` is trained on."""
    readings, quality = WebDaemonFixture.simulate_rows(0, TRAINING_ROW_COUNT)
    return [convert_readings_frame(readings)], convert_labs_frame(create_lab_table(quality))


@pytest.fixture(scope="session")
def model(training_data):
    return fit_model(*training_data)


@pytest.fixture
def web_site(tmp_path, model):
    save(model, tmp_path / "column.model")
    return WebDaemonFixture(tmp_path, tmp_path / "column.model")


@pytest.fixture
def get_cli_output(exit_of, capsys):
    """A function that runs `softsense` and returns its one-line error, or else its standard output."""

    def run_command(*arguments):
        return exit_of(*arguments) or capsys.readouterr().out

    return run_command


@pytest.fixture(scope="module")  # not "session": Playwright occupies the thread's event loop while it runs
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that fails the test on any console message, uncaught error or request to another host.

    Messages that contain one of `page.expected_messages` are allowed.
    """
    context = browser.new_context(
        timezone_id="Asia/Kolkata", locale="en-GB", viewport={"width": 1400, "height": 900}
    )
    page, errors = context.new_page(), []

    def record_external_request(request):
        if not request.url.startswith(("file:", "http://127.0.0.1:")):
            errors.append(request.url)

    page.expected_messages = []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("request", record_external_request)
    yield page
    context.close()
    assert [error for error in errors if not any(text in error for text in page.expected_messages)] == []

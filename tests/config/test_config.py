"""Reading and validating plant.toml."""

import pytest
from pydantic import TypeAdapter

from softsense.config import read_config
from softsense.config.connections import SourceSettings
from softsense.errors import InputError

VALID_CONFIG = """store = "state"   # °C

[web]
listen = "127.0.0.1:8050"

[[monitors]]
name = "Säule 1"
model = "column.model"
start = 2025-01-01T00:00:00Z
specs = { purity = [95, inf] }
readings = { type = "influxdb", url = "http://127.0.0.1:8086", database = "plant", measurement = "r" }

[[outputs]]
type = "webhook"
url = { env = "HOOK" }
"""


def read_config_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "plant.toml").write_bytes(text.encode(encoding))
    return read_config(tmp_path / "plant.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_notepad_encodings_and_crlf_give_the_same_config(tmp_path, encoding):
    assert read_config_text(tmp_path, VALID_CONFIG.replace("\n", "\r\n"), encoding) == read_config_text(
        tmp_path, VALID_CONFIG
    )


@pytest.mark.parametrize("name", ["塔", "精馏塔 1", "स्तंभ", "टंकी", "หอกลั่น", "برج\u200cش"])
def test_a_name_may_be_in_any_script(tmp_path, name):
    assert read_config_text(tmp_path, VALID_CONFIG.replace("Säule 1", name)).get_monitor(name).name == name


def test_a_name_in_a_legacy_encoding_asks_for_utf_8(tmp_path):
    with pytest.raises(InputError, match="save as UTF-8"):
        read_config_text(tmp_path, VALID_CONFIG.replace("Säule 1", "精馏塔").replace("°", ""), "gbk")


def test_paths_are_relative_to_the_config_file(tmp_path):
    config = read_config_text(tmp_path, VALID_CONFIG.replace('store = "state"', ""))
    assert (config.store, config.monitors[0].model) == (tmp_path / "state", tmp_path / "column.model")


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("model =", "modle =", "monitors[1].modle is not a known key. Did you mean model?"),
        ("database", "databse", "monitors[1].readings.databse is not a known key. Did you mean database?"),
        ("[web]", '[web]\nretention = "30d"', "web.retention is in the wrong place. Move it to the top"),
        ('"Säule 1"', "101", "monitors[1].name must be text"),
        ("store", "zzz", "zzz is not a known key. Use one of: backup, log, monitors"),
        ('database = "plant",', "", "monitors[1].readings.database is missing"),
        ('"influxdb"', '"influx"', "readings.type is not known. Use one of: 'file', 'influxdb'"),
        ('type = "influxdb",', "", "monitors[1].readings has no type"),
        ("[[monitors]]", "[monitors]", "double brackets: [[monitors]]"),
        ("start = 2025-01-01T00:00:00Z", "wait = 30", "monitors[1].wait is invalid: '30' is not a length of"),
        (
            'store = "state"',
            'retention = "999999d"',
            "retention is invalid: '999999d' is more than 100 years",
        ),
        (":8086", ":8086?u=a&p=hunter2", "readings.url must end before the ?"),
        ("Säule 1", "\u0301a", "monitors[1].name must be"),
        ("2025-01-01T00:00:00Z", '"01/02/2025"', "monitors[1].start must be a time such as"),
        ("start = 2025-01-01T00:00:00Z", 'adapt = "maybe"', "monitors[1].adapt: the value must be"),
        ("[95, inf]", "[95, 90]", "specs.purity must be [low, high]"),
        ("[95, inf]", "95", "specs.purity must be [low, high]"),
        ('"column.model"', r'"C:\temp\new.model"', "monitors[1].model has a \\"),
        ('"column.model"', r'"C:\Users\column.model"', "single ones for a path"),
        ('"column.model"', "“column.model”", "line 8"),
        ("Säule 1", "a/b", "monitors[1].name must be"),
        ("127.0.0.1:8050", "0.0.0.0:8050", "web is open to other machines"),
        ("[web]", '[web]\nhosts = ["plant.example"]', "web is open to other machines"),
        ("127.0.0.1:8050", "8050", "web.listen must be HOST:PORT"),
        ("http://127", "127", "readings.url must be an address such as http://HOST:PORT"),
        ("http://127", "http://me:hunter2@127", "readings.url holds a password"),
        ("database =", 'token = "hunter2", database =', "readings.token is a secret"),
        ("{ env =", "{ evn =", "outputs[1].url.evn is not a known key. Did you mean env?"),
        ("url = { env", 'monitors = ["other"]\nurl = { env', "names the monitor 'other'"),
        (
            "[[outputs]]",
            '[[outputs]]\ntype = "webhook"\nurl = "http://127.0.0.1"\n[[outputs]]',
            "its own `name`",
        ),
    ],
)
def test_an_invalid_value_raises_one_line_that_names_the_key(tmp_path, old, new, expected_message):
    with pytest.raises(InputError) as caught:
        read_config_text(tmp_path, VALID_CONFIG.replace(old, new))
    assert expected_message in str(caught.value)
    assert "\n" not in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("text", ["", "\0\xff\xfe\x00" * 50, "a = " + "[" * 5000])
def test_empty_binary_or_deeply_nested_input_is_rejected(tmp_path, text):
    with pytest.raises(InputError, match=r"plant\.toml"):
        read_config_text(tmp_path, text, "latin-1")


@pytest.mark.parametrize("text", ["6M", "6m", "1,000d"])
def test_an_ambiguous_retention_is_rejected(site, text):
    site.write_config(top={"retention": text})
    with pytest.raises(InputError, match=r"retention.*could"):
        read_config(site.config)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"type": "file", "path": "data/r.csv", "timezone": "UTC"}, "FileSource r.csv UTC None None []"),
        (
            {"type": "influxdb", "url": "http://127.0.0.1", "database": "d", "measurement": "m"},
            "InfluxSource  []",
        ),
        ({"type": "sql", "url": "sqlite://", "table": "t"}, "SqlSource  []"),
        ({"type": "opcua", "url": "opc.tcp://127.0.0.1", "security": "none"}, "OpcSource  []"),
        ({"type": "mqtt", "url": "mqtt://127.0.0.1", "topic": "#"}, "MqttSource  []"),
        ({"type": "push", "tags": {"b": "y", "a": "x"}}, "PushSource  [('a', 'x'), ('b', 'y')]"),
    ],
)
def test_the_identity_of_a_source_matches_stored_cursors(settings, expected):
    assert TypeAdapter(SourceSettings).validate_python(settings).identity == expected

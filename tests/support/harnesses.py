"""Harnesses that write readings to each type of source, and read what each type of output delivered."""

import json
import re
import time
from urllib.error import HTTPError
from urllib.request import Request

import sqlalchemy as sa
from paho.mqtt import publish
from paho.mqtt.client import CallbackAPIVersion, Client
from support.servers import fetch_url, wait_until
from support.sites import TAGS


def create_unique_name():
    return f"r{time.monotonic_ns()}"


def list_samples(frame):
    return [
        (tag, timestamp, value) for timestamp, row in frame.iterrows() for tag, value in row.dropna().items()
    ]


def to_documents(frame):
    return [{"time": timestamp.isoformat(), **row.dropna()} for timestamp, row in frame.iterrows()]


class FileHarness:
    server = None

    def __init__(self, site):
        self.write, self.settings = site.append_csv, {"type": "file"}
        (site.directory / "readings.csv").unlink(missing_ok=True)


class InfluxHarness:
    def __init__(self, server, narrow=False):
        self.server, self.narrow, self.database = server, narrow, server.create_database()
        self.output = {"type": "influxdb", "url": server.url, "database": self.database}
        self.settings = self.output | {"measurement": "readings"} | ({"tag_key": "point"} if narrow else {})

    def write(self, frame):
        def escape_name(tag):
            return re.sub(r"[ ,=]", r"\\\g<0>", tag)

        line_format = "readings,point={} value={} {}" if self.narrow else "readings {}={} {}"
        lines = [
            line_format.format(escape_name(tag), json.dumps(value), timestamp.value)
            for tag, timestamp, value in list_samples(frame)
        ]
        self.server.write(self.database, lines)

    def query_rows(self, query):
        series_list = self.server.query(self.database, query)
        return [
            dict(zip(series["columns"], row, strict=True))
            for series in series_list
            for row in series["values"]
        ]

    def read_rows(self):
        return self.query_rows("SELECT * FROM softsense")

    def read_events(self):
        return self.query_rows("SELECT * FROM softsense_events")


class SqlHarness:
    def __init__(self, server, narrow=False, url=None, time_type=None):
        self.server, self.narrow, url = server, narrow, url or server.url
        self.engine = sa.create_engine(url, poolclass=sa.NullPool)
        columns = {"tag": sa.Text, "value": sa.Double} if narrow else dict.fromkeys(TAGS, sa.Double)
        columns["time"] = time_type or sa.DateTime(timezone=True)
        self.table = sa.Table(
            create_unique_name(), sa.MetaData(), *(sa.Column(*column) for column in columns.items())
        )
        self.table.create(self.engine)
        self.settings = {"type": "sql", "url": url, "table": self.table.name}
        self.settings |= {"tag_column": "tag"} if narrow else {}

    def write(self, frame, convert_time=lambda timestamp: timestamp.to_pydatetime()):
        if self.narrow:
            rows = [(tag, value, convert_time(timestamp)) for tag, timestamp, value in list_samples(frame)]
        else:
            rows = [(*row, convert_time(timestamp)) for timestamp, row in frame.iterrows()]
        # By position, since SQLAlchemy cannot name a parameter after every one of these columns.
        placeholders = ", ".join(["?" if self.engine.name == "sqlite" else "%s"] * len(rows[0]))
        with self.engine.begin() as connection:
            connection.exec_driver_sql(f"INSERT INTO {self.table.name} VALUES ({placeholders})", rows)


class MqttHarness:
    def __init__(self, server):
        self.server, self.topic = server, create_unique_name()
        self.settings = {"type": "mqtt", "url": server.url, "topic": f"{self.topic}/#"}
        self.output = self.settings | {"topic": self.topic}

    def write(self, frame):
        self.publish_messages([("column", json.dumps(document)) for document in to_documents(frame)])

    def publish_messages(self, messages, retain=False):
        messages = [(f"{self.topic}/{topic}", payload, 1, retain) for topic, payload in messages]
        publish.multiple(messages, "127.0.0.1", self.server.port)

    def __enter__(self):
        self.received_messages, subscribed = [], []
        self.client = client = Client(CallbackAPIVersion.VERSION2, self.topic, clean_session=False)
        client.on_connect = lambda *_: client.subscribe(f"{self.topic}/#", 1)
        client.on_subscribe = lambda *_: subscribed.append(True)
        client.on_message = lambda _client, _data, message: self.received_messages.append(message)
        client.reconnect_delay_set(1, 1)
        client.connect("127.0.0.1", self.server.port)
        client.loop_start()
        wait_until(lambda: subscribed)
        return self

    def __exit__(self, *_):
        self.client.disconnect()
        self.client.loop_stop()

    def read_rows(self):
        rows = [
            json.loads(message.payload)
            for message in self.received_messages
            if message.topic.endswith("/results")
        ]
        return list({(row["monitor"], row["time"]): row for row in rows}.values())

    def read_events(self):
        events = [
            json.loads(message.payload)
            for message in self.received_messages
            if message.topic.endswith("/events")
        ]
        return list({event["key"]: event for event in events}.values())


class OpcHarness:
    def __init__(self, server):
        self.server, self.settings = server, {"type": "opcua", "url": server.url, "security": "none"}

    def write(self, frame):
        self.server.write(
            [(tag, timestamp.to_pydatetime(), value, "Good") for tag, timestamp, value in list_samples(frame)]
        )


class NodeOpcHarness(OpcHarness):
    """Tests share the server, so each has nodes with its own prefix."""

    def __init__(self, server, tags=TAGS):
        super().__init__(server)
        self.prefix = f"{create_unique_name()}."
        self.settings["node"] = f"ns=2;s={self.prefix}{{tag}}"
        server.execute_command("addNodes", self.prefix, [self.prefix + tag for tag in tags])

    def write(self, frame):
        samples = [
            (self.prefix + tag, timestamp.isoformat(), value, "Good")
            for tag, timestamp, value in list_samples(frame)
        ]
        self.server.execute_command("write", samples)

    def read_value(self, tag):
        return self.server.execute_command("read", self.prefix + tag)

    def configure_history(self, tag, **options):
        self.server.execute_command("configureHistory", self.prefix + tag, options)


class PushHarness:
    server = None

    def __init__(self, site):
        self.site, self.settings = site, {"type": "push"}

    def write(self, frame):
        status, response_body = self.post(to_documents(frame))
        assert status == 200, response_body
        return response_body

    def post(self, body, path="column/readings", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        try:
            response = fetch_url(Request(f"{self.site.url}/api/monitors/{path}", body, headers))
        except HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)


class WebhookHarness:
    read_rows = None

    def __init__(self, server):
        self.server, self.output = server, {"type": "webhook", "url": f"{server.url}/hook"}

    def read_events(self):
        return list({event["key"]: event for event in map(json.loads, self.server.accepted_bodies)}.values())


class MailHarness:
    read_rows = None

    def __init__(self, server):
        self.server, self.output = (
            server,
            {"type": "apprise", "url": server.url, "priority": "low", "burst": 50},
        )

    def read_texts(self):
        return [message.get_body(["plain"]).get_content() for message in self.server.messages]

    def read_events(self):
        lines = [line for text in self.read_texts() for line in text.splitlines()]
        matches = [
            re.match(r".* UTC \S+ (?P<id>\S+) (?P<change>\w+): (?P<message>.*)", line) for line in lines
        ]
        return [match.groupdict() for match in matches if match]

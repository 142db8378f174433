"""Real servers on loopback, which tests can kill and start again."""

import asyncio
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from threading import Thread
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
lazy from aiosmtpd.controller import Controller
lazy from asyncua import Server, ua
lazy from asyncua.server.history import HistoryDict

fetch_url = build_opener(ProxyHandler({})).open
# Generous, since only a failing test waits this long.
TIMEOUT_SECONDS = int(os.environ.get("SOFTSENSE_TEST_TIMEOUT_SECONDS", 60))
_port_offsets = count(random.SystemRandom().randrange(1000))


def wait_until(predicate, timeout_seconds=TIMEOUT_SECONDS):
    """Return the first true result of `predicate`. An OSError counts as false."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            if result := predicate():
                return result
            failure = f"predicate was still false after {timeout_seconds} s"
        except OSError as error:
            failure = error
        assert time.monotonic() < deadline, failure
        time.sleep(0.05)


def find_free_port():
    """Return a port below the ephemeral range, so that it stays free while its server is down.

    Ports are assigned round robin, so that none is returned twice before its server has started.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 20
    while True:
        port = 12000 + 1000 * worker + next(_port_offsets) % 1000
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def find_executable(name):
    directories = [os.environ["PATH"], "/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    if path := shutil.which(name, path=os.pathsep.join(directories)):
        return path
    return skip_missing_dependency(name)


def skip_missing_dependency(name):
    stop_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return stop_test(f"{name} is not installed; .ci/install installs it on Debian")


def create_certificate(stem, name="IP:127.0.0.1"):
    """Return the paths of a new self-signed certificate and its key. `name` is its SAN."""
    certificate, key = f"{stem}.pem", f"{stem}-key.pem"
    arguments = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=softsense -addext subjectAltName={name}"
    subprocess.run(
        [find_executable("openssl"), *arguments.split(), "-keyout", key, "-out", certificate], check=True
    )
    return certificate, key


class ServerProcess:
    """A server in a subprocess, with its own temporary directory and port."""

    user = None

    def __init__(self):
        self.directory, self.port = Path(tempfile.mkdtemp(prefix="softsense-test-")), find_free_port()
        self.process = None

    def __enter__(self):
        try:
            self.command = self.configure()
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def configure(self):
        """Write the server's files to `directory`, and return its command line."""
        raise NotImplementedError

    def start(self):
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                self.command,
                cwd=self.directory,
                stdout=log,
                stderr=log,
                start_new_session=True,
                user=self.user,
            )
        try:
            wait_until(lambda: self.process.poll() is not None or self.is_ready())
            assert self.process.poll() is None, f"the server exited with code {self.process.returncode}"
        except AssertionError as error:
            error.add_note((self.directory / "log").read_text()[-2000:])
            raise
        return self

    def kill(self, signal_number=signal.SIGKILL):
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, signal_number)
            self.process.wait()

    def is_ready(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        return True


class InfluxDbServer(ServerProcess):
    def __init__(self, http_options=""):
        super().__init__()
        self.url, self.http_options = f"http://127.0.0.1:{self.port}", http_options

    def configure(self):
        (self.directory / "conf").write_text(
            f"reporting-enabled = false\nreporting-disabled = true\n"
            f'bind-address = "127.0.0.1:{find_free_port()}"\n'
            '[meta]\ndir = "meta"\n[data]\ndir = "data"\nwal-dir = "wal"\n[monitor]\nstore-enabled = false\n'
            f'[http]\nbind-address = "127.0.0.1:{self.port}"\nlog-enabled = false\n{self.http_options}'
        )
        return [find_executable("influxd"), "-config", "conf"]

    def is_ready(self):
        return fetch_url(f"{self.url}/ping").status == 204

    def create_database(self):
        name = f"plant{time.monotonic_ns()}"
        self.query("", f"CREATE DATABASE {name}")
        return name

    def query(self, database, query, **credentials):
        form = urlencode({"db": database, "q": query, "epoch": "ns"}).encode()
        (result,) = json.load(fetch_url(f"{self.url}/query?{urlencode(credentials)}", form))["results"]
        assert "error" not in result, result
        return result.get("series", [])

    def write(self, database, lines):
        assert fetch_url(f"{self.url}/write?db={database}", "\n".join(lines).encode()).status == 204


class MosquittoServer(ServerProcess):
    def __init__(self, options="allow_anonymous true"):
        super().__init__()
        self.url, self.options = f"mqtt://127.0.0.1:{self.port}", options

    def configure(self):
        (self.directory / "conf").write_text(
            f"listener {self.port} 127.0.0.1\nuser root\npersistence true\n"
            f"persistence_location {self.directory}/\n"
            f"max_queued_messages 0\nset_tcp_nodelay true\n{self.options}\n"
        )
        return [find_executable("mosquitto"), "-c", "conf"]

    def kill(self, signal_number=signal.SIGTERM):
        super().kill(signal_number)  # at SIGKILL Mosquitto itself loses what it has queued


class PostgresServer(ServerProcess):
    def configure(self):
        initdb = find_executable("initdb")
        if os.geteuid() == 0:
            self.user = "postgres"
            shutil.chown(self.directory, self.user)
        arguments = [initdb, "-D", "data", "-U", "plant", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(arguments, cwd=self.directory, user=self.user, check=True, capture_output=True)
        self.url = f"postgresql+psycopg://plant@127.0.0.1:{self.port}/postgres"
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        return [find_executable("postgres"), *options]

    def is_ready(self):
        probe = [find_executable("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(self.port), "-U", "plant"]
        return subprocess.run(probe, check=False).returncode == 0

    def kill(self, signal_number=signal.SIGQUIT):
        super().kill(signal_number)  # immediate shutdown: like a crash, but it stops the child processes


class PrometheusServer(ServerProcess):
    def __init__(self, target):
        super().__init__()
        self.target = target

    def configure(self):
        job = {
            "job_name": "softsense",
            "scrape_interval": "1s",
            "static_configs": [{"targets": [self.target]}],
        }
        (self.directory / "conf").write_text(json.dumps({"scrape_configs": [job]}))
        return [
            find_executable("prometheus"),
            "--config.file=conf",
            "--storage.tsdb.path=data",
            f"--web.listen-address=127.0.0.1:{self.port}",
        ]

    def query(self, query):
        reply = fetch_url(f"http://127.0.0.1:{self.port}/api/v1/query?{urlencode({'query': query})}")
        return json.load(reply)["data"]["result"]


class AsyncuaServer:
    """asyncua's server, in a thread. Its values and history survive a restart."""

    def __init__(self, nodes, history=True, identity=None):
        self.nodes, self.identity = nodes, identity
        self.url = f"opc.tcp://127.0.0.1:{find_free_port()}/"
        self.history, self.values = HistoryDict() if history else None, {}
        self.loop, self.server = asyncio.new_event_loop(), None
        Thread(target=self.loop.run_forever, daemon=True).start()

    def __enter__(self):
        self.run_coroutine(self._build_server())
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self.loop.call_soon_threadsafe(self.loop.stop)

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(TIMEOUT_SECONDS)

    def start(self):
        self.run_coroutine(self.server.start())
        self.is_running = True
        return self

    def kill(self):
        if self.is_running:
            self.run_coroutine(self.server.stop())
        self.is_running = False

    async def _build_server(self):
        self.server = server = Server()
        if self.history:
            server.iserver.history_manager.set_storage(self.history)
        await server.init()
        server.set_endpoint(self.url)
        server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
        if self.identity:
            server.set_security_policy([ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt])
            await server.load_certificate(self.identity[0])
            await server.load_private_key(self.identity[1])
        await server.register_namespace("urn:plant")
        for name, initial_value in self.nodes.items():
            node = await server.nodes.objects.add_variable_with_id(
                ua.NodeId(name, 2), ua.QualifiedName(name, 2), ua.Variant.from_python(initial_value)
            )
            await node.set_writable(not name.startswith("locked"))
            if self.history:
                await node.write_attribute(ua.AttributeIds.Historizing, ua.DataValue.from_python(True))
                await self.history.new_historized_node(node.nodeid, None)

    def write(self, samples):
        """Write `samples` of (node name, timestamp, value, status name)."""

        async def write_samples():
            for name, timestamp, value, status in samples:
                code = ua.StatusCode(getattr(ua.StatusCodes, status))
                data = ua.DataValue(ua.Variant.from_python(value), code, SourceTimestamp=timestamp)
                await self.server.write_attribute_value(ua.NodeId(name, 2), data)
                if self.history:
                    await self.history.save_node_value(ua.NodeId(name, 2), data)

        self.run_coroutine(write_samples())

    def read(self, name):
        return self.server.read_attribute_value(ua.NodeId(name, 2)).Value.Value


class NodeOpcServer(ServerProcess):
    """node-opcua's server, which shares no code with asyncua. Its values and history survive a restart."""

    def __init__(self):
        super().__init__()
        self.url, self.control_port = f"opc.tcp://127.0.0.1:{self.port}", find_free_port()

    def configure(self):
        package_directory = Path(__file__).with_name("node_opcua")
        if not (package_directory / "node_modules" / "node-opcua").is_dir():
            skip_missing_dependency("node-opcua")
        return [
            find_executable("node"),
            package_directory / "server.js",
            str(self.port),
            str(self.control_port),
        ]

    def is_ready(self):
        return self.execute_command("countSessions") is not None

    def execute_command(self, *command):
        """Run one of the `commands` of server.js, given as its name and arguments."""
        with fetch_url(
            f"http://127.0.0.1:{self.control_port}", json.dumps(command).encode(), TIMEOUT_SECONDS
        ) as reply:
            return json.load(reply)


class HttpReceiver:
    """An HTTP server that records accepted POSTs. `handle_request` returns (status, headers, body)."""

    def __init__(self, handle_request=lambda path, body: (204, {}, b"")):
        self.handle_request, self.port = handle_request, find_free_port()
        self.accepted_bodies, self.headers = [], []
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, headers, reply = receiver.handle_request(self.path, body)
                if status < 300:
                    receiver.accepted_bodies.append(body)
                    receiver.headers.append(self.headers)
                self.send_response(status)
                for header in (headers | {"Content-Length": len(reply)}).items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        Thread(target=self.server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def kill(self):
        self.server.shutdown()
        self.server.server_close()


class MailServer:
    """An SMTP server that records each message."""

    def __init__(self):
        self.port, self.messages = find_free_port(), []
        self.url = (
            f"mailto://127.0.0.1:{self.port}?from=plant@example.org&to=shift@example.org&smtp=127.0.0.1"
        )

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.controller = Controller(
            self, "127.0.0.1", self.port, server_hostname="localhost", ready_timeout=TIMEOUT_SECONDS
        )
        self.controller.start()
        return self

    def kill(self):
        self.controller.stop()

    async def handle_DATA(self, server, session, envelope):
        self.messages.append(message_from_bytes(envelope.content, policy=policy.default))
        return "250 OK"

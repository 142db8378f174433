"""A Dask scheduler and its workers, each a real process, all on loopback."""

import sys
from contextlib import ExitStack, contextmanager

from distributed import Client, Security
from support.servers import ServerProcess, wait_until

# By default, Dask serves HTTP on every interface.
LOOPBACK_FLAGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
DASK_COMMAND = [sys.executable, "-m", "dask"]


class Scheduler(ServerProcess):
    def __init__(self, tls=None):
        """`tls` is the paths of a self-signed certificate and its key."""
        super().__init__()
        self.address = f"{'tls' if tls else 'tcp'}://127.0.0.1:{self.port}"
        self.flags, self.security = [], None
        if tls:
            self.flags = ["--tls-ca-file", tls[0], "--tls-cert", tls[0], "--tls-key", tls[1]]
            self.security = Security(tls_ca_file=tls[0], tls_client_cert=tls[0], tls_client_key=tls[1])

    def configure(self):
        return [*DASK_COMMAND, "scheduler", *LOOPBACK_FLAGS, "--port", str(self.port), *self.flags]

    def connect_client(self):
        return Client(self.address, security=self.security, set_as_default=False)


class Worker(ServerProcess):
    def __init__(self, scheduler):
        super().__init__()
        self.scheduler = scheduler
        self.address = f"{scheduler.address[:3]}://127.0.0.1:{self.port}"

    def configure(self):
        flags = ["--no-nanny", "--nthreads", "1", "--worker-port", str(self.port), "--local-directory", "."]
        flags += ["--preload", "softsense.monitor.training.trainer"]
        return [
            *DASK_COMMAND,
            "worker",
            self.scheduler.address,
            *LOOPBACK_FLAGS,
            *flags,
            *self.scheduler.flags,
        ]

    def is_ready(self):
        return True  # start_cluster waits for all workers at once


@contextmanager
def start_cluster(worker_count, tls=None):
    with ExitStack() as stack:
        scheduler = stack.enter_context(Scheduler(tls))
        workers = [stack.enter_context(Worker(scheduler)) for _ in range(worker_count)]
        with scheduler.connect_client() as client:
            wait_until(lambda: len(client.nthreads()) == worker_count)
        yield scheduler, workers

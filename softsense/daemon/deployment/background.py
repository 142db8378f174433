"""Retrains in a subprocess, so that neither its CPU time nor its memory can delay the monitors."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import PIPE, Popen
from threading import Lock, Thread

from softsense.config import PlantConfig
from softsense.daemon.deployment.promotion import SCHEDULER_USER
from softsense.daemon.inbox import write_request
from softsense.daemon.store.reader import StoreReader
from softsense.daemon.store.records import ModelChange, RetrainingPeriod, UserRequest
from softsense.errors import InputError
from softsense.monitor.persistence import from_bytes, to_bytes
from softsense.utils.blas_threads import limit_native_threads
from softsense.utils.serialization import pack_value, unpack_value
from softsense.utils.timestamps import MIN_TIMESTAMP
lazy from softsense.daemon.deployment.retraining import retrain_model


class BackgroundTrainer:
    """Trains one candidate at a time, and submits it as a `retrain` request."""

    def __init__(self, plant: PlantConfig, submit_request: Callable[[UserRequest], Future[str]]) -> None:
        self._plant, self._submit_request, self._training_lock = plant, submit_request, Lock()
        self._process: Popen[bytes] | None = None
        self._is_stopped = False
        self.request: UserRequest | None = None  # of the training in progress

    def start(self, monitor: str, user: str, period: RetrainingPeriod, comment: str = "") -> None:
        if not self._training_lock.acquire(blocking=False):
            raise InputError("A model is being trained now. Try again when it is done.")
        self.request = request = UserRequest(monitor, user, change=ModelChange("retrain", comment=comment))
        Thread(target=self._train_candidate, args=[request, period], daemon=True).start()

    def start_if_due(self, caught_up: list[str]) -> None:
        """Retrain one of `caught_up` whose rows span `retrain.every` and whose last retraining is older."""
        with StoreReader(self._plant.store) as reader:
            for name in caught_up:
                schedule, end_time = self._plant.get_monitor(name).retrain, reader.get_end_offset(name).time
                if (
                    not schedule.every
                    or end_time == MIN_TIMESTAMP
                    or end_time - reader.get_start_time(name) < schedule.every
                    or self.request
                ):
                    continue
                candidate = reader.get_standby_model(name, "candidate")
                recent_requests = reader.list_requests(name, time.time_ns() - schedule.every)
                has_retrained = any(
                    request.change and request.change.verb == "retrain" for request, _ in recent_requests
                )
                if not has_retrained and (candidate is None or candidate.user == SCHEDULER_USER):
                    self.start(name, SCHEDULER_USER, RetrainingPeriod(schedule.history))

    def stop(self) -> None:
        self._is_stopped = True
        if (request := self.request) and request.change:  # the next start records the failed request
            change = replace(
                request.change, failure="The daemon stopped before training ended. Retrain again."
            )
            with suppress(OSError):
                write_request(self._plant.store, replace(request, change=change))
        if self._process:
            self._process.kill()

    def _train_candidate(self, request: UserRequest, period: RetrainingPeriod) -> None:
        assert request.change
        try:
            model_file, failure = self._run_subprocess(request.monitor, period)
            if not self._is_stopped:
                version = from_bytes(model_file).version if model_file else ""
                change = replace(request.change, version=version, file=model_file, failure=failure)
                wait([self._submit_request(replace(request, change=change))])
        finally:
            self.request = None
            self._training_lock.release()

    def _run_subprocess(self, monitor: str, period: RetrainingPeriod) -> tuple[bytes, str]:
        """Return the model file and "", or b"" and an error message."""
        command = [sys.executable, "-P", "-X", "utf8", "-m", __name__, str(self._plant.store), monitor]
        try:
            with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as self._process:
                model_file, stderr = self._process.communicate(pack_value(period))
        except OSError as error:
            return b"", f"The trainer cannot be started: {error.strerror}. Use `softsense retrain`."
        if not self._process.returncode:
            return model_file, ""
        killed_message = "The trainer was killed, perhaps for lack of memory. Give a shorter history."
        return b"", (stderr.decode(errors="replace").strip().splitlines() or [killed_message])[-1]


def _main(store_directory: str, monitor: str) -> None:
    try:
        with StoreReader(Path(store_directory)) as reader, limit_native_threads():
            model, *_ = retrain_model(
                reader, monitor, unpack_value(RetrainingPeriod, sys.stdin.buffer.read())
            )
    except InputError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(to_bytes(model))


if __name__ == "__main__":
    _main(*sys.argv[1:])

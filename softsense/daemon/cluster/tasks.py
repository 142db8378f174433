"""The tasks that run on Dask workers. It is safe to run a task twice, or to lose it.

A model and its snapshot are thousands of times as large as a row. So a worker caches the engine after each
job, and the next job carries only that job's id. On a cache miss, the worker returns no result.
"""

import time
from dataclasses import dataclass, field
from uuid import uuid4

from softsense.monitor.alarms.manager import ManagedAlarm
from softsense.monitor.engine import Monitor
from softsense.monitor.options import TrainingOptions
from softsense.monitor.persistence import from_bytes, to_bytes
from softsense.records import LabResult, Readings, Results, Rows
lazy from softsense.monitor.training.trainer import fit_model

ENGINE_CACHE_SECONDS = 3600  # a worker evicts an engine that has had no job for this long


@dataclass(frozen=True)
class PackedEngine:
    model: bytes
    snapshot: bytes
    adapt: bool
    specs: dict[str, tuple[float, float]]


@dataclass(frozen=True)
class ScoringJob:
    """One monitor's next blocks of rows, each with its lab results."""

    monitor: str  # the checkpoint's id, which is unique across daemons
    engine: PackedEngine | str  # or the id of the job after which the worker cached it
    steps: list[tuple[Rows, list[LabResult]]]
    needs_snapshot: bool
    id: str = field(default_factory=lambda: uuid4().hex)


@dataclass(frozen=True)
class ScoringResult:
    results: list[Results]  # of each block
    alarms: list[ManagedAlarm]
    snapshot: bytes | None


@dataclass(frozen=True)
class _CachedEngine:
    job_id: str
    engine: Monitor
    expiry_time: float


_engine_cache: dict[str, _CachedEngine] = {}  # by monitor


def score_shard(jobs: list[ScoringJob]) -> list[ScoringResult | None]:
    """Return each job's result, or None. The daemon repeats such a job locally, and so gets any exception."""
    now = time.monotonic()
    for monitor, cached in _engine_cache.copy().items():
        if cached.expiry_time < now:
            _engine_cache.pop(monitor, None)
    return list(map(_run_job, jobs))


def _run_job(job: ScoringJob) -> ScoringResult | None:
    cached = _engine_cache.pop(job.monitor, None)  # so that no two jobs ever have the same engine
    try:
        if isinstance(job_engine := job.engine, PackedEngine):
            engine = Monitor(
                from_bytes(job_engine.model),
                adapt=job_engine.adapt,
                specs=job_engine.specs,
                state=job_engine.snapshot,
            )
        elif cached and cached.job_id == job_engine:
            engine = cached.engine
        else:
            return None
        results = [engine.step(*step) for step in job.steps]
    except Exception:
        return None
    scoring_result = ScoringResult(results, engine.alarms, engine.snapshot() if job.needs_snapshot else None)
    _engine_cache[job.monitor] = _CachedEngine(job.id, engine, time.monotonic() + ENGINE_CACHE_SECONDS)
    return scoring_result


def train_model(runs: list[Readings], labs: list[LabResult], options: TrainingOptions) -> bytes:
    """Return the bytes of the model file."""
    return to_bytes(fit_model(runs, labs, options))

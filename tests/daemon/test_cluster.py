"""Scoring and training on a Dask cluster, with lost, frozen and mismatched workers."""

import os
import signal
import sys
from contextlib import closing
from threading import Event, Timer

import distributed
import pandas as pd
import pytest
from support.clusters import Worker, start_cluster
from support.harnesses import InfluxHarness
from support.plants import create_lab_table
from support.servers import TIMEOUT_SECONDS, create_certificate, find_free_port, wait_until
from support.sites import DaemonFixture, make_live_data

from softsense import Monitor, load
from softsense.config import read_config
from softsense.connectors.base import PollResult
from softsense.daemon.cluster import connection
from softsense.daemon.cluster.tasks import PackedEngine, score_shard
from softsense.daemon.ingest.pipeline import ReceivedPoll
from softsense.daemon.ingest.runner import MonitorRunner
from softsense.daemon.store.records import ModelChange, UserRequest
from softsense.daemon.store.writer import StoreWriter
from softsense.errors import MonitorStoppedError, RetryableError
from softsense.records import Action
from softsense.tables.frames import convert_labs_frame, convert_readings_frame

MONITOR_NAMES = [f"unit {index}" for index in range(10)]


def write_fleet_config(site, scheduler=None, **settings):
    template = (
        site.make_monitor_settings(
            name="{asset}", assets=MONITOR_NAMES, labs={"type": "file", "path": "labs.csv"}
        )
        | settings
    )
    site.write_config(top={"monitors": [template]} | ({"scheduler": scheduler} if scheduler else {}))


def send_signal(workers, signal_number):
    for worker in workers:
        worker.process.send_signal(signal_number)


def wait_for_shards(daemon):
    wait_until(lambda: all(shard.completed.is_set() for shard in daemon.dispatcher._shards))


@pytest.fixture(scope="module")
def tls_scheduler(tmp_path_factory):
    """The `scheduler` setting of a cluster with TLS."""
    certificate, key = create_certificate(tmp_path_factory.mktemp("tls") / "dask")
    with start_cluster(1, (certificate, key)) as (scheduler, _):
        files = {"ca": certificate, "certificate": certificate, "key": key}
        yield {"address": scheduler.address, "timeout": "5min"} | files  # the worker may have to compile


def test_losing_workers_and_the_scheduler_changes_no_result_and_no_alarm(site, tmp_path_factory, model):
    readings, quality = make_live_data(700)
    for first in range(70, 700, 100):  # an alarm is active during every loss
        readings.iloc[first : first + 50, first // 100 % 6] += 6
    local = DaemonFixture(tmp_path_factory.mktemp("local"), model)
    for fixture in site, local:
        fixture.append_csv(create_lab_table(quality), "labs.csv")
    chunk_starts = iter(range(0, 700, 100))

    def append_chunk():
        site.append_csv(readings[(first := next(chunk_starts)) : first + 100])
        return first + 100

    def count_remote_rows(rows=None):
        """Wait for the chunk that ends at `rows`, or a new one. Return its count of remotely scored rows."""
        rows = rows or append_chunk()
        wait_until(
            lambda: all(health.counts.get("rows") == rows for health in daemon.health.monitors.values())
        )
        remote_counts.append(
            sum(health.counts.get("remote", 0) for health in daemon.health.monitors.values())
        )
        return remote_counts[-1] - remote_counts[-2]

    def get_live_workers():
        return daemon.dispatcher.cluster.workers

    def freeze_during_task(worker):
        send_signal([worker], signal.SIGSTOP)
        rows = append_chunk()
        wait_until(lambda: client.processing()[worker.address] or worker.address not in get_live_workers())
        return rows

    with start_cluster(3) as (scheduler, workers), scheduler.connect_client() as client:
        write_fleet_config(site, {"address": scheduler.address, "timeout": "8s"})
        site.append_csv(readings[:0])
        with site.run_in_thread() as daemon:
            remote_counts = [0]
            count_remote_rows()

            rows = freeze_during_task(workers[0])
            workers[0].kill()
            count_remote_rows(rows)

            wait_until(lambda: len(get_live_workers()) == 2)
            count_remote_rows(freeze_during_task(workers[1]))
            wait_until(lambda: list(get_live_workers()) == [workers[2].address])
            workers[1].process.send_signal(signal.SIGCONT)  # its late result must be ignored
            wait_until(lambda: len(get_live_workers()) == 2)
            wait_for_shards(daemon)
            assert count_remote_rows() == 1000
            assert not daemon.health.error_messages

            send_signal(workers[1:], signal.SIGSTOP)
            rows = freeze_during_task(workers[2])
            client.close()
            scheduler.kill()
            assert count_remote_rows(rows) == 0
            assert count_remote_rows() == 0
            wait_until(
                lambda: [message.split(":")[0] for message in daemon.health.error_messages] == ["scheduler"]
            )

            with Worker(scheduler.start()):
                wait_until(lambda: get_live_workers() and not daemon.health.error_messages)
                assert count_remote_rows() == 1000

    write_fleet_config(local)
    local.append_csv(readings[:0])
    with local.run_in_thread():
        for first in range(0, 700, 100):
            local.append_csv(readings[first : first + 100])
            for name in MONITOR_NAMES:
                local.wait_for_rows(first + 100, name)
    for name in MONITOR_NAMES:
        pd.testing.assert_frame_equal(site.read_results(name), local.read_results(name), rtol=1e-9)
        assert site.list_events(name) == local.list_events(name)
        raised = [event.id for event in site.list_events(name, change="raised")]
        assert len(set(raised)) == len(raised) >= 5


def test_a_backlog_is_scored_over_tls_with_its_lab_results(site, tls_scheduler, influx):
    readings, quality = make_live_data(5000, fault=slice(4000, 4100))
    harness = InfluxHarness(influx)
    harness.write(readings)
    site.append_csv(create_lab_table(quality, 100), "labs.csv")
    labs = {"type": "file", "path": "labs.csv"}
    site.write_config(
        readings=harness.settings, labs=labs, start=readings.index[0], top={"scheduler": tls_scheduler}
    )
    with site.run_in_thread() as daemon:
        site.wait_for_rows(5000)
        wait_until(lambda: daemon.health.monitors["column"].counts.get("remote") == 5000)
    site.assert_as_replayed(readings, create_lab_table(quality, 100))


@pytest.fixture
def runner(site):
    plant = read_config(site.config)
    with StoreWriter(plant.store) as store:
        runner = MonitorRunner(plant.monitors[0], store)
        runner.open_from_config()
        yield runner


def prepare_remote_poll(runner, readings, labs=()):
    poll = ReceivedPoll(PollResult(convert_readings_frame(readings), list(labs)))
    return runner.prepare_remote_poll(poll, runner.generation, is_engine_cached=runner.is_on_worker)


def test_an_engine_is_sent_once_and_again_only_if_the_worker_has_lost_it(site, runner):
    readings, quality = make_live_data(300, fault=slice(50, 220))
    labs, engine_sent_at, remote_counts = convert_labs_frame(create_lab_table(quality)), [], []
    for first in range(0, 300, 30):
        pending, job = prepare_remote_poll(runner, readings[first : first + 30], labs)
        if first == 120:
            score_shard([job])  # a task may run twice, and only its second answer arrive
        (pending.worker_result,) = score_shard([job])
        runner.store_remote_poll(pending)
        if first == 180:
            alarm = runner.alarms[0].id
            assert not runner.execute_request(
                UserRequest("column", "me", Action("comment", "me", alarm, comment="x"))
            )
        engine_sent_at += [first] * isinstance(job.engine, PackedEngine)
        remote_counts.append(pending.counts["remote"])
    assert engine_sent_at == [0, 150, 210]
    assert remote_counts == [30] * 4 + [0] + [30] * 5
    site.assert_as_replayed(readings, create_lab_table(quality))


def test_an_action_does_not_wait_for_a_worker_or_overtake_its_rows(site, runner):
    readings = make_live_data(200, fault=slice(50, None))[0]
    runner.process_poll(ReceivedPoll(PollResult(convert_readings_frame(readings[:100]))), runner.generation)
    (pending, job), alarm = prepare_remote_poll(runner, readings[100:]), runner.alarms[0].id
    assert not runner.execute_request(UserRequest("column", "me", Action("acknowledge", "me", alarm)))
    (pending.worker_result,) = score_shard([job])
    runner.store_remote_poll(pending)
    assert (pending.counts["rows"], pending.counts["remote"]) == (100, 0)
    assert {managed.id: managed.state for managed in runner.alarms}[alarm] == "acknowledged"
    assert site.list_events(change="acknowledged")[0].time > readings.index[-1].value
    assert site.read_results().index.equals(readings.index)


def test_rows_that_a_promotion_flushes_count_as_stored(site, runner, other_model):
    """Else their source would not be acknowledged, and would send them again."""
    readings = make_live_data(60)[0]
    runner.process_poll(ReceivedPoll(PollResult(convert_readings_frame(readings[:30]))), runner.generation)
    assert not runner.execute_request(
        UserRequest("column", "me", change=ModelChange("propose", file=other_model.read_bytes()))
    )
    (pending, _), generation = prepare_remote_poll(runner, readings[30:]), runner.generation
    assert not runner.execute_request(UserRequest("column", "me", change=ModelChange("promote")))
    assert runner.generation != generation
    runner.store_remote_poll(pending)
    assert site.read_results().index.equals(readings.index)


def test_rows_that_fail_when_an_action_flushes_them_do_not_count_as_stored(site, runner, monkeypatch):
    pending, _ = prepare_remote_poll(runner, make_live_data(30)[0])
    monkeypatch.setattr(Monitor, "step", lambda *_: 1 / 0)
    with pytest.raises(MonitorStoppedError):
        runner.execute_request(UserRequest("column", "me", Action("accept", "me")))
    runner.open_from_config()
    with pytest.raises(MonitorStoppedError):
        runner.store_remote_poll(pending)
    assert site.read_results().empty


def test_a_slow_worker_is_no_error_and_gets_work_again_once_it_has_answered(site, tls_scheduler, monkeypatch):
    readings = make_live_data(60)[0]
    compiled = Event()
    run_on_worker = connection.ClusterConnection.run_on_worker
    monkeypatch.setattr(
        connection.ClusterConnection,
        "run_on_worker",
        lambda *args, **kwargs: compiled.wait() and run_on_worker(*args, **kwargs),
    )
    site.write_config(top={"scheduler": tls_scheduler})
    site.append_csv(readings[:0])
    with site.run_in_thread() as daemon:
        monitor_health = daemon.health.monitors["column"]
        with monkeypatch.context() as patch:
            patch.setattr(daemon.dispatcher, "_shard_timeout_seconds", 0.01)
            for rows in 20, 40:
                site.append_csv(readings[rows - 20 : rows])
                site.wait_for_rows(rows)
        assert not daemon.health.error_messages
        compiled.set()
        wait_for_shards(daemon)
        site.append_csv(readings[40:])
        wait_until(lambda: monitor_health.counts["rows"] == 60)
        assert monitor_health.counts["remote"] == 20
    site.assert_as_replayed(readings)


def test_check_tries_the_cluster_and_another_authority_is_refused(site, tls_scheduler, command, tmp_path):
    site.append_csv(make_live_data(5)[0])
    site.write_config(top={"scheduler": tls_scheduler})
    assert "ok    scheduler" in command("check", site.config)[1]
    other, key = create_certificate(tmp_path / "other")
    for untrusted_files in {"ca": other}, {"certificate": other, "key": key}:
        site.write_config(top={"scheduler": tls_scheduler | untrusted_files | {"timeout": "1s"}})
        assert "FAULT scheduler: Cannot reach" in command("check", site.config)[1]


def test_check_does_not_wait_for_a_busy_worker(site, tls_scheduler, command):
    site.append_csv(make_live_data(5)[0])
    site.write_config(top={"scheduler": tls_scheduler})
    with closing(connection.ClusterConnection(read_config(site.config).scheduler)) as other:
        other.open()
        begun, end = (distributed.Event(name, other._client) for name in ("begun", "end"))
        training = other._client.submit(lambda: (begun.set(), end.wait(TIMEOUT_SECONDS)))
        assert begun.wait(TIMEOUT_SECONDS)
        assert "ok    scheduler" in command("check", site.config)[1]
        end.set()
        assert training.result()[1]


def test_a_worker_with_other_code_does_no_work(site, tls_scheduler):
    site.write_config(top={"scheduler": tls_scheduler})
    with closing(connection.ClusterConnection(read_config(site.config).scheduler)) as cluster:
        cluster.open()
        cluster._source_hash = "another"
        with pytest.raises(RetryableError, match="another version of softsense"):
            cluster.run_task(int)
        with pytest.raises(RetryableError, match="another version of softsense"):
            cluster.check_workers()


def test_a_task_waits_for_workers_that_are_all_silent_for_a_moment(site, tls_scheduler):
    site.write_config(top={"scheduler": tls_scheduler})
    with closing(connection.ClusterConnection(read_config(site.config).scheduler)) as cluster:
        cluster.open()
        cluster.workers = {}  # until the next refresh
        assert cluster.run_task(int, "7") == 7


def test_a_worker_that_is_paused_for_memory_gets_no_task(site):
    def set_pause_fraction(fraction, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = fraction

    with start_cluster(2) as (scheduler, workers), scheduler.connect_client() as client:
        site.write_config(top={"scheduler": {"address": scheduler.address, "timeout": "8s"}})
        with closing(connection.ClusterConnection(read_config(site.config).scheduler)) as cluster:
            cluster.open()
            client.run(set_pause_fraction, 1e-9, workers=[workers[0].address])
            wait_until(lambda: list(cluster.workers) == [workers[1].address])
            assert cluster.run_task(os.getpid) == workers[1].process.pid
            client.run(set_pause_fraction, 1e-9)
            wait_until(lambda: "paused" in cluster.error_message)
            with pytest.raises(RetryableError, match="--memory-limit"):
                cluster.run_task(int)
            client.run(set_pause_fraction, 1)
            wait_until(lambda: len(cluster.workers) == 2 and not cluster.error_message)


def test_a_task_leaks_no_statistics_on_the_cluster(site, tls_scheduler):
    def get_span_statistics(dask_scheduler):
        spans = dask_scheduler.extensions["spans"].spans.values()
        return [(len(span.groups), str(span.metadata)) for span in spans]

    def collect_statistics():
        for _ in range(3):
            cluster.run_task(int)
            wait_until(lambda: len(client.who_has()) == 1)  # the cluster is idle between tasks
        on_workers = client.run(
            lambda dask_worker: {key[1] for key in dask_worker.digests_total if key[0] == "execute"}
        )
        return client.run_on_scheduler(get_span_statistics), on_workers

    site.write_config(top={"scheduler": tls_scheduler})
    with closing(connection.ClusterConnection(read_config(site.config).scheduler)) as cluster:
        cluster.open()
        client = cluster._client
        assert collect_statistics() == collect_statistics()


def test_without_a_reachable_scheduler_the_daemon_scores_locally(site):
    site.write_config(
        top={"scheduler": {"address": f"tcp://127.0.0.1:{find_free_port()}", "timeout": "200ms"}}
    )
    site.append_csv(readings := make_live_data(50)[0])
    site.run_until_idle()
    site.assert_as_replayed(readings)


def test_without_the_extra_the_remedy_is_named(site, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "softsense.daemon.cluster.client", raising=False)
    site.write_config(top={"scheduler": "tcp://127.0.0.1:8786"})
    assert ".[dask]" in command("run", site.config)[0]


def test_a_fleet_gets_the_same_models_locally_and_on_a_cluster_that_loses_workers(
    site, influx, command, monkeypatch
):
    readings, quality = make_live_data(1500)
    harnesses = [InfluxHarness(influx) for _ in range(4)]
    for index, harness in enumerate(harnesses):
        harness.write(readings[200 * index : 200 * index + 800])
    site.append_csv(create_lab_table(quality), "labs.csv")
    settings = {
        "assets": [{"asset": index, "db": harness.database} for index, harness in enumerate(harnesses)],
        "readings": harnesses[0].settings | {"database": "{db}"},
        "model": "models/{asset}.model",
    }
    train_arguments = "train-fleet", site.config, "--from", readings.index[0], "--to", readings.index[-1]

    def load_models():
        return [load(site.directory / f"models/{index}.model") for index in range(4)]

    write_fleet_config(site, **settings)
    assert not command(*train_arguments)[0]
    local = [model.version for model in load_models()]
    assert len(set(local)) == 4
    assert all(model.targets == ["purity"] for model in load_models())
    assert "Trained 0. Kept the models of 4" in command(*train_arguments)[1]

    def run_and_lose_two_workers(self, worker, *arguments):
        if frozen_worker := workers_to_freeze.pop(worker, None):
            send_signal([frozen_worker], signal.SIGSTOP)
            if frozen_worker is workers[0]:
                Timer(0.2, frozen_worker.kill).start()
        return run_on_worker(self, worker, *arguments)

    with start_cluster(3) as (scheduler, workers):
        workers_to_freeze = {worker.address: worker for worker in workers[:2]}
        run_on_worker = connection.ClusterConnection.run_on_worker
        monkeypatch.setattr(connection.ClusterConnection, "run_on_worker", run_and_lose_two_workers)
        write_fleet_config(site, {"address": scheduler.address, "timeout": "8s"}, **settings)
        code, output = command(*train_arguments, "--replace")
    assert not workers_to_freeze
    assert not code
    assert "Trained 4." in output
    assert "Trained here" not in output
    assert [model.version for model in load_models()] == local

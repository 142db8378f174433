"""The daemon as a subprocess: kills, signals and a full disk."""

import random
import signal
import sys
import time
from threading import Event, Thread

import pytest
from support.plants import create_lab_table
from support.servers import TIMEOUT_SECONDS, wait_until
from support.sites import DaemonFixture, format_csv, make_live_data

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


def test_after_kills_at_any_moment_the_store_equals_that_of_an_undisturbed_run(site, tmp_path_factory):
    readings, quality = make_live_data(3000, fault=slice(900, 1100))
    labs = create_lab_table(quality)
    reference = DaemonFixture(tmp_path_factory.mktemp("reference"), site.model)
    for fixture in site, reference:
        fixture.write_config(labs={"type": "file", "path": "labs.csv"}, specs={"purity": [93.5, 96.5]})
        fixture.append_csv(labs, "labs.csv")
    reference.append_csv(readings)
    reference.run_until_idle()

    text, rng, path = format_csv(readings).encode(), random.Random(0), site.directory / "readings.csv"
    path.write_bytes(text[:5000])
    stop_requested = Event()

    def append_fragments(end):
        """Append fragments that end in the middle of a line, so that the daemon is always busy."""
        while (file_size := path.stat().st_size) < end and not stop_requested.wait(0.005):
            with path.open("ab") as file:
                file.write(text[file_size : file_size + rng.randrange(1, 700)])

    for restart_index in range(1, 6):
        row_count = len(site.read_results())
        with site.run_in_process():
            site.wait_for_rows(row_count + 1)
            stop_requested.clear()
            writer = Thread(target=append_fragments, args=[len(text) * restart_index // 6])
            writer.start()
            time.sleep(rng.uniform(0.1, 0.6))
        stop_requested.set()
        writer.join()
        with path.open("ab") as file:
            file.write(text[path.stat().st_size :][:300])
    with path.open("ab") as file:
        file.write(text[path.stat().st_size :])
    site.run_until_idle()

    site.assert_as_replayed(readings, labs, specs={"purity": (93.5, 96.5)})
    assert site.list_events() == reference.list_events()
    assert site.list_events(change="raised")
    with site.open_reader() as reader, reference.open_reader() as reference_reader:
        assert reader.get_lab_results("column") == reference_reader.get_lab_results("column")
        assert reader.list_alarms("column", only_active=False) == reference_reader.list_alarms(
            "column", only_active=False
        )


@requires_posix
def test_a_second_daemon_is_refused_and_sigterm_stops_the_first_cleanly(site, command):
    readings = make_live_data(200, fault=slice(100, 200))[0]
    site.append_csv(readings)
    with site.run_in_process() as daemon:
        site.wait_for_rows(200)
        assert "Another daemon is using the store" in command("run", site.config)[0]
        alarm = site.list_events(change="raised")[-1].id
        assert command("acknowledge", site.config, "column", alarm, "--who", "day shift")[0] == 0
        assert wait_until(lambda: command("status", site.config)[0] == 0)
        daemon.send_signal(signal.SIGTERM)
        log = daemon.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert daemon.returncode == 0
    assert log.endswith("Stopped.\n")
    assert "Traceback" not in log
    code, output = command("status", site.config)
    assert code == 3
    assert "not running" in output
    assert "column: unknown" in output
    assert " acknowledged " in command("alarms", site.config)[1]


@requires_posix
def test_a_full_disk_stops_it_cleanly_and_loses_nothing(site):
    readings = make_live_data(4000)[0]
    site.append_csv(readings[:100])
    site.run_until_idle()
    site.append_csv(readings[100:])
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    with site.run_in_process(preexec_fn=limit_file_size) as daemon:
        log = daemon.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert daemon.returncode == 1
    assert "cannot be written" in log.splitlines()[-1]
    assert "Traceback" not in log
    assert 100 <= len(site.read_results()) < 4000
    site.run_until_idle()
    site.assert_as_replayed(readings)

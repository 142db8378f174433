"""User requests and lab results, with and without a running daemon."""

from support.plants import create_lab_table
from support.sites import make_live_data

from softsense.daemon import inbox
from softsense.daemon.store.records import UserRequest
from softsense.records import Action


def test_a_target_among_the_readings_gives_one_result_for_each_new_value(site):
    readings, quality = make_live_data(200)
    for part in slice(0, 110), slice(110, 200):
        site.append_csv(readings.assign(purity=quality[::20]).ffill()[part])
        site.run_until_idle()
    with site.open_reader() as reader:
        assert [lab.value for lab in reader.get_lab_results("column").values()] == quality[::20].tolist()


def test_a_corrected_lab_file_adds_only_the_correction(site):
    readings, quality = make_live_data(100)
    site.write_config(labs={"type": "file", "path": "labs.csv"})
    site.append_csv(readings)
    labs = create_lab_table(quality)
    for _ in range(2):
        (site.directory / "labs.csv").unlink(missing_ok=True)
        site.append_csv(labs, "labs.csv")
        site.run_until_idle()
        labs.iloc[1, 0] = 95.125
    with site.open_reader() as reader:
        assert [lab.value for lab in reader.get_lab_results("column").values()] == [*quality[::20], 95.125]


def test_actions_work_with_no_daemon_and_are_recorded(site, active_alarm, command):
    readings, alarm = active_alarm
    assert command("shelve", site.config, "column", alarm, "--for", "2h", "-m", "known", "--who", "A")[0] == 0
    assert " shelved " in command("alarms", site.config)[1]
    assert command("unshelve", site.config, "column", alarm)[0] == 0
    assert command("comment", site.config, "column", alarm, "transmitter drifts")[0] == 0
    assert command("acknowledge", site.config, "column", alarm, "--who", "B")[0] == 0
    assert "nonsense" in command("acknowledge", site.config, "column", "nonsense")[0]
    site.append_csv(readings[150:])
    site.run_until_idle()
    assert " acknowledged " in command("alarms", site.config)[1]
    audit = command("audit", site.config, "column")[1].splitlines()
    assert audit[0].endswith(f"Z  A  shelve {alarm} for 2 h 'known'")
    assert "refused" in audit[4]


def test_accepting_a_new_normal_survives_a_restart_and_can_be_undone(site, command):
    readings = make_live_data(900)[0]
    readings.iloc[100:, :3] += [5, -5, 5]
    for end, verb, abnormal in (600, "accept", True), (750, "undo", False), (900, None, True):
        site.append_csv(readings[len(site.read_results()) : end])
        site.run_until_idle()
        assert ((site.read_results()["status"][-80:] == "abnormal").mean() > 0.5) == abnormal
        assert not verb or command(verb, site.config, "column")[0] == 0


def test_a_request_left_behind_by_a_crash_takes_effect_once(site, active_alarm):
    request = UserRequest("column", "A", Action("comment", "A", active_alarm[1], comment="once"))
    for _ in range(2):
        inbox.write_request(site.directory / "state", request)
        site.run_until_idle()
    assert sum("once" in event.message for event in site.list_events()) == 1
    assert not inbox.list_pending_requests(site.directory / "state")


def test_a_lab_result_can_be_entered_and_withdrawn(site, active_alarm, command):
    sample_time = active_alarm[0].index[140].isoformat()
    assert command("lab", site.config, "column", "purity", sample_time, "--value", "95.5")[0] == 0
    assert (
        "No result for purity"
        in command("lab", site.config, "column", "purity", "2020-01-01", "--withdraw")[0]
    )
    for value in "nan", "", "inf":
        assert (
            "not a number"
            in command("lab", site.config, "column", "purity", sample_time, "--value", value)[0]
        )
    assert command("lab", site.config, "column", "purity", sample_time, "--withdraw")[0] == 0
    assert "no target" in command("lab", site.config, "column", "colour", sample_time, "--value", "1")[0]
    assert "future" in command("lab", site.config, "column", "purity", "2099-01-01", "--value", "1")[0]
    site.append_csv(active_alarm[0][150:])
    site.run_until_idle()
    with site.open_reader() as reader:
        assert [lab.value for lab in reader.get_lab_results("column").values()] == [95.5, None]

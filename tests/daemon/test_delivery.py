"""When events are held back from an output."""

from support.servers import HttpReceiver, wait_until
from support.sites import make_live_data

from softsense.daemon import delivery


def test_events_are_not_held_back_once_the_rows_have_reached_the_present(site, monkeypatch):
    monkeypatch.setattr(
        delivery, "BACKLOG_IDLE_TIMEOUT", 10**15
    )  # as if rows came every second, with never a pause
    site.append_csv(make_live_data(200, ending="0min", fault=slice(50, None))[0])
    with HttpReceiver() as receiver:
        site.write_config([{"type": "webhook", "url": receiver.url}])
        with site.run_in_thread():
            wait_until(lambda: len(receiver.accepted_bodies) == len(site.list_events()) > 0)


def test_an_expired_hold_on_events_ends_with_its_backlog(site, monkeypatch):
    """Else the next backlog would get none, and `--until-idle` might never end."""
    monkeypatch.setattr(delivery, "MAX_HOLD_SECONDS", 0)
    site.append_csv(make_live_data(200, fault=slice(50, 100))[0])
    with HttpReceiver() as receiver:
        site.write_config([{"type": "webhook", "url": receiver.url}])
        with site.run_in_thread() as daemon:
            wait_until(lambda: len(receiver.accepted_bodies) == len(site.list_events()) > 0)
            (worker,) = daemon._output_workers
            worker._backlog_quiet_time = 0
            worker.mark_pending("column")
            wait_until(lambda: worker.is_idle)

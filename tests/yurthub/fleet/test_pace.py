import pytest
from msgspec.structs import replace

from poolapi.fleet import REFRESH_SECONDS, FailedCheck, HubStatus, LinkBytes, Outage, SettingsStatus, as_time
from yurthub.fleet import report
from yurthub.fleet.pace import COSTLY_BYTES, DETAIL_SECONDS, SETTLE_SECONDS, ReportPace

WELL, DAY = HubStatus(pool="shop", role="follower", offline_ready=True), 86400


def counted(size):
    return LinkBytes("2027-01-01", size, size, 0, 0)


def writes(status_at, seconds=DAY, jitter=0.0):
    """The times of the writes after the first, for a hub that looks every two seconds."""
    pace, earlier, times = ReportPace(jitter), HubStatus(), []
    for moment in range(0, seconds, 2):
        status = report.completed(status_at(moment), "", earlier, moment)
        if pace.is_due(status, moment):
            pace.wrote(earlier := status, moment)
            times.append(moment)
    return times[1:]


@pytest.mark.parametrize(("jitter", "count"), [(0, 11), (1, 15)])
def test_an_idle_hub_writes_only_to_refresh_its_counts(jitter, count):
    assert len(writes(lambda moment: replace(WELL, link_bytes=counted(200 * moment)), jitter=jitter)) == count


@pytest.mark.parametrize(
    "news",
    [
        {"problems": ("the disk is full",)},
        {"role": "leader"},
        {"pool": "other"},
        {"offline_ready": False, "failed_checks": (FailedCheck("images", "pod a"),)},
        {"last_outage": Outage(as_time(900), 60)},
    ],
)
def test_news_is_written_within_seconds_unless_it_has_passed_by_then(news):
    (written,) = writes(lambda moment: replace(WELL, **news) if moment >= 1000 else WELL, 3000)
    assert SETTLE_SECONDS <= written - 1000 < SETTLE_SECONDS + 2
    assert writes(lambda moment: replace(WELL, **news) if moment % 100 in (50, 52) else WELL, 3000) == []


def test_the_outcome_of_a_change_of_settings_is_written_at_once():
    applied = replace(WELL, settings=SettingsStatus("a", "Applied"))
    assert writes(lambda moment: applied if moment >= 1000 else WELL, 3000) == [1000]


def test_a_flapping_hub_is_held_to_a_write_in_two_minutes_and_its_last_state_is_written():
    times = writes(
        lambda moment: replace(WELL, problems=("flaps",)) if moment % 20 < 10 or moment > 7200 else WELL, 8000
    )
    assert 60 < len(times) <= 20 + 7200 / 120 + 1
    assert len(times) % 2 == 0  # it began degraded, and ends so


def test_a_problem_whose_numbers_change_and_a_costly_link_are_written_seldom():
    for status_at in (
        lambda moment: replace(WELL, problems=(f"it has {moment} KiB left",)),
        lambda moment: replace(WELL, link_bytes=counted(moment * COSTLY_BYTES)),
    ):
        assert len(writes(status_at, REFRESH_SECONDS)) == REFRESH_SECONDS // DETAIL_SECONDS - 1

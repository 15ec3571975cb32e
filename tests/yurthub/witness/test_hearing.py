"""What hub `a` says of node `c` in a pool of three, and when it writes that."""

import pytest

from poolapi.absences import FRESH_SECONDS, REFRESH_SECONDS, Finding, Question, Questions
from poolapi.fleet import as_time
from poolapi.pod_reports import PodReport, PodReportUpdate
from yurthub.witness.hearing import BOOT_SECONDS, DEAF_SECONDS, LOST_SECONDS, Hearing
from yurthub.witness.reports import Reports

CLOUD = 1_800_000_000
ABOUT = {name: Question(name, as_time(CLOUD), ("192.0.2.1",), 10250) for name in "ac"}


class Hub:
    def __init__(self, asked="c"):
        self.now, self.hearing, self.writes = 0, Hearing(), []
        self.reports = Reports("a", self.hearing)
        self.reports.ask(Questions(2, tuple(ABOUT[each] for each in asked)))

    def live(self, seconds, pool, *, cloud=True, accepts=False, statements=None, stores=True):
        """`pool` are the hubs at its coordinator, or None without one. Returns the finding at the end."""
        for _ in range(int(seconds) // 2):
            self.now += 2
            news = pool and PodReportUpdate("", tuple(pool), tuple(pool), statements or {})
            self.hearing.note_pool(news, self.now)
            statements = None
            if cloud:
                self.hearing.note_cloud(self.now)
                if accepts is not None and self.hearing.needs_probe("c", self.now):
                    self.hearing.note_probe("c", accepted=accepts, began=self.now - 2, now=self.now)
                if (reports := self.reports.begin_write(self.now, CLOUD + self.now)) is not None:
                    self.writes.append((self.now, reports))
                    if stores:
                        self.reports.written()
        seen = self.hearing.observe("c", 2, self.now)
        return seen and seen.finding


@pytest.fixture
def hub():
    hub = Hub()
    assert hub.live(30, "abc") is Finding.HEARD
    return hub


def test_a_node_that_was_heard_is_silent_once_it_has_been_lost_for_a_while(hub):
    assert hub.live(10, "ab") is Finding.HEARD
    assert hub.live(10, "ab") is Finding.SILENT
    (report,) = hub.writes[-1][1]
    assert report.last_heard_at == as_time(CLOUD + 30 - 6)
    assert hub.live(2, "abc") is Finding.HEARD


def test_a_node_at_another_coordinator_or_with_no_hub_is_heard_by_its_port_until_that_closes():
    hub = Hub()
    hub.live(2 * BOOT_SECONDS, "ab", accepts=True)
    assert [each.finding for _, reports in hub.writes for each in reports] == [Finding.HEARD]
    assert hub.live(LOST_SECONDS, "ab") is Finding.SILENT


def test_a_node_that_the_coordinator_hears_is_not_probed(hub):
    assert not hub.hearing.needs_probe("c", hub.now)


def test_a_kubelet_that_starts_long_after_its_hub_gets_time_to_boot(hub):
    hub.live(10, "abc")
    assert hub.live(30, "abc", statements={"c": PodReport(kubelet_silent=True)}) is Finding.AWAITED
    assert hub.live(BOOT_SECONDS, "abc") is Finding.SILENT


def test_a_hub_does_not_speak_for_a_kubelet_that_has_stopped(hub):
    hub.live(40, "abc")
    assert hub.live(30, "abc", statements={"c": PodReport(kubelet_silent=True)}) is Finding.SILENT
    assert hub.live(2, "abc", statements={"c": PodReport()}) is Finding.HEARD


def test_nothing_is_silent_without_failed_probes(hub):
    assert hub.live(60, "ab", accepts=None) is None
    assert hub.live(2, "ab") is None
    assert hub.live(2, "ab") is Finding.SILENT
    assert hub.live(10, "ab", accepts=None) is None


def test_a_node_that_was_never_heard_gets_time_to_boot_which_also_passes_offline():
    hub = Hub()
    hub.live(BOOT_SECONDS - 10, "ab", cloud=False)
    assert hub.live(6, "ab") is Finding.AWAITED
    assert hub.live(6, "ab") is Finding.SILENT


def test_a_hub_that_has_reached_nothing_for_long_forgets_whom_it_heard(hub):
    hub.live(DEAF_SECONDS + 2, None, cloud=False)
    assert hub.live(BOOT_SECONDS - 2, "ab") is Finding.AWAITED


def test_a_node_that_died_during_an_outage_is_silent_as_soon_as_it_is_probed(hub):
    hub.live(3600, "ab", cloud=False)
    assert hub.live(4, "ab") is Finding.SILENT


@pytest.mark.parametrize("pool", [None, "a"])
def test_without_a_coordinator_that_hears_half_of_the_pool_a_hub_says_so(hub, pool):
    hub.live(30, "abc")
    assert hub.live(300, pool) is Finding.SILENT_WITHOUT_COORDINATOR
    assert hub.live(10, "ab") is Finding.SILENT


def test_a_node_whose_hub_had_only_just_started_when_the_coordinator_was_lost_gets_time_to_boot(hub):
    assert hub.live(300, None) is Finding.AWAITED
    assert hub.live(300, None) is Finding.SILENT_WITHOUT_COORDINATOR


def test_a_move_to_the_standby_neither_takes_a_report_back_nor_lets_it_go_stale(hub):
    hub.live(30, "abc")
    hub.live(40, "ab")
    hub.writes.clear()
    for seconds, pool in ((REFRESH_SECONDS, "ab"), (8, None), (4, "a"), (30, "ab")):
        hub.live(seconds, pool)
    assert {each.finding for _, reports in hub.writes for each in reports} == {Finding.SILENT}
    for (_, (earlier,)), (at, _) in zip(hub.writes, hub.writes[1:], strict=False):
        assert CLOUD + at - earlier.observed_at.timestamp() < FRESH_SECONDS


def test_only_silence_is_repeated_and_only_while_it_is_observed(hub):
    hub.live(600, "abc")
    assert len(hub.writes) == 1
    hub.live(LOST_SECONDS + 160, "ab")
    assert len(hub.writes) == 2 + 160 // 16
    last_probe = hub.now
    hub.live(600, "ab", accepts=None)
    assert hub.writes[-1][1][0].observed_at <= as_time(CLOUD + last_probe)
    assert hub.writes[-1][0] <= last_probe + 16


def test_a_write_that_failed_is_made_again_also_when_the_finding_has_returned_to_the_stored_one(hub):
    hub.live(LOST_SECONDS, "ab", stores=False)
    hub.writes.clear()
    hub.live(10, "abc")
    assert [each.finding for _, reports in hub.writes for each in reports] == [Finding.HEARD]


def test_answers_are_withdrawn_with_their_question(hub):
    hub.reports.ask(Questions())
    assert not hub.reports.idle
    hub.live(60, "abc")
    assert ([reports for _, reports in hub.writes[1:]], hub.reports.idle) == ([[]], True)


@pytest.mark.parametrize("asked", ["", "a"])
def test_a_hub_that_is_asked_nothing_or_only_about_itself_writes_nothing(asked):
    hub = Hub(asked)
    hub.live(2 * BOOT_SECONDS, "ab")
    assert (hub.writes, hub.reports.idle) == ([], True)

"""A Pool's wave and window."""

import math
import zoneinfo
from datetime import datetime

import pytest

from coordinator.manager.rollouts.terms import CANARY, LAST, WAVE, Terms
from coordinator.manager.rollouts.windows import Window


def at(text):
    return datetime.fromisoformat(f"{text}Z").timestamp()


def berlin(start, end, **more):
    return Window.of({"start": start, "end": end, "timeZone": "Europe/Berlin"} | more)


def open_minutes(window, day):
    """From noon in UTC on that day to the next noon."""
    return sum(window.is_open(at(f"{day}T12:00") + 60 * minute) for minute in range(1440))


def test_a_window_across_midnight_belongs_to_the_day_on_which_it_opens():
    window = berlin("22:00", "05:00", days=["Sun"])
    times = ("2027-01-03T03:00", "2027-01-03T20:59", "2027-01-03T21:00", "2027-01-04T03:59", "2027-01-04T04:00")
    assert [window.is_open(at(each)) for each in times] == [False, False, True, True, False]


@pytest.mark.parametrize(
    ("start", "end", "minutes"),
    [("22:00", "05:00", [420, 360, 480]), ("02:00", "03:00", [60, 0, 120]), ("02:30", "04:00", [90, 60, 120])],
)
def test_a_window_follows_the_clocks_on_the_wall_when_they_change(start, end, minutes):
    days = ("2027-01-09", "2027-03-27", "2027-10-30")
    assert [open_minutes(berlin(start, end), each) for each in days] == minutes


def test_a_window_whose_start_is_skipped_opens_when_the_clocks_have_changed():
    window = berlin("02:30", "04:00")
    assert window.opens_at(at("2027-03-28T00:50:30")) == at("2027-03-28T01:00")
    assert window.opens_at(at("2027-03-27T23:00")) == math.inf


def test_zones_are_known_on_a_machine_that_has_none():
    zoneinfo.reset_tzpath([])
    try:
        assert zoneinfo.ZoneInfo.no_cache("Asia/Kolkata").utcoffset(datetime(2027, 1, 1)).seconds == 19800
    finally:
        zoneinfo.reset_tzpath()


@pytest.mark.parametrize("zone", ["", "Berlin", "Europe", "../../etc/passwd", "/etc/localtime", "a\0b", "zone.tab"])
def test_a_wrong_time_zone_is_named(zone):
    terms = Terms.of({"metadata": {}, "spec": {"window": {"start": "01:00", "end": "02:00", "timeZone": zone}}})
    assert terms.problem == f"spec.window: timeZone {zone!r} is not a time zone such as Europe/Berlin"


@pytest.mark.parametrize(("label", "wave"), [(None, LAST), ("canary", CANARY), ("999", 999), ("hold", None)])
def test_waves(label, wave):
    assert Terms.of({"metadata": {"labels": {WAVE: label} if label else {}}}) == Terms(wave)


@pytest.mark.parametrize("label", ["", "Canary", "0", "1000", "01"])
def test_a_wrong_label_leaves_the_site_out_and_is_named(label):
    terms = Terms.of({"metadata": {"labels": {WAVE: label}}})
    assert (terms.wave, f"is {label!r}, and must be canary" in terms.problem) == (None, True)

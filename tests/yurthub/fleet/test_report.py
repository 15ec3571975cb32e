from msgspec.structs import replace

from poolapi.fleet import FailedCheck, HubStatus, LinkBytes, Outage, SettingsStatus, Summary, as_time
from yurthub.fleet.report import completed

NEW_YEAR = 1798761600


def conditions(status):
    return {it.type: (it.status, it.reason, it.last_transition_time.timestamp()) for it in status.conditions}


def test_a_condition_keeps_its_time_until_it_turns():
    first = completed(HubStatus(), "not yet", HubStatus(), 10)
    assert conditions(first) == {"Running": ("True", "Running", 10), "OfflineReady": ("Unknown", "NotChecked", 10)}
    facts = HubStatus(offline_ready=False, settings=SettingsStatus("a", "Undone", "no cloud"))
    second = completed(facts, "", first, 20)
    assert conditions(second) == {
        "Running": ("True", "Running", 10),
        "OfflineReady": ("False", "ChecksFailed", 20),
        "SettingsApplied": ("False", "Undone", 20),
    }
    last = completed(facts, "", second, 30, running=False)
    assert (last.health, conditions(last)["Running"]) == ("offline", ("False", "Stopped", 30))


def test_the_columns_show_the_first_trouble_and_numbers_in_words():
    facts = HubStatus(
        problems=("full",),
        failed_checks=(FailedCheck("images", "pod a"),),
        settings=SettingsStatus("a", "Refused", "why"),
        link_bytes=LinkBytes("2027-01-01", 17_300_000, 2_345_000_000, 0, 40_000),
        last_outage=Outage(as_time(NEW_YEAR), 3 * 3600 + 125),
    )
    found = completed(facts, "", HubStatus(), 0)
    assert (found.health, found.summary) == (
        "degraded",
        Summary("full", "17.3 MB", "2.35 GB", "0.0 MB", "3h2m on 2027-01-01"),
    )
    well = replace(facts, problems=())
    shown = [completed(each, "", HubStatus(), 0) for each in (well, replace(well, settings=None))]
    assert [(each.health, each.summary.problem) for each in shown] == [
        ("healthy", "the pool's settings were refused: why"),
        ("healthy", "not ready for an outage: pod a"),
    ]


def test_long_lists_and_texts_fit_the_schema_and_hold_nothing_that_a_terminal_obeys():
    text = "\x1b[2J\n\ud800" + "é" * 1000
    facts = HubStatus(problems=(text,) * 50, failed_checks=(FailedCheck("images", text),) * 50)
    found = completed(replace(facts, settings=SettingsStatus("a", "Refused", text)), text, HubStatus(), 0)
    texts = [*found.problems, *(it.message for it in (*found.failed_checks, found.settings, *found.conditions[1:]))]
    assert (len(texts), {(len(each), each.isprintable()) for each in texts}) == (23, {(400, True)})

"""The arithmetic of the shop's benchmark, and what it says of a run that is not whole."""

import pytest

from bench.shop import figures, tables
from bench.shop.__main__ import main
from bench.shop.clients import destinations
from bench.shop.contenders import Contender
from bench.shop.figures import Measured, Sample
from bench.shop.workload import EVENTS_A_DAY, Part


def measured(seconds, events, total):
    return Measured(Sample(seconds, events, {"apiserver": total - 1, "tunnel": 1}, {}, {}), "abc", with_flannel=True)


def day(idle_rate, endpoints, nodes, configuration):
    """Takes the bytes of an idle second, and of one event of each part."""
    each = {Part.ENDPOINTS: endpoints, Part.NODES: nodes, Part.CONFIGURATION: configuration, Part.RELEASE: 30_000_000}
    parts = {part: measured(100, 4, 100 * idle_rate + 4 * cost) for part, cost in each.items()}
    return {Part.IDLE: measured(600, 0, 600 * idle_rate)} | parts


def meeting_every_target():
    return {
        Contender.DIRECT: day(2000, 130_000, 25_000, 2_500_000),
        Contender.OPENYURT: day(1000, 26_000, 8000, 2_500_000),
        Contender.POOL: day(1000, 13_000, 5000, 2_500_000),
        Contender.GATEWAY: day(250, 10, 200, 1000),
    }


def test_a_sample_is_scaled_to_a_day_without_its_idle_bytes():
    found = meeting_every_target()
    assert EVENTS_A_DAY[Part.NODES] == 142_560
    by_part = [figures.bytes_a_day(found, Contender.GATEWAY, each) for each in Part]
    assert by_part == [250 * 86400, 10 * 2000, 200 * 142_560, 1000 * 10, 30_000_000]
    assert figures.total_a_day(found, Contender.GATEWAY, with_release=False) == sum(by_part[:4])
    rows = {name: cells for name, *cells in tables.day_table(found)}
    assert rows["Nodes, in direct watchers"] == ["5", "1.6", "1", "0.04"]
    assert rows["Idle, for a node (MB a day)"][-1] == "4.32"
    assert rows["In all (MB a month)"][-1] == "2,404"


@pytest.mark.parametrize(
    ("contender", "costs", "missed"),
    [
        (Contender.GATEWAY, (250, 10, 200, 1000), []),
        (Contender.GATEWAY, (300, 10, 200, 1000), ["idle"]),
        (Contender.GATEWAY, (250, 10, 400, 1000), ["OpenYurt's"]),
        (Contender.GATEWAY, (250, 10, 1300, 1000), ["OpenYurt's", "Nodes"]),
        (Contender.GATEWAY, (250, 10, 200, 130_000), ["Configuration"]),
        (Contender.POOL, (1200, 13_000, 6100, 2_500_000), ["idle", "Nodes"]),
    ],
)
def test_each_target_can_be_missed(contender, costs, missed):
    rows = tables.check_targets(meeting_every_target() | {contender: day(*costs)})
    for word, row in zip(missed, [each for each in rows if not each.met], strict=True):
        assert word in row.measure
        assert row.measure.startswith(contender.label)


def test_a_total_is_not_judged_without_all_its_parts():
    found = meeting_every_target()
    assert list(tables.shortcomings(found)) == []
    del found[Contender.GATEWAY][Part.NODES], found[Contender.POOL]
    found[Contender.DIRECT][Part.IDLE] = measured(60, 0, 1000)
    assert next(tables.check_targets(found)).figure == "not measured"
    assert [each.partition(",")[0] for each in tables.shortcomings(found)] == [
        "Direct: idle for only 60 s",
        "A pool: left out.",
        "Pool and gateway: lacks nodes.",
    ]


def test_saved_figures_are_joined_and_a_miss_fails(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    arguments = ["--contenders", "--figures", str(tmp_path), "--chart", str(tmp_path / "shop.svg")]
    for contender, parts in meeting_every_target().items():
        for part, each in parts.items():
            figures.save(tmp_path, contender, part, each)
    assert main(arguments) == 0
    assert "Pool and gateway" in (tmp_path / "shop.svg").read_text()
    figures.save(tmp_path, Contender.POOL, Part.IDLE, measured(600, 0, 10**6))
    assert main(arguments) == 1
    assert capsys.readouterr().out.count("MISSED") == 1
    (tmp_path / "pool-idle.json").write_text("{}")
    with pytest.raises(SystemExit):
        main(arguments)
    assert "pool-idle.json does not hold" in capsys.readouterr().err


def test_only_endpoints_that_the_service_still_leads_to_count():
    rules = """\
-A KUBE-SERVICES -d 10.96.0.7/32 -p tcp -m comment --comment "default/app-0:http cluster IP" -j KUBE-SVC-A
-A KUBE-SERVICES -d 10.96.0.8/32 -p tcp -m comment --comment "default/app-1:http cluster IP" -j KUBE-SVL-B
-A KUBE-SVC-A ! -s 10.244.0.0/16 -j KUBE-MARK-MASQ
-A KUBE-SVC-A -m statistic --mode random --probability 0.5 -j KUBE-SEP-ONE
-A KUBE-SVC-A -j KUBE-SEP-TWO
-A KUBE-SVL-B -j KUBE-SEP-OTHER
""" + "".join(
        f"-A KUBE-SEP-{name} -p tcp -m tcp -j DNAT --to-destination 10.244.0.{host}:8080\n"
        for host, name in enumerate(("ONE", "TWO", "OTHER", "GONE"), 1)
    )
    assert destinations(rules, "app-0") == {"10.244.0.1", "10.244.0.2"}
    assert destinations(rules, "app-1") == {"10.244.0.3"}

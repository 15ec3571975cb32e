"""The manager's question, a hub's report and the Node's condition, as an earlier release left them in the cluster."""

import json
from pathlib import Path

from coordinator.manager import node_conditions
from coordinator.manager.policy import timestamp
from coordinator.manager.verdicts import Reason, Recorded
from poolapi.absences import KEY, Finding, Question, Questions, Report, hub_object, reports_in
from poolapi.fleet import as_time

SINCE = timestamp("2027-01-01T10:00:00Z")


def sample(name):
    return Path(__file__).with_name(name).read_text().strip()


def test_questions_of_format_1():
    question = Question("till-3", as_time(SINCE), ("192.168.1.12", "fd00:1::12"), 10250)
    assert Questions.of({"data": {KEY: sample("absent-1.json")}}) == Questions(2, (question,))
    assert str(Questions(2, (question,))) == sample("absent-1.json")


def test_a_hub_of_v1alpha1():
    hub = json.loads(sample("hub-v1alpha1.json"))
    report = Report("till-3", as_time(SINCE), Finding.SILENT, as_time(SINCE + 5), as_time(SINCE - 50))
    assert reports_in(hub) == {"till-3": report}
    assert hub_object("till-1", "6a1f", [report]) == hub


def test_a_nodes_condition():
    node = {"metadata": {}, "status": {"conditions": [json.loads(sample("silent-in-pool-1.json"))]}}
    assert node_conditions.member(node, "shop", "72h").recorded == Recorded(Reason.SILENT, SINCE + 6)

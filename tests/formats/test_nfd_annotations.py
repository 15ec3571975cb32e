"""The annotations that nfd-agent stores beside its ownership record."""

from pathlib import Path

from nfd_agent.api.node_groups import ANNOTATION, read_groups
from nfd_agent.features.node_feature import NodeFeature, as_node_feature

HERE = Path(__file__).parent


def test_node_groups_of_version_1():
    annotations = {ANNOTATION: (HERE / "nfd-node-groups-1.json").read_text()}
    assert read_groups(annotations) == {"a.test/gpu": 1, "a.test/sriov": 2}


def test_what_a_node_could_not_know_in_version_1():
    annotations = {"nfd-agent.yurthub/unknown": (HERE / "nfd-unknown-1.json").read_text().strip()}
    machine = NodeFeature.parse({"metadata": {"annotations": annotations}}).content
    assert (machine.unreadable, machine.partial) == ({"pci.device"}, {"local.label"})
    assert machine.hidden == {"cpu.cpuid": {"AVX10"}}
    assert (machine.labels_complete, machine.has_skipped_rules) == (False, True)
    assert (machine.undecided, machine.inheritable) == ({"a.test/pci-*"}, {"a.test/kernel": "6"})
    assert as_node_feature(machine, "a")["metadata"]["annotations"] == annotations

"""`preview` foretells what `discover` would do, also on a node that could not find out everything."""

import json
import zlib

import pytest

from nfd_agent.aggregate.settings import Settings
from nfd_agent.aggregate.thresholds import Thresholds
from nfd_agent.api import ownership
from nfd_agent.discover.node_patches import Node, metadata_patch
from nfd_agent.features.model import Machine
from nfd_agent.features.node_feature import PUBLISHED_LABEL, as_node_feature
from nfd_agent.preview.effects import effects_of
from nfd_agent.preview.snapshot import Snapshot
from nfd_agent.rules.evaluation import evaluate
from nfd_agent.rules.model import RuleObject
from tests.support.rules import rule

LABELS = {"a.io/gpu": "true"}


@pytest.mark.parametrize("machine", [Machine(), Machine(labels_complete=False), Machine(undecided={"a.io/*"})])
def test_a_node_loses_a_label_in_the_preview_only_if_it_really_would(machine):
    published = as_node_feature(machine, "n")
    published["metadata"]["labels"] = {PUBLISHED_LABEL: "true"}
    record = {ownership.ANNOTATION: ownership.write_record({"labels": LABELS})}
    node = {"metadata": {"resourceVersion": "1", "labels": LABELS, "annotations": record}}
    before, after = (RuleObject("a", {"rules": each}) for each in ([rule(labels=LABELS)], []))
    snapshot = Snapshot({"n": node}, {"a": before}, {"n": [zlib.compress(json.dumps(published).encode())]})
    effects = effects_of([after], snapshot, Settings(Thresholds({})), "nfd", 0)
    real = evaluate([after], machine)
    assert effects.nodes.get("n", {}) == metadata_patch(Node.of(node), real.outputs, real.complete).changes
    assert (bool(effects.nodes), bool(effects.problems)) == (machine == Machine(), not machine.labels_complete)

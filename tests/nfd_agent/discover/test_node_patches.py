from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nfd_agent.api.ownership import ANNOTATION, read_record, write_record
from nfd_agent.discover.node_patches import Node, metadata_patch, resources_patch, taints_patch
from nfd_agent.rules.outputs import Outputs

VERSION_1 = (Path(__file__).parents[2] / "formats" / "nfd-record-1.json").read_text().strip()
FOREIGN_TAINT = {"key": "a.test/t", "effect": "NoExecute", "timeAdded": "2030-01-01T00:00:00Z"}


def test_a_record_of_version_1_still_says_what_to_remove():
    annotations = {ANNOTATION: VERSION_1, "a.test/note": "n"}
    taints = [{"key": "a.test/t", "effect": "NoSchedule"}, FOREIGN_TAINT]
    node = Node("7", {"a.test/gpu": "t4", "b": "c"}, annotations, {"a.test/lanes": "4k", "cpu": "2"}, taints)
    metadata, resources, taints = (
        make(node, Outputs(), True) for make in (metadata_patch, resources_patch, taints_patch)
    )
    assert metadata.changes == {"labels": {"a.test/gpu": None}, "annotations": {"a.test/note": None}}
    assert resources.body["status"] == {"capacity": {"a.test/lanes": None}, "allocatable": {"a.test/lanes": None}}
    assert taints.body["spec"] == {"taints": [FOREIGN_TAINT]}
    assert {each.body["metadata"]["resourceVersion"] for each in (metadata, resources, taints)} == {"7"}
    assert write_record(read_record(annotations)) == VERSION_1


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"version":2}', '{"version":1,"labels":["a"]}', "[" * 99999], ids=len
)
def test_a_record_that_cannot_be_read_stops_all_writes(text):
    with pytest.raises(ValueError, match=ANNOTATION):
        metadata_patch(Node("1", {}, {ANNOTATION: text}, {}, []), Outputs({"a": "b"}), True)


entries = st.dictionaries(st.sampled_from("abc"), st.sampled_from("12"))


@given(entries, entries, entries, st.booleans())
def test_a_patch_touches_only_what_is_ours_and_one_is_enough(present, owned, wanted, complete):
    def node(labels, record):
        return Node("1", labels, {ANNOTATION: record} if record else {}, {}, [])

    record = write_record({"labels": owned})
    patch = metadata_patch(node(present, record), Outputs(wanted), complete).body.get("metadata", {})
    after = {key: value for key, value in (present | patch.get("labels", {})).items() if value}
    record = patch["annotations"][ANNOTATION] if patch else record
    untouchable = dict(present.items() - owned.items()) if complete else present
    assert after == wanted | untouchable
    assert not read_record(node(after, record).annotations).get("labels", {}).items() & (
        present.items() - owned.items()
    )
    assert not metadata_patch(node(after, record), Outputs(wanted), complete).body

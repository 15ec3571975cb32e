"""What becomes of the entries that NFD has left on a Node."""

from nfd_agent.api.ownership import ANNOTATION
from nfd_agent.discover.node_patches import Node, metadata_patch, resources_patch, taints_patch
from nfd_agent.discover.takeover import nfds_entries, take_over, with_inherited_labels
from nfd_agent.features.model import Features, Machine
from nfd_agent.rules.outputs import Outputs

NFD, LISTS = "feature.node.kubernetes.io/", "nfd.node.kubernetes.io/"


def test_each_kind_of_entry_of_each_instance_is_taken_over_and_no_other():
    role = "node-role.kubernetes.io/gpu"
    labels = {f"{NFD}gpu": "true", "a.io/second": "1", "a.io/admins": "1", role: ""}
    annotations = {
        f"{LISTS}feature-labels": f"gpu,gone,{role}",
        f"second.{LISTS}feature-labels": "a.io/second",
        f"{LISTS}feature-annotations": "note",
        f"{LISTS}extended-resources": "a.io/lanes",
        f"{LISTS}taints": "a.io/t=1:NoSchedule,a.io/u:NoExecute",
        f"{NFD}note": "text",
    }
    taints = [{"key": "a.io/t", "value": "1", "effect": each} for each in ("NoSchedule", "NoExecute")]
    taints.append({"key": "a.io/u", "effect": "NoExecute"})
    _, node = take_over(Node("1", labels, annotations, {"a.io/lanes": "4", "cpu": "2"}, taints))
    changes = [make(node, Outputs(), True).changes for make in (metadata_patch, resources_patch, taints_patch)]
    assert changes == [
        {"labels": {f"{NFD}gpu": None, "a.io/second": None}, "annotations": {f"{NFD}note": None}},
        {"resources": {"a.io/lanes": None}},
        {"taints": {"a.io/t:NoSchedule": None, "a.io/u:NoExecute": None}},
    ]
    # A node may not remove that label, and the apiserver would refuse the whole patch.
    assert node.annotations.keys() == {ANNOTATION, f"{NFD}note", f"{LISTS}feature-labels"}
    assert (node.annotations[f"{LISTS}feature-labels"], list(nfds_entries(node))) == (role, [])


def test_a_built_in_label_stays_while_it_is_true_or_cannot_be_known():
    names = ["kernel-version.major", "pci-10de.present", "pci-0300_1002.present", "cpu-cpuid.AVX10", "cpu-cpuid.SSE2"]
    labels = {NFD + name: "true" for name in names}
    _, node = take_over(Node("1", labels, {f"{LISTS}feature-labels": ",".join(names)}, {}, []))
    devices = {"pci.device": [{"class": "0302", "vendor": "10de"}]}
    features = Features({"cpu.cpuid": frozenset(["SSE2", "AVX"])}, {"kernel.version": {"major": "6"}}, devices)

    def changes(**unknown):
        outputs = with_inherited_labels(Outputs(), node, Machine(features, **unknown))
        return {
            key.removeprefix(NFD): each for key, each in metadata_patch(node, outputs, True).changes["labels"].items()
        }

    assert changes(hidden={"cpu.cpuid": {"AVX10"}}) == {"kernel-version.major": "6", "pci-0300_1002.present": None}
    assert changes(unreadable={"pci.device"}) == {"kernel-version.major": "6"}

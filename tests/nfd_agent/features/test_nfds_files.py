"""NFD's worker configuration, and files of several NodeFeature objects."""

import json

import pytest
import yaml

from lab.machines import make_machine, write_tree
from nfd_agent.features.local import FOLDER
from nfd_agent.features.node_feature import read_node_feature
from tests.support.fleet import run_in_process
from tests.support.rules import rule, rule_object, term

NFD = "feature.node.kubernetes.io/"
DEVICES = {"gpu": ("0x030200", "0x10de", "0x1eb8"), "nic": ("0x020000", "0x8086", "0x1572")}
FILES = {
    f"sys/bus/pci/devices/{name}/{file}": value
    for name, values in DEVICES.items()
    for file, value in zip(("class", "vendor", "device"), values, strict=True)
} | {"proc/cpuinfo": "flags: aes sse2 vmx\n", f"{FOLDER}/own": "camera=front", "opt/config": "CONFIG_HZ=250\n"}


@pytest.fixture
def run(tmp_path):
    def run(config, *more):
        root = write_tree(make_machine(tmp_path / "machine", modules=["dummy"]), FILES)
        rules = rule_object("a", rule(term("pci.device"), labels={"by-rule": "true"}))
        write_tree(tmp_path, {"nfd-worker.conf": config, "rules.yaml": yaml.safe_dump(rules)})
        files = ("--worker-config", tmp_path / "nfd-worker.conf", "--rules", tmp_path / "rules.yaml")
        return run_in_process("discover", "--dry-run", "--strict", "-o", "json", "--host-root", root, *files, *more)

    return run


@pytest.mark.parametrize(
    ("config", "labels"),
    [
        ("core: {labelSources: [pci, local]}", "by-rule camera=front pci-0302_10de.present"),
        ("core: {labelSources: [all, -cpu, -kernel, -local]}", "by-rule pci-0302_10de.present"),
        ("core: {sources: [local], labelSources: [all]}", "camera=front"),
        ("core: {featureSources: [local]}", "camera=front"),
        ("core: {labelSources: [pci], noPublishFeatures: ['pci.*']}", "pci-0302_10de.present"),
        ("core: {labelWhiteList: '^cpu-cpuid|major$'}", "by-rule cpu-cpuid.AESNI cpu-cpuid.VMX kernel-version.major=6"),
        (
            "core: {labelwhitelist: cpuid}\nsources: {cpu: {cpuid: {attributeBlacklist: [VMX]}}}",
            "by-rule cpu-cpuid.AESNI cpu-cpuid.SSE2",
        ),
        (
            "core: {labelWhiteList: cpuid}\nsources: {cpu: {cpuid: {attributeWhitelist: [SSE2, AVX]}}}",
            "by-rule cpu-cpuid.SSE2",
        ),
        (
            "core: {labelSources: [pci]}\n"
            "sources: {pci: {deviceClassWhitelist: [0200], deviceLabelFields: [device, vendor]}}",
            "by-rule pci-8086_1572.present",
        ),
        ("core: {labelWhiteList: config}\nsources: {kernel: {configOpts: [DUMMY, X]}}", "by-rule kernel-config.DUMMY"),
        (
            "core: {labelWhiteList: config}\nsources: {kernel: {configOpts: [HZ], kconfigFile: /opt/config}}",
            "by-rule kernel-config.HZ=250",
        ),
        (
            """
            core: {labelSources: [custom, local], sleepInterval: 60s, klog: {v: 2}}
            sources:
              custom:
                - name: short forms
                  labels: {custom: "true", camera: back}
                  matchFeatures:
                    - {feature: kernel.loadedmodule, matchExpressions: [dummy]}
                    - {feature: kernel.version, matchExpressions: {major: 6, minor: }}
                  matchAny: [{matchFeatures: [{feature: kernel.config, matchExpressions: [X86=y]}]}]
            """,
            "by-rule camera=front custom",
        ),
    ],
)
def test_the_configuration_chooses_the_labels(run, config, labels):
    found = json.loads(run(config).checked())["labels"]
    assert " ".join(f"{key.removeprefix(NFD)}={value}".removesuffix("=true") for key, value in found.items()) == labels


def test_a_configuration_of_comments_is_nfds_default_and_the_flag_still_turns_the_labels_off(run):
    assert f"{NFD}cpu-cpuid.VMX" in json.loads(run("#core:\n").checked())["labels"]
    assert len(json.loads(run("{}", "--builtin-labels=false").checked())["labels"]) == 2


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("core: {labelSource: [cpu]}", "did you mean labelSources?"),
        ("core: {labelSources: [kernal]}", "no source 'kernal' (did you mean kernel?)"),
        ("core: {labelSources: cpu}", "labelSources must be a list"),
        ("core: {labelWhiteList: '('}", "core.labelWhiteList: '(' is not an RE2"),
        ("core: {noPublish: true}", "use --dry-run"),
        ("sources: {pci: {deviceLabelFields: [vendr]}}", "did you mean vendor?"),
        ("sources: {usb: {deviceClassWhitelist: ['0x0e']}}", "'0x0e' is not a class"),
        ("", "it is empty"),
        ("kind: ConfigMap", "unknown field 'kind'"),
    ],
)
def test_a_wrong_configuration_is_refused_with_the_cause(run, config, cause):
    outcome = run(config)
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert cause in outcome.err


def node_feature(place, label="x"):
    namespace, _, name = place.rpartition("/")
    features = {
        "attributes": {"a.b": {"elements": {"c": name}}},
        "instances": {"d.e": {"elements": [{"attributes": {"f": name}}]}},
    }
    spec = {"labels": {label: place}, "features": features}
    return {"kind": "NodeFeature", "metadata": {"name": name, "namespace": namespace}, "spec": spec}


@pytest.mark.parametrize(
    ("objects", "winner"),
    [
        ([node_feature("b"), node_feature("a")], "b"),
        ([node_feature("vendor/a"), node_feature("node-feature-discovery/z")], "vendor/a"),
        ([node_feature("a/z"), node_feature("z/a")], "a/z"),
        ([node_feature("z/a"), node_feature("y/a")], "z/a"),
        ([node_feature("a", f"{NFD}x"), node_feature("b")], "b"),
        ([node_feature("a"), node_feature("b", f"{NFD}x")], "b"),
    ],
)
def test_objects_are_merged_in_nfds_order_however_the_file_has_them(tmp_path, objects, winner):
    for listed in (objects, objects[::-1]):
        machine = read_node_feature(write_tree(tmp_path, {"a.yaml": yaml.safe_dump_all(listed)}) / "a.yaml")
        name = winner.rpartition("/")[2]
        assert (machine.labels, machine.features.attributes["a.b"]) == ({f"{NFD}x": winner}, {"c": name})
        assert [len(found := machine.features.instances["d.e"]), found[-1]] == [2, {"f": name}]

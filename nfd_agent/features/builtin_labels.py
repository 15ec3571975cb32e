"""Makes the labels that NFD gives a node without any rule."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from nfd_agent.api.resources import FEATURE_NAMESPACE
from nfd_agent.features.devices import PCI_IDENTITY, USB_IDENTITY
from nfd_agent.features.model import Features, Machine
from nfd_agent.features.worker_config import DeviceLabels, WorkerConfig

Labels = Iterator[tuple[str, str]]
_MELLANOX = "15b3"


def _copied(features: Features, feature: str, prefix: str, *only: str) -> Labels:
    attributes = features.attributes.get(feature, {})
    return ((prefix + name, value) for name, value in attributes.items() if not only or name in only)


def _if_true(features: Features, feature: str, attribute: str, label: str) -> Labels:
    if features.attributes.get(feature, {}).get(attribute) == "true":
        yield label, "true"


def _cpu(features: Features, config: WorkerConfig) -> Labels:
    flags = features.flags.get("cpu.cpuid", frozenset())
    shown = flags & config.only_cpu_flags if config.only_cpu_flags else flags - config.denied_cpu_flags
    yield from ((f"cpu-cpuid.{flag}", "true") for flag in sorted(shown))
    yield from (pair for pair in _copied(features, "cpu.security", "cpu-security.") if pair[1] == "true")
    for name in ("cpuid", "model", "cstate", "pstate", "coprocessor"):
        yield from _copied(features, f"cpu.{name}", f"cpu-{name}.")
    yield from _copied(features, "cpu.sst", "cpu-power.sst_")
    yield from _copied(features, "cpu.topology", "cpu-", "hardware_multithreading")


def _kernel(features: Features, config: WorkerConfig) -> Labels:
    options = features.attributes.get("kernel.config", {})
    for name in config.kernel_options:
        if name in options:
            yield f"kernel-config.{name}", "true" if options[name] in ("y", "m") else options[name]
    yield from _copied(features, "kernel.version", "kernel-version.")
    yield from _if_true(features, "kernel.selinux", "enabled", "kernel-selinux.enabled")


def _memory(features: Features, _: WorkerConfig) -> Labels:
    yield from _if_true(features, "memory.numa", "is_numa", "memory-numa")
    yield from _if_true(features, "memory.swap", "enabled", "memory-swap")
    for device in features.instances.get("memory.nv", ()):
        yield "memory-nv.present", "true"
        if device.get("devtype") == "nd_dax":
            yield "memory-nv.dax", "true"


def _network(features: Features, _: WorkerConfig) -> Labels:
    for device in features.instances.get("network.device", ()):
        for attribute, label in (("sriov_totalvfs", "capable"), ("sriov_numvfs", "configured")):
            if device.get(attribute, "0") != "0":
                yield f"network-sriov.{label}", "true"


def _bus(features: Features, bus: str, wanted: DeviceLabels) -> Labels:
    for device in features.instances.get(f"{bus}.device", ()):
        if device.get("class", "").startswith(wanted.classes):
            name = f"{bus}-" + "_".join(device.get(each, "") for each in wanted.fields)
            yield f"{name}.present", "true"
            if "sriov_totalvfs" in device:
                yield f"{name}.sriov.capable", "true"


def _storage(features: Features, _: WorkerConfig) -> Labels:
    if any(disk.get("rotational") == "0" for disk in features.instances.get("storage.block", ())):
        yield "storage-nonrotationaldisk", "true"


def _system(features: Features, _: WorkerConfig) -> Labels:
    names = ("ID", "VERSION_ID", "VERSION_ID.major", "VERSION_ID.minor")
    return _copied(features, "system.osrelease", "system-os_release.", *names)


def _rdma(features: Features, _: WorkerConfig) -> Labels:
    if any(device.get("vendor") == _MELLANOX for device in features.instances.get("pci.device", ())):
        yield "rdma.capable", "true"
    if {"ib_uverbs", "rdma_ucm"} <= features.flags.get("kernel.loadedmodule", frozenset()):
        yield "rdma.available", "true"


_SOURCES: Mapping[str, Callable[[Features, WorkerConfig], Labels]] = {
    "cpu": _cpu,
    "kernel": _kernel,
    "memory": _memory,
    "network": _network,
    "pci": lambda features, config: _bus(features, "pci", config.pci),
    "storage": _storage,
    "system": _system,
    "usb": lambda features, config: _bus(features, "usb", config.usb),
    "custom": _rdma,
}
PREFIXES = (*(f"{FEATURE_NAMESPACE}/{source}-" for source in _SOURCES), f"{FEATURE_NAMESPACE}/rdma.")
"""Each built-in label begins with one of these."""
_MADE_FROM = {
    "cpu.sst": ("cpu-power.",),
    "cpu.topology": ("cpu-hardware_",),
    "kernel.loadedmodule": ("rdma.available",),
    "network.device": ("network-",),
    "pci.device": ("pci-", "rdma.capable"),
    "storage.block": ("storage-",),
    "system.osrelease": ("system-",),
    "usb.device": ("usb-",),
}
"""How the labels that come from a feature begin, where that is not the feature's name with a hyphen."""


def builtin_labels(features: Features, config: WorkerConfig) -> dict[str, str]:
    """Returns the labels by their names, without NFD's namespace."""
    enabled = [source for name, source in _SOURCES.items() if name in config.label_sources]
    return dict(pair for source in enabled for pair in source(features, config))


def unknown_labels(machine: Machine, config: WorkerConfig) -> dict[str, str]:
    """Returns the labels that hang on a hidden CPU flag or an unreadable feature. One that ends in `*` is a prefix."""
    labels = builtin_labels(Features({"cpu.cpuid": machine.hidden.get("cpu.cpuid", frozenset())}), config)
    for feature in machine.unreadable:
        for start in _MADE_FROM.get(feature, (feature.replace(".", "-"),)):
            if ("custom" if start.startswith("rdma.") else start.partition("-")[0]) in config.label_sources:
                labels[f"{start}*"] = ""
    return labels


def possible_labels(features: Features) -> dict[str, str]:
    """Returns every built-in label that some configuration of NFD would give the machine."""
    options = tuple(features.attributes.get("kernel.config", ()))
    labels = builtin_labels(features, WorkerConfig(denied_cpu_flags=frozenset(), kernel_options=options))
    for bus, identity in (("pci", PCI_IDENTITY), ("usb", USB_IDENTITY)):
        for fields in _subsets(identity):
            labels.update(_bus(features, bus, DeviceLabels(("",), fields)))
    return labels


def _subsets(items: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return (each for size in range(len(items)) for each in itertools.combinations(items, size + 1))

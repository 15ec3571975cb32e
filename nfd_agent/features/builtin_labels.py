"""Makes the labels that NFD, in its default configuration, gives a node without any rule."""

from __future__ import annotations

from collections.abc import Iterator

from nfd_agent.features.model import Features

_COMMON_CPU_FLAGS = """
    BMI1 BMI2 CLMUL CMOV CX16 ERMS F16C HTT LZCNT MMX MMXEXT NX POPCNT RDRAND RDSEED RDTSCP SGX SGXLC SSE SSE2 SSE3
    SSE4 SSE42 SSSE3 TDX_GUEST
"""
_COPIED: dict[str, tuple[str, tuple[str, ...]]] = {
    "cpu.model": ("cpu-model.", ()),
    "cpu.cstate": ("cpu-cstate.", ()),
    "cpu.pstate": ("cpu-pstate.", ()),
    "cpu.sst": ("cpu-power.sst_", ()),
    "cpu.coprocessor": ("cpu-coprocessor.", ()),
    "cpu.topology": ("cpu-", ("hardware_multithreading",)),
    "kernel.version": ("kernel-version.", ()),
    "system.osrelease": ("system-os_release.", ("ID", "VERSION_ID", "VERSION_ID.major", "VERSION_ID.minor")),
}
"""For each feature whose attributes become labels: the labels' prefix, and the attributes to copy (empty for all)."""
_SWITCHES = {
    "kernel-selinux.enabled": ("kernel.selinux", "enabled"),
    "memory-numa": ("memory.numa", "is_numa"),
    "memory-swap": ("memory.swap", "enabled"),
}
_KERNEL_OPTIONS = ("NO_HZ", "NO_HZ_IDLE", "NO_HZ_FULL", "PREEMPT")
_PCI_CLASSES = ("03", "0b40", "12")  # displays, coprocessors, accelerators
_USB_CLASSES = ("0e", "ef", "fe", "ff")  # video, and the three that accelerators use
_MELLANOX = "15b3"


def builtin_labels(features: Features) -> dict[str, str]:
    labels = dict.fromkeys((*_present(features), *_devices(features)), "true")
    for feature, (prefix, only) in _COPIED.items():
        attributes = features.attributes.get(feature, {})
        labels |= {prefix + name: value for name, value in attributes.items() if not only or name in only}
    return labels


def _present(features: Features) -> Iterator[str]:
    flags, attributes = features.flags, features.attributes
    uncommon = set(flags.get("cpu.cpuid", ())) - set(_COMMON_CPU_FLAGS.split())
    yield from (f"cpu-cpuid.{flag}" for flag in sorted(uncommon))
    yield from (f"cpu-security.{name}" for name, value in attributes.get("cpu.security", {}).items() if value == "true")
    yield from (f"kernel-config.{name}" for name in _KERNEL_OPTIONS if name in attributes.get("kernel.config", {}))
    for label, (feature, name) in _SWITCHES.items():
        if attributes.get(feature, {}).get(name) == "true":
            yield label
    if {"ib_uverbs", "rdma_ucm"} <= flags.get("kernel.loadedmodule", frozenset()):
        yield "rdma.available"


def _devices(features: Features) -> Iterator[str]:
    for device in features.instances.get("memory.nv", ()):
        yield "memory-nv.present"
        if device.get("devtype") == "nd_dax":
            yield "memory-nv.dax"
    for device in features.instances.get("network.device", ()):
        for attribute, label in (("sriov_totalvfs", "capable"), ("sriov_numvfs", "configured")):
            if device.get(attribute, "0") != "0":
                yield f"network-sriov.{label}"
    for device in features.instances.get("pci.device", ()):
        if device.get("vendor") == _MELLANOX:
            yield "rdma.capable"
        if device.get("class", "").startswith(_PCI_CLASSES):
            name = f"pci-{device['class']}_{device.get('vendor', '')}"
            yield f"{name}.present"
            if "sriov_totalvfs" in device:
                yield f"{name}.sriov.capable"
    for device in features.instances.get("usb.device", ()):
        if device.get("class") in _USB_CLASSES:
            yield f"usb-{device['class']}_{device.get('vendor', '')}_{device.get('device', '')}.present"
    if any(disk.get("rotational") == "0" for disk in features.instances.get("storage.block", ())):
        yield "storage-nonrotationaldisk"

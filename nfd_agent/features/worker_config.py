"""Reads `nfd-worker.conf`, which says which features NFD discovers and which labels it sets without a rule."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kubewire.errors import ConfigError
from kubewire.runtime.documents import read_mapping, read_text
from kubewire.runtime.flags import boolean, suggestion
from nfd_agent import limits
from nfd_agent.api.fields import mapping, prefix_errors, quoted, sequence, text, texts
from nfd_agent.budget import Budget
from nfd_agent.features.devices import PCI_IDENTITY, USB_IDENTITY
from nfd_agent.patterns import Pattern

SOURCES = frozenset(["cpu", "custom", "kernel", "local", "memory", "network", "pci", "storage", "system", "usb"])
_COMMON_CPU_FLAGS = """
    AVX10 BMI1 BMI2 CLMUL CMOV CX16 ERMS F16C HTT LZCNT MMX MMXEXT NX POPCNT RDRAND RDSEED RDTSCP SGX SGXLC SSE SSE2
    SSE3 SSE4 SSE42 SSSE3 TDX_GUEST
"""
_CORE = ("featureSources", "labelSources", "sources", "labelWhiteList", "noPublishFeatures", "noPublish")
_WORKERS_OWN = ("klog", "sleepInterval", "noOwnerRefs", "ownerRefs")


@dataclass(frozen=True, slots=True)
class DeviceLabels:
    """Says which devices of a bus get a label, and which of their attributes make its name."""

    classes: tuple[str, ...]
    """The beginnings of their classes."""
    fields: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    """Holds the settings of NFD's worker that decide on features and labels. The defaults are NFD's."""

    feature_sources: frozenset[str] = SOURCES
    label_sources: frozenset[str] = SOURCES
    label_pattern: str = ""
    """A regular expression that a label's name, without its namespace, must contain."""
    unpublished: tuple[str, ...] = ()
    """Features that NodeFeatureRules do not see. One that ends in `*` is a prefix."""
    only_cpu_flags: frozenset[str] = frozenset()
    denied_cpu_flags: frozenset[str] = frozenset(_COMMON_CPU_FLAGS.split())
    kernel_options: tuple[str, ...] = ("NO_HZ", "NO_HZ_IDLE", "NO_HZ_FULL", "PREEMPT")
    kernel_config_file: str = ""
    # Displays, coprocessors and accelerators; then video, and the three classes that USB accelerators use.
    pci: DeviceLabels = DeviceLabels(("03", "0b40", "12"), ("class", "vendor"))
    usb: DeviceLabels = DeviceLabels(("0e", "ef", "fe", "ff"), ("class", "vendor", "device"))
    custom_rules: list[Any] = field(default_factory=list)
    """Unparsed, in the form that a NodeFeatureRule has them."""


def read_worker_config(path: Path) -> WorkerConfig:
    """Raises ConfigError."""
    document, default = read_mapping(path), WorkerConfig()
    with prefix_errors(path, ConfigError):
        if not read_text(path):  # it may be half written, and the defaults would then take labels away
            raise ValueError("it is empty; write {} for NFD's defaults")
        top = _section(document, "it", ("core", "sources"))
        core = _section(top.get("core"), "core", (*_CORE, *_WORKERS_OWN))
        sources = _section(top.get("sources"), "sources", (*SOURCES, "fake"))
        cpu = _section(sources.get("cpu"), "sources.cpu", ("cpuid",))
        cpuid = _section(cpu.get("cpuid"), "sources.cpu.cpuid", ("attributeWhitelist", "attributeBlacklist"))
        kernel = _section(sources.get("kernel"), "sources.kernel", ("configOpts", "kconfigFile"))
        with prefix_errors("core.noPublish"):
            if boolean(text(core.get("noPublish"), "it") or "false"):
                raise ValueError("nfd-agent would set the labels all the same; use --dry-run instead")
        with prefix_errors("core.labelWhiteList"):
            pattern = Pattern(text(core.get("labelWhiteList"), "it"), Budget(limits.RULE_STEPS))
        return WorkerConfig(
            feature_sources=_enabled(core, "featureSources"),
            label_sources=_enabled(core, "labelSources"),
            label_pattern=pattern.source,
            unpublished=_listed(core, "noPublishFeatures"),
            only_cpu_flags=frozenset(_listed(cpuid, "attributeWhitelist")),
            denied_cpu_flags=frozenset(_listed(cpuid, "attributeBlacklist", default.denied_cpu_flags)),
            kernel_options=_listed(kernel, "configOpts", default.kernel_options),
            kernel_config_file=text(kernel.get("kconfigFile"), "kconfigFile"),
            pci=_devices(sources.get("pci"), "sources.pci", PCI_IDENTITY, default.pci),
            usb=_devices(sources.get("usb"), "sources.usb", USB_IDENTITY, default.usb),
            custom_rules=[_spelt_out(each) for each in sequence(sources.get("custom"), "sources.custom")],
        )


def _section(raw: Any, name: str, known: Collection[str]) -> dict[str, Any]:
    """NFD reads the keys in any letter case, and its own spelling has both `WhiteList` and `Whitelist`."""
    spellings = {key.lower(): key for key in known}
    return mapping({spellings.get(key.lower(), key): each for key, each in mapping(raw, name).items()}, name, known)


def _listed(section: dict[str, Any], key: str, default: Collection[str] = ()) -> tuple[str, ...]:
    """As in NFD, a key with no value is an empty list."""
    return tuple(texts(section[key], key) if key in section else default)


def _enabled(core: dict[str, Any], key: str) -> frozenset[str]:
    enabled: set[str] = set()
    for word in _listed(core, key if core.get("sources") is None else "sources", ["all"]):
        name = word.removeprefix("-")
        if word == "all":
            enabled |= SOURCES
        elif name not in SOURCES and word != "-fake":
            raise ValueError(f"core.{key}: there is no source {quoted(name)}{suggestion(name[:40], SOURCES)}")
        else:
            enabled = enabled | {name} if word == name else enabled - {name}
    return frozenset(enabled)


def _devices(raw: Any, name: str, identity: Sequence[str], default: DeviceLabels) -> DeviceLabels:
    found = _section(raw, name, ("deviceClassWhitelist", "deviceLabelFields"))
    with prefix_errors(name):
        fields = mapping(dict.fromkeys(_listed(found, "deviceLabelFields")), "deviceLabelFields", identity)
        classes = tuple(each.lower() for each in _listed(found, "deviceClassWhitelist", default.classes))
        for each in classes:
            if len(each) > 4 or each.strip("0123456789abcdef"):
                raise ValueError(f"deviceClassWhitelist: {quoted(each)} is not a class such as 03 or 0b40")
    return DeviceLabels(classes, tuple(each for each in identity if each in fields) or default.fields)


def _spelt_out(raw: Any) -> dict[str, Any]:
    """Rewrites the short forms of `matchExpressions` that only the worker's own rules may use."""
    found = dict(mapping(raw, "each of sources.custom"))
    for key in found.keys() & {"matchAny", "matchFeatures"}:
        found[key] = [_spelt_out(each) for each in sequence(found[key], key)]
    expressions = found.get("matchExpressions")
    if isinstance(expressions, list):
        pairs = (each.partition("=") for each in texts(expressions, "matchExpressions"))
        expressions = {name: value if equals else None for name, equals, value in pairs}
    if isinstance(expressions, dict):
        found["matchExpressions"] = {
            name: {"op": "Exists"} if each is None else [each] if isinstance(each, str) else each
            for name, each in expressions.items()
        }
    return found

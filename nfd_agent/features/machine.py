"""Reads every feature of a machine."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Set
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TypeVar

from kubewire.errors import ConfigError, describe
from nfd_agent.features import cpu, devices, kernel, memory, system
from nfd_agent.features.host import Host
from nfd_agent.features.local import read_local
from nfd_agent.features.model import Machine
from nfd_agent.features.worker_config import WorkerConfig

T = TypeVar("T")
Readers = Mapping[str, Callable[[Host], T | None]]
"""The function that reads each feature, by the feature's name. It returns None if the machine lacks the feature."""

FLAGS: Readers[frozenset[str]] = {
    "cpu.cpuid": cpu.cpuid,
    "kernel.enabledmodule": kernel.enabled_modules,
    "kernel.loadedmodule": kernel.loaded_modules,
}
ATTRIBUTES: Readers[dict[str, str]] = {
    "cpu.coprocessor": cpu.coprocessor,
    "cpu.cstate": cpu.cstate,
    "cpu.model": cpu.model,
    "cpu.pstate": cpu.pstate,
    "cpu.rdt": cpu.rdt,
    "cpu.security": cpu.security,
    "cpu.sst": cpu.speed_select,
    "cpu.topology": cpu.topology,
    "kernel.config": kernel.config,
    "kernel.kvm": kernel.kvm,
    "kernel.selinux": kernel.selinux,
    "kernel.version": kernel.version,
    "memory.hugepages": memory.huge_pages,
    "memory.numa": memory.numa,
    "memory.swap": memory.swap,
    "system.dmiid": system.dmi,
    "system.osrelease": system.os_release,
}
INSTANCES: Readers[devices.Instances] = {
    "memory.nv": memory.non_volatile,
    "network.device": devices.physical_interfaces,
    "network.virtual": devices.virtual_interfaces,
    "pci.device": devices.pci,
    "storage.block": devices.disks,
    "usb.device": devices.usb,
}


def read_machine(root: Path, node_name: str, config: WorkerConfig | None = None) -> Machine:
    """Reads the features of the machine under `root`. Its labels are those of the local feature files.

    Raises ConfigError if `root` holds no machine's files, so that a missing mount is not taken for missing hardware.
    """
    if not any(os.path.isdir(root / folder) for folder in ("proc", "sys", "etc", "boot")):
        raise ConfigError(f"--host-root: {root} is not a folder that holds proc, sys, etc or boot")
    host, machine, config = Host(root), Machine(), config or WorkerConfig()
    features, sources = machine.features, config.feature_sources
    attributes = dict(ATTRIBUTES)
    attributes["kernel.config"] = partial(kernel.config, preferred=config.kernel_config_file)
    attributes["system.name"] = lambda _: {"nodename": node_name}
    features.flags = _read(FLAGS, sources, host, machine)
    features.attributes = _read(attributes, sources, host, machine)
    features.instances = _read(INSTANCES, sources, host, machine)
    if hidden := cpu.hidden_flags(host, features.flags.get("cpu.cpuid", frozenset())):
        machine.hidden["cpu.cpuid"] = hidden
    if "local" in sources:
        local = read_local(host, datetime.now(UTC))
        features.attributes |= {"local.label": local.labels, "local.feature": local.features}
        machine.labels, machine.labels_complete = dict(local.labels), local.complete
        machine.partial = set() if local.complete else {"local.label", "local.feature"}
        machine.problems += local.problems
    return machine


def _read(readers: Readers[T], sources: Set[str], host: Host, machine: Machine) -> dict[str, T]:
    found = {}
    for name, reader in readers.items():
        try:
            if name.partition(".")[0] in sources and (value := reader(host)) is not None:
                found[name] = value
        except (OSError, ValueError) as error:
            file = f"{error.filename}: " if isinstance(error, OSError) and error.filename else ""
            machine.problems.append(f"cannot read {name}: {file}{describe(error)}")
            machine.unreadable.add(name)
    return found

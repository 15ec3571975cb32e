"""Lists the names that NFD gives to features and to their elements, so that a misspelt one can be told."""

from __future__ import annotations

from nfd_agent.features import devices, machine, system

FEATURES = frozenset(
    [*machine.FLAGS, *machine.ATTRIBUTES, *machine.INSTANCES, "system.name", "local.label", "local.feature"]
)
_ELEMENTS = {
    "cpu.coprocessor": "nx_gzip",
    "cpu.cstate": "enabled",
    "cpu.model": "vendor_id family id hypervisor",
    "cpu.pstate": "status turbo scaling_governor",
    "cpu.rdt": "RDTMON RDTCMT RDTMBM RDTL3CA RDTL2CA RDTMBA RDTL3CA_NUM_CLOSID",
    "cpu.security": """
        sgx.enabled sgx.epc tdx.enabled tdx.protected tdx.total_keys sev.enabled sev.es.enabled sev.snp.enabled
        sev.asids sev.encrypted_state_ids se.enabled
    """,
    "cpu.sst": "bf.enabled",
    "cpu.topology": "hardware_multithreading socket_count",
    "kernel.kvm": "enabled",
    "kernel.selinux": "enabled",
    "kernel.version": "full major minor revision",
    "memory.numa": "is_numa node_count",
    "memory.nv": "name devtype mode",
    "memory.swap": "enabled",
    "network.device": "name operstate speed mtu sriov_numvfs sriov_totalvfs",
    "network.virtual": "name operstate speed mtu",
    "system.name": "nodename",
}
ELEMENTS = {feature: frozenset(names.split()) for feature, names in _ELEMENTS.items()} | {
    "pci.device": frozenset([*devices.PCI_IDENTITY, *devices.PCI_OPTIONAL]),
    "storage.block": frozenset(["name", *devices.DISK_FILES]),
    "system.dmiid": frozenset(system.DMI_FILES),
    "usb.device": frozenset(devices.USB_IDENTITY),
}
"""For each feature whose elements have fixed names, those names."""

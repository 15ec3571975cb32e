"""Reads the `cpu.*` features."""

from __future__ import annotations

import re

from kubewire.api.selectors import parse_int64
from nfd_agent.features import kernel
from nfd_agent.features.cpu_flags import arm_flags, hidden, numbered_flags, x86_flags
from nfd_agent.features.host import Host, truth

_CPUS = "sys/devices/system/cpu"
_X86_VENDORS = {"GenuineIntel": "Intel", "AuthenticAMD": "AMD", "HygonGenuine": "Hygon", "CentaurHauls": "VIA"}
_ARM_VENDORS = {
    0x41: "ARM",
    0x42: "Broadcom",
    0x43: "Cavium",
    0x46: "Fujitsu",
    0x4E: "NVIDIA",
    0x50: "AMCC",
    0x51: "Qualcomm",
    0x56: "Marvell",
    0x61: "Apple",
    0x69: "Intel",
    0xC0: "Ampere",
}
_HYPERVISORS = {
    "kvm-clock": "kvm",
    "xen": "xenhvm",
    "hyperv_clocksource_tsc_page": "msvm",
    "hyperv_clocksource_msr": "msvm",
}
_RDT = {
    "cqm": "RDTMON",
    "cqm_occup_llc": "RDTCMT",
    "cqm_mbm_total": "RDTMBM",
    "cat_l3": "RDTL3CA",
    "cat_l2": "RDTL2CA",
    "mba": "RDTMBA",
}
_CONFIDENTIAL_HOSTS = {
    "kvm_intel/parameters/tdx": ("tdx.enabled", "tdx", "tdx.total_keys"),
    "kvm_amd/parameters/sev": ("sev.enabled", "sev", "sev.asids"),
    "kvm_amd/parameters/sev_es": ("sev.es.enabled", "sev_es", "sev.encrypted_state_ids"),
    "kvm_amd/parameters/sev_snp": ("sev.snp.enabled", "", ""),
}
"""For each module parameter: the attribute that it enables, a cgroup resource, and the attribute for its capacity."""


def _first_cpu(host: Host) -> dict[str, str]:
    fields: dict[str, str] = {}
    for line in (host.text("proc/cpuinfo") or "").splitlines():
        name, _, value = line.partition(":")
        fields.setdefault(name.strip(), value.strip())
    return fields


def _linux_flags(host: Host) -> set[str]:
    return set(_first_cpu(host).get("flags", "").split())


def cpuid(host: Host) -> frozenset[str] | None:
    fields = _first_cpu(host)
    if "flags" in fields:
        family, number = (parse_int64(fields.get(name, "")) or 0 for name in ("cpu family", "model"))
        vendor = _X86_VENDORS.get(fields.get("vendor_id", ""), "")
        linux = set(fields["flags"].split()) | ({"hybrid_cpu"} if host.exists("sys/devices/cpu_atom") else set())
        if "siblings" in fields and fields["siblings"] == fields.get("cpu cores"):
            linux.discard("ht")  # Linux shows it for any CPU with several cores
        return x86_flags(linux, vendor, family, number) | {flag for flag, has in _numbered(host).items() if has}
    return arm_flags(set(fields.get("Features", "").split())) if fields else None


def _numbered(host: Host) -> dict[str, bool]:
    fields = _first_cpu(host)
    try:
        alias, version = host.text(f"{_CPUS}/modalias") or "", kernel.version(host) or {}
    except OSError:
        return {}  # they then stay unknown
    numbers = {int(each, 16) for each in re.findall(r",([0-9A-F]{4})\b", alias) if alias.startswith("cpu:type:x86,")}
    release = tuple(parse_int64(version.get(part, "")) or 0 for part in ("major", "minor"))
    vendor = _X86_VENDORS.get(fields.get("vendor_id", ""), "")
    return numbered_flags(numbers, release, vendor, set(fields.get("flags", "").split()))


def hidden_flags(host: Host, shown: frozenset[str]) -> frozenset[str]:
    """Returns the flags that the CPU may have or not, beside those that `cpuid` has found."""
    return hidden(shown, _numbered(host).keys()) if shown else frozenset()


def model(host: Host) -> dict[str, str] | None:
    fields = _first_cpu(host)
    if not fields:
        return None
    if "CPU implementer" in fields:
        implementer, variant, part, revision = (
            int(fields.get(f"CPU {name}", "0"), 0) for name in ("implementer", "variant", "part", "revision")
        )
        # NFD gives pieces of the MIDR register. Its architecture field is 15 on all that run Linux today.
        vendor, family, number = _ARM_VENDORS.get(implementer), str(variant << 4 | 15), str(part << 4 | revision)
    else:
        vendor = _X86_VENDORS.get(fields.get("vendor_id", ""))
        family, number = fields.get("cpu family", "0"), fields.get("model", "0")
    hypervisor = _hypervisor(host) if "hypervisor" in fields.get("flags", "").split() else "none"
    return {"vendor_id": vendor or "VendorUnknown", "family": family, "id": number, "hypervisor": hypervisor}


def _hypervisor(host: Host) -> str:
    clocks = (host.text("sys/devices/system/clocksource/clocksource0/available_clocksource") or "").split()
    if "VMware" in (host.text("sys/devices/virtual/dmi/id/sys_vendor") or ""):
        return "vmware"
    return next((name for clock, name in _HYPERVISORS.items() if clock in clocks), "unknown")


def topology(host: Host) -> dict[str, str]:
    cpus = [name for name in host.names(_CPUS) if re.fullmatch(r"cpu[0-9]+", name)]
    found = [host.values(f"{_CPUS}/{cpu}/topology", "thread_siblings_list", "physical_package_id") for cpu in cpus]
    online = [each for each in found if each]
    if not online:
        return {}
    shares_a_core = any(re.search("[,-]", each.get("thread_siblings_list", "")) for each in online)
    sockets = {each.get("physical_package_id") for each in online}
    return {"hardware_multithreading": truth(shares_a_core), "socket_count": str(len(sockets))}


def cstate(host: Host) -> dict[str, str]:
    deepest = parse_int64(host.text("sys/module/intel_idle/parameters/max_cstate") or "")
    if host.text(f"{_CPUS}/cpuidle/current_driver") != "intel_idle" or deepest is None:
        return {}
    return {"enabled": truth(deepest > 0)}


def pstate(host: Host) -> dict[str, str]:
    driver = host.values(f"{_CPUS}/intel_pstate", "status", "no_turbo")
    if driver.get("status", "off") == "off":
        return {}
    found = {"status": driver["status"]}
    if "no_turbo" in driver:
        found["turbo"] = truth(driver["no_turbo"] == "0")
    policies = [f"{_CPUS}/cpufreq/{name}" for name in host.names(f"{_CPUS}/cpufreq")]
    governors = {host.text(f"{each}/scaling_governor") for each in policies if _has_online_cpus(host, each)}
    if driver["status"] == "active" and len(governors) == 1 and (governor := governors.pop()):
        found["scaling_governor"] = governor
    return found


def _has_online_cpus(host: Host, policy: str) -> bool:
    try:
        return bool(host.text(f"{policy}/affected_cpus"))
    except OSError:
        return False  # the files of an idle policy answer EBUSY


def rdt(host: Host) -> dict[str, str]:
    found = {_RDT[flag]: "true" for flag in sorted(_linux_flags(host) & _RDT.keys())}
    if classes := host.text("sys/fs/resctrl/info/L3/num_closids"):
        found["RDTL3CA_NUM_CLOSID"] = classes
    return found


def security(host: Host) -> dict[str, str]:
    found: dict[str, str] = {}
    nodes = "sys/devices/system/node"
    if enclave_bytes := sum(int(host.text(f"{nodes}/{each}/x86/sgx_total_bytes") or 0) for each in host.names(nodes)):
        found |= {"sgx.enabled": "true", "sgx.epc": str(enclave_bytes)}
    listed = host.text("sys/fs/cgroup/misc.capacity") or host.text("sys/fs/cgroup/misc/misc.capacity") or ""
    capacities = dict(re.findall(r"(\S+) ([0-9]+)", listed))
    for parameter, (attribute, resource, count) in _CONFIDENTIAL_HOSTS.items():
        if host.text(f"sys/module/{parameter}") in ("Y", "1"):
            found[attribute] = "true"
            if resource in capacities:
                found[count] = capacities[resource]
    if "tdx_guest" in _linux_flags(host):
        found["tdx.protected"] = "true"
    if host.text("sys/firmware/uv/prot_virt_host") == "1":
        found["se.enabled"] = "true"
    return found


def speed_select(host: Host) -> dict[str, str]:
    """Detects Intel SST-BF, which shows as different base frequencies on a CPU whose cores are otherwise alike."""
    policies = [f"{_CPUS}/cpufreq/{name}" for name in host.names(f"{_CPUS}/cpufreq")]
    bases = {host.text(f"{each}/base_frequency") for each in policies if _has_online_cpus(host, each)} - {None}
    return {"bf.enabled": "true"} if len(bases) > 1 and not host.exists("sys/devices/cpu_atom") else {}


def coprocessor(host: Host) -> dict[str, str]:
    return {"nx_gzip": "true"} if host.exists("sys/devices/vio/ibm,compression-v1/nx_gzip_caps") else {}

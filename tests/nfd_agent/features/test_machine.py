import gzip
import json
import os
import platform
from datetime import UTC, datetime
from pathlib import Path

import pytest

from lab.fleet import nfd_agent
from lab.machines import write_tree
from nfd_agent.features.builtin_labels import builtin_labels
from nfd_agent.features.local import FOLDER, parse_local
from nfd_agent.features.machine import read_machine
from nfd_agent.features.worker_config import WorkerConfig
from tests.support.rules import op, rule, rule_object, term

CPUS = "sys/devices/system/cpu"
ARM64_CPU = """\
processor\t: 0
BogoMIPS\t: 108.00
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0b
CPU revision\t: 1

"""
X86_FLAGS = "fpu cx8 cmov mmx fxsr sse sse2 lm pni ssse3 cx16 sse4_1 sse4_2 popcnt lahf_lm aes avx512_vnni cat_l3 novel"


def under(folder, **files):
    return {f"{folder}/{name}": f"{value}\n" for name, value in files.items()}


@pytest.fixture
def arm64(tmp_path):
    files = {
        "proc/cpuinfo": ARM64_CPU * 2 + "Model\t\t: A small board\n",
        "proc/sys/kernel/osrelease": "6.6.31+rpt-v8\n",
        "proc/modules": "vc4 376832 6 - Live 0x0\napex 16384 0 - Live 0x0 (O)\n",
        "proc/swaps": "Filename Type Size Used Priority\n/var/swap file 102396 0 -2\n",
        "boot/config-6.6.31+rpt-v8": 'CONFIG_ARM64=y\n# CONFIG_X86 is not set\nCONFIG_LSM="yama"\nCONFIG_PREEMPT=y\n',
        "usr/lib/modules/6.6.31+rpt-v8/modules.builtin": "kernel/fs/ext4/ext4.ko\n",
        "usr/lib/os-release": 'ID=boardos\nVERSION_ID="12.04"\n# a comment\n',
        "sys/bus/node/devices/node0/meminfo": "",
        "sys/bus/usb/devices/1-1/1-1:1.0/bInterfaceClass": "0e\n",
        "sys/bus/usb/devices/1-1/1-1:1.1/bInterfaceClass": "01\n",
        "sys/bus/usb/devices/1-1:1.0/bInterfaceClass": "0e\n",
        "sys/bus/pci/devices/0000:01:00.0/class": "0x120000\n",
        "sys/class/net/bonding_masters": "",
        f"{FOLDER}/camera": "example.com/camera=front\n",
        **under("sys/bus/usb/devices/1-1", bDeviceClass="00", idVendor="046d", idProduct="0825"),
        **under("sys/bus/pci/devices/0000:01:00.0", vendor="0x1ac1", device="0x089a", sriov_totalvfs=2),
        **under("sys/class/net/eth0", operstate="up", speed=1000, mtu=1500),
        **under("sys/class/net/eth0/device", sriov_totalvfs=8, sriov_numvfs=0),
        **under("sys/class/net/lo", operstate="unknown"),
        **under("sys/block/mmcblk0/queue", rotational=0),
        **under("sys/kernel/mm/hugepages/hugepages-64kB", nr_hugepages=0),
        **under("sys/kernel/mm/hugepages/hugepages-1048576kB", nr_hugepages=2),
        **under(f"{CPUS}/cpu0/topology", thread_siblings_list=0, physical_package_id=0),
        **under(f"{CPUS}/cpu1/topology", thread_siblings_list=1, physical_package_id=0),
        **under(f"{CPUS}/cpu2", online=0),
    }
    write_tree(tmp_path, files)
    (tmp_path / "etc/os-release").symlink_to("/usr/lib/os-release")
    (tmp_path / "lib").symlink_to("../../../usr/lib")
    return tmp_path


def test_an_arm64_machine_gives_its_features(arm64):
    machine = read_machine(arm64, "board")
    assert machine.problems == []
    assert machine.features.flags == {
        "cpu.cpuid": {"FP", "ASIMD", "EVTSTRM", "AES", "PMULL", "SHA1", "SHA2", "CRC32", "ATOMICS", "ASIMDDP"},
        "kernel.loadedmodule": {"vc4", "apex"},
        "kernel.enabledmodule": {"vc4", "apex", "ext4"},
    }
    assert {name: each for name, each in machine.features.attributes.items() if each} == {
        "cpu.model": {"vendor_id": "ARM", "family": "79", "id": "53425", "hypervisor": "none"},
        "cpu.topology": {"hardware_multithreading": "false", "socket_count": "1"},
        "kernel.config": {"ARM64": "y", "LSM": "yama", "PREEMPT": "y"},
        "kernel.kvm": {"enabled": "false"},
        "kernel.version": {"full": "6.6.31_rpt-v8", "major": "6", "minor": "6", "revision": "31"},
        "memory.hugepages": {"enabled": "true", "hugepages-64Ki": "0", "hugepages-1Gi": "2"},
        "memory.numa": {"is_numa": "false", "node_count": "1"},
        "memory.swap": {"enabled": "true"},
        "system.name": {"nodename": "board"},
        "system.osrelease": {
            "ID": "boardos",
            "VERSION_ID": "12.04",
            "VERSION_ID.major": "12",
            "VERSION_ID.minor": "04",
        },
        "local.label": {"example.com/camera": "front"},
        "local.feature": {"example.com/camera": "front"},
    }
    link = {"name": "eth0", "operstate": "up", "speed": "1000", "mtu": "1500"}
    assert machine.features.instances == {
        "memory.nv": [],
        "network.device": [link | {"sriov_numvfs": "0", "sriov_totalvfs": "8"}],
        "network.virtual": [{"name": "lo", "operstate": "unknown"}],
        "pci.device": [{"class": "1200", "vendor": "1ac1", "device": "089a", "sriov_totalvfs": "2"}],
        "storage.block": [{"name": "mmcblk0", "rotational": "0"}],
        "usb.device": [{"class": each, "vendor": "046d", "device": "0825"} for each in ("0e", "01")],
    }


def test_nfds_own_labels_come_only_when_asked_for(arm64):
    assert read_machine(arm64, "board").labels == {"example.com/camera": "front"}
    labels = builtin_labels(read_machine(arm64, "board").features, WorkerConfig())
    assert {key for key in labels if not key.startswith(("cpu-", "kernel-version.", "system-os_release."))} == {
        "kernel-config.PREEMPT",
        "memory-swap",
        "network-sriov.capable",
        "pci-1200_1ac1.present",
        "pci-1200_1ac1.sriov.capable",
        "storage-nonrotationaldisk",
        "usb-0e_046d_0825.present",
    }
    assert (labels["cpu-cpuid.ASIMD"], labels["system-os_release.VERSION_ID.minor"]) == ("true", "04")


def test_an_x86_server_gives_its_features(tmp_path):
    files = {
        "proc/cpuinfo": f"vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 143\nflags\t\t: {X86_FLAGS}\n",
        "proc/config.gz": gzip.compress(b"CONFIG_X86=y\n"),
        "sys/fs/cgroup/misc.capacity": "tdx 63\n",
        "sys/fs/selinux/enforce": "1",
        "sys/module/kvm_intel/parameters/tdx": "Y\n",
        "sys/module/intel_idle/parameters/max_cstate": "9\n",
        f"{CPUS}/cpuidle/current_driver": "intel_idle\n",
        **under("sys/devices/virtual/dmi/id", sys_vendor="Maker", product_serial="private"),
        **under("sys/bus/nd/devices/dax0.0", devtype="nd_dax"),
        **under(f"{CPUS}/intel_pstate", status="active", no_turbo=0),
    }
    for each in (0, 1):
        files |= under(f"{CPUS}/cpu{each}/topology", thread_siblings_list=f"{each},9", physical_package_id=each)
        files |= under(
            f"{CPUS}/cpufreq/policy{each}", affected_cpus=each, scaling_governor="performance", base_frequency=each
        )
        files |= under(f"sys/devices/system/node/node{each}/x86", sgx_total_bytes=1024)
    features = read_machine(write_tree(tmp_path, files), "server").features
    assert {"AESNI", "SSE42", "AVX512VNNI", "X86_64_V2"} <= features.flags["cpu.cpuid"]
    assert not {"NOVEL", "X86_64_V3"} & features.flags["cpu.cpuid"]
    assert features.instances["memory.nv"] == [{"name": "dax0.0", "devtype": "nd_dax"}]
    expected = {
        "cpu.model": {"vendor_id": "Intel", "family": "6", "id": "143", "hypervisor": "none"},
        "cpu.cstate": {"enabled": "true"},
        "cpu.pstate": {"status": "active", "turbo": "true", "scaling_governor": "performance"},
        "cpu.rdt": {"RDTL3CA": "true"},
        "cpu.security": {"sgx.enabled": "true", "sgx.epc": "2048", "tdx.enabled": "true", "tdx.total_keys": "63"},
        "cpu.sst": {"bf.enabled": "true"},
        "cpu.topology": {"hardware_multithreading": "true", "socket_count": "2"},
        "kernel.config": {"X86": "y"},
        "kernel.selinux": {"enabled": "true"},
        "memory.numa": {"is_numa": "true", "node_count": "2"},
        "system.dmiid": {"sys_vendor": "Maker"},
    }
    assert {name: features.attributes[name] for name in expected} == expected


async def test_a_dry_run_on_this_machine_agrees_with_proc_and_sys(tmp_path):
    def listing(feature, line):
        template = f"{{{{ range .{feature} }}}}{line}=true\n{{{{ end }}}}"
        return rule({"feature": feature, "matchName": op("Exists")}, varsTemplate=template)

    rules = [
        listing("pci.device", "pci 0x{{ .vendor }} 0x{{ .device }}"),
        listing("storage.block", "disk {{ .name }} {{ .rotational }}"),
        listing("network.device", "interface {{ .name }}"),
        listing("kernel.loadedmodule", "module {{ .Name }}"),
        rule(term("network.virtual", name=["lo"]), labels={"a.test/release": "@kernel.version.major"}),
        rule(term("cpu.cpuid", AVX2=op("Exists")), vars={"avx2": "true"}),
        rule(term("kernel.config", NET=["y"]), labels={"a.test/net": "true"}),
    ]
    (tmp_path / "rules.json").write_text(json.dumps(rule_object("here", *rules)))
    found = json.loads(
        (await nfd_agent("discover", "--dry-run", "-o", "json", "--rules", tmp_path / "rules.json")).checked()
    )

    def read(path):
        return path.read_text().strip() if path.exists() else ""

    expected = {
        f"pci {read(each / 'vendor')} {read(each / 'device')}" for each in Path("/sys/bus/pci/devices").glob("*")
    }
    expected |= {f"disk {each.name} {read(each / 'queue/rotational')}" for each in Path("/sys/block").glob("*")}
    expected |= {f"interface {each.parent.name}" for each in Path("/sys/class/net").glob("*/device")}
    expected |= {f"module {line.split()[0]}" for line in read(Path("/proc/modules")).splitlines()}
    expected |= {"avx2"} & set(read(Path("/proc/cpuinfo")).split())
    assert (set(found["vars"]), found["problems"]) == (expected, [])
    assert found["labels"]["a.test/release"] == platform.release().split(".")[0]
    assert "a.test/net" in found["labels"] or not Path("/proc/config.gz").exists()


def test_a_feature_that_cannot_be_read_is_unknown_and_not_absent(arm64):
    write_tree(arm64, {"proc/config.gz": gzip.compress(b"CONFIG_A=y\n" * 999)[:-20]})
    (arm64 / "proc/modules").unlink()
    (arm64 / "proc/modules").symlink_to("/proc/modules")  # under the root, that is itself
    machine = read_machine(arm64, "board")
    assert machine.unreadable == {"kernel.config", "kernel.loadedmodule", "kernel.enabledmodule"}
    assert (len(machine.problems), "cpu.model" in machine.features) == (3, True)


def test_local_files_follow_their_directives():
    lines = [
        "plain",
        " spaced = a=b ",
        "# +no-label",
        "only-feature=1",
        "# +no-feature",
        "only-label=",
        "# +expiry-time=2029-12-31T23:00:00Z",
        "expired",
        "# +expiry-time=2029-12-31T23:00:00-02:00",
        "current",
        "# +expiry-time=tomorrow",
        "# +no-lable",
    ]
    found = parse_local("\r\n".join(lines), datetime(2030, 1, 1, tzinfo=UTC))
    both = {"plain": "true", "spaced": "a=b", "current": "true"}
    assert (found.labels, found.features) == (both | {"only-label": ""}, both | {"only-feature": "1"})
    assert [each[:7] for each in found.problems] == ["line 11", "line 12"]


def test_a_bad_local_file_is_named_and_the_others_are_read(tmp_path):
    files = {
        "a": "\ufeffx=1\ny=1",
        "b": "y=2".encode("utf-16"),
        "large": "z" * 70_000,
        "binary": b"\xff",
        ".draft": "w",
    }
    os.mkfifo(write_tree(tmp_path / FOLDER, files) / "pipe")
    machine = read_machine(tmp_path, "n")
    assert machine.labels == {"x": "1", "y": "2"}
    assert [Path(each.partition(": ")[0]).name for each in machine.problems] == ["binary", "large"]


@pytest.mark.parametrize(
    ("release", "vendor", "numbers", "has", "lacks", "unknown"),
    [
        ("6.8.0", "GenuineIntel", ",0195,0249,029D", "AMXFP16 SRBDS_CTRL SRSO_NO", "AVXIFMA VMPL", "PSFD AVX10"),
        (
            "6.1.0",
            "AuthenticAMD",
            ",018B,0207,0265,029D",
            "CETSS VMPL",
            "AMXFP16 PSFD IBS_ZEN4 KEYLOCKERW",
            "SRSO_NO STOSB_SHORT",
        ),
        ("4.18.0", "GenuineIntel", ",0195", "", "SGXPQC", "AMXFP16 KEYLOCKERW"),
        ("6.8.0", "GenuineIntel", "", "", "IBSFFV", "AMXFP16 AVXIFMA"),
    ],
)
def test_flags_without_a_name_in_linux_come_from_the_modalias(tmp_path, release, vendor, numbers, has, lacks, unknown):
    files = {
        "proc/cpuinfo": f"vendor_id: {vendor}\ncpu family: 25\nflags: fpu fsrm amx_tile\n",
        "proc/sys/kernel/osrelease": release,
        f"{CPUS}/modalias": f"cpu:type:x86,ven0000fam0006mod00AD:feature:{numbers}\n",
    }
    machine = read_machine(write_tree(tmp_path, files), "n")
    asked = set(f"{has} {lacks} {unknown}".split())
    found = [asked & each for each in (machine.features.flags["cpu.cpuid"], machine.hidden["cpu.cpuid"])]
    assert found == [set(has.split()), set(unknown.split())]

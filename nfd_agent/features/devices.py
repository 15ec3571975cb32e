"""Reads network interfaces, PCI and USB devices, and disks."""

from __future__ import annotations

from nfd_agent.features.host import Host

Instances = list[dict[str, str]]

_INTERFACES = "sys/class/net"
PCI_IDENTITY = ("class", "vendor", "device", "subsystem_vendor", "subsystem_device")
PCI_OPTIONAL = ("sriov_totalvfs", "iommu_group/type", "iommu/intel-iommu/version")
_USB_FILES = {"bDeviceClass": "class", "idVendor": "vendor", "idProduct": "device", "serial": "serial"}
USB_IDENTITY = tuple(_USB_FILES.values())
DISK_FILES = ("dax", "rotational", "nr_zones", "zoned")


def _interfaces(host: Host, *, physical: bool) -> Instances | None:
    if not host.exists(_INTERFACES):
        return None
    found = []
    for name in host.names(_INTERFACES):
        folder = f"{_INTERFACES}/{name}"
        if name != "bonding_masters" and host.exists(f"{folder}/device") == physical:
            link = host.values(folder, "operstate", "speed", "mtu")
            found.append({"name": name} | link | host.values(f"{folder}/device", "sriov_numvfs", "sriov_totalvfs"))
    return found


def physical_interfaces(host: Host) -> Instances | None:
    return _interfaces(host, physical=True)


def virtual_interfaces(host: Host) -> Instances | None:
    return _interfaces(host, physical=False)


def pci(host: Host) -> Instances | None:
    bus = "sys/bus/pci/devices"
    if not host.exists(bus):
        return None
    found = []
    for address in host.names(bus):
        folder = f"{bus}/{address}"
        device = {name: value.removeprefix("0x") for name, value in host.values(folder, *PCI_IDENTITY).items()}
        if "class" in device:
            device["class"] = device["class"][:4]  # without the programming interface
            found.append(device | host.values(folder, *PCI_OPTIONAL))
    return found


def usb(host: Host) -> Instances:
    bus = "sys/bus/usb/devices"
    found = []
    for name in host.names(bus):
        folder = f"{bus}/{name}"
        device = {_USB_FILES[file]: value for file, value in host.values(folder, *_USB_FILES).items() if value}
        if "device" not in device:
            continue  # an interface, which the bus lists beside its device
        if device.get("class") == "00":  # which means that each interface has its own
            classes = (host.text(f"{folder}/{part}/bInterfaceClass") for part in host.names(folder))
            found += [device | {"class": each} for each in classes if each]
        else:
            found.append(device)
    return found


def disks(host: Host) -> Instances | None:
    if not host.exists("sys/block"):
        return None
    return [{"name": name} | host.values(f"sys/block/{name}/queue", *DISK_FILES) for name in host.names("sys/block")]

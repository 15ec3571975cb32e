"""Reads the `system.*` features."""

from __future__ import annotations

import re

from nfd_agent.features.host import Host

_DMI = {
    "bios": ("date", "vendor", "version"),
    "board": ("asset_tag", "name", "vendor", "version"),
    "chassis": ("asset_tag", "type", "vendor", "version"),
    "product": ("family", "name", "sku", "version"),
    "sys": ("vendor",),
}
DMI_FILES = tuple(f"{part}_{detail}" for part, details in _DMI.items() for detail in details)


def os_release(host: Host) -> dict[str, str] | None:
    listed = host.text("etc/os-release") or host.text("usr/lib/os-release")
    if listed is None:
        return None
    found = {name: value.strip().strip("\"'") for name, value in re.findall(r"^(\w+)=(.+)$", listed, re.MULTILINE)}
    if numbers := re.fullmatch(r"(?P<major>[0-9]+)(?:\.(?P<minor>[0-9]+))?(?:\..*)?", found.get("VERSION_ID", "")):
        found |= {f"VERSION_ID.{part}": number for part, number in numbers.groupdict().items() if number}
    return found


def dmi(host: Host) -> dict[str, str] | None:
    return host.values("sys/devices/virtual/dmi/id", *DMI_FILES) or None

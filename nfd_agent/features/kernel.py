"""Reads the `kernel.*` features."""

from __future__ import annotations

import re
import zlib

from nfd_agent import limits
from nfd_agent.features.host import Host, truth

_CONFIGS = (
    "proc/config.gz",
    "boot/config-{}",
    "usr/lib/modules/{}/config",
    "lib/modules/{}/config",
    "usr/lib/ostree-boot/config-{}",
    "usr/lib/kernel/config-{}",
    "lib/modules/{}/build/.config",
    "usr/src/linux-headers-{}/.config",
    "usr/src/linux-rt-headers-{}/.config",
    "usr/src/linux-{}/.config",
    "usr/src/linux-rt-{}/.config",
    "usr/src/linux/.config",
)
"""Where to look for the kernel's configuration, in order. The last may belong to another kernel."""


def _release(host: Host) -> str:
    return host.text("proc/sys/kernel/osrelease") or ""


def version(host: Host) -> dict[str, str] | None:
    full = re.sub(r"[^-A-Za-z0-9_.]", "_", _release(host)).strip("-_.")
    if not full:
        return None
    numbers = re.match(r"([0-9]+)(?:\.([0-9]+))?(?:\.([0-9]+))?", full)
    parts = zip(("major", "minor", "revision"), numbers.groups("") if numbers else (), strict=False)
    return {"full": full} | dict(parts)


def _unpacked(host: Host, path: str) -> bytes | None:
    packed = host.content(path)
    if not (packed and path.endswith(".gz")):
        return packed
    inflater = zlib.decompressobj(wbits=31)
    try:
        content = inflater.decompress(packed, limits.HOST_FILE)
    except zlib.error as error:
        raise ValueError(f"{path}: {error}") from None
    if not inflater.eof:
        raise ValueError(f"{path} is cut short, or larger than the limit of {limits.HOST_FILE} bytes")
    return content


def config(host: Host, preferred: str = "") -> dict[str, str] | None:
    """`preferred` is a file to try before the usual ones."""
    release = _release(host)
    paths = filter(None, [preferred.lstrip("/"), *(each.format(release) for each in _CONFIGS)])
    content = next(filter(None, (_unpacked(host, each) for each in paths)), None)
    if content is None:
        return None
    options = re.findall(r"^CONFIG_(\w+)=(.*)$", content.decode(errors="replace"), re.MULTILINE)
    return {name: value.strip().strip('"') for name, value in options}


def loaded_modules(host: Host) -> frozenset[str] | None:
    listed = host.text("proc/modules")
    return None if listed is None else frozenset(line.split()[0] for line in listed.splitlines() if line.strip())


def enabled_modules(host: Host) -> frozenset[str] | None:
    path = f"lib/modules/{_release(host)}/modules.builtin"
    listed = host.text(path) or host.text(f"usr/{path}")
    if listed is None:
        return None
    built_in = {each.rpartition("/")[2].removesuffix(".ko") for each in listed.split() if each.endswith(".ko")}
    return frozenset(built_in | (loaded_modules(host) or set()))


def selinux(host: Host) -> dict[str, str] | None:
    return {"enabled": truth(host.text("sys/fs/selinux/enforce") == "1")} if host.exists("sys/fs") else None


def kvm(host: Host) -> dict[str, str]:
    return {"enabled": truth(host.exists("sys/devices/virtual/misc/kvm"))}

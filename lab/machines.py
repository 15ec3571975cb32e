"""Makes up machines, as folders for `nfd-agent discover --host-root`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

_RELEASE = "6.1.0-lab"


def write_tree(root: Path, files: Mapping[str, str | bytes]) -> Path:
    """Writes files under `root`. Each is replaced atomically, as the kernel's files appear to be."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}")
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    return root


def load_modules(root: Path, modules: Iterable[str]) -> None:
    """Makes these the machine's only loaded kernel modules."""
    write_tree(root, {"proc/modules": "".join(f"{name} 16384 0 - Live 0x0000000000000000\n" for name in modules)})


def make_machine(root: Path, architecture: str = "X86", modules: Iterable[str] = ()) -> Path:
    """Writes a minimal machine. `architecture` is the name of the kernel's option for it, such as `ARM64`."""
    load_modules(root, modules)
    config = f"CONFIG_{architecture}=y\nCONFIG_DUMMY=m\n"
    return write_tree(root, {"proc/sys/kernel/osrelease": f"{_RELEASE}\n", f"boot/config-{_RELEASE}": config})

"""`doctor --bundle`: an archive for support. It holds no key, token or object's content."""

from __future__ import annotations

import dataclasses
import http.client
import io
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from kubewire.errors import ConfigError, blaming, describe
from kubewire.runtime import flags
from kubewire.runtime.program import release
from yurthub.cli import hub_status, journal
from yurthub.cli.cache import list_entries
from yurthub.cli.doctor.findings import CannotTell
from yurthub.cli.doctor.node import Node
from yurthub.cli.install import layout
from yurthub.cli.node import pods

_SECONDS, _JOURNAL_LINES = 30, 5000
_SECRETS = [
    re.compile(each, re.IGNORECASE)
    for each in (
        r"()-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]{0,30}PRIVATE KEY-----|\Z)",
        # Some releases of kubelet log all of a container that fails to start, with its arguments and environment.
        r"(&Container\{Name:[\w-]*,)(?:(?:(?!&Container\{)[\s\S])*?(?=\} start failed)|.*)",
        r"((?:password|passwd): +|--(?:password|passwd|secret|token|api-?key) +)[^\s\"'\\,]+",
        r"(\b)eyJ[\w-]{4,}\.[\w-]*\.[\w-]*",
        r"(\b)LS0tLS1CRUdJT[\w+/=]*",  # PEM in base64, as a kubeconfig has it
        r"(\b[a-z0-9]{6}\.)[a-z0-9]{16}\b",
        r"(://)[^/\s\"']{1,500}(?=@)",
        r"(\b(?:bearer|basic) )[\w.~+/=-]{8,}",
        r"((?:password|passwd|secret|token|api_?key)(?:=\\?[\"']?|\\?\": ?\\?\"))[^\s\"'\\,&]+",
    )
]


def redacted(text: str) -> str:
    """Removes keys, tokens and passwords from text. It is for other programs' logs: the hub itself logs no secret."""
    for pattern in _SECRETS:
        text = pattern.sub(r"\1REDACTED", text)
    return text


def write(path: Path, node: Node, findings: Sequence[object]) -> None:
    """Writes the archive. A part that cannot be collected is named in missing.txt. Raises ConfigError."""
    parts: dict[str, Callable[[], object]] = {
        "findings.json": lambda: findings,
        "machine.json": lambda: _machine(node),
        "settings.json": lambda: _settings(node),
        "status.json": lambda: node.status,
        "metrics.txt": lambda: _metrics(node),
        "cache.json": lambda: list_entries(node.settings.disk_cache_path),
        "events.json": lambda: journal.authors(node.settings.disk_cache_path),
        "pods.json": lambda: _pods(*pods.of_node(node.settings.disk_cache_path, node.runtime)),
        "pool.json": lambda: _pods(*pods.of_pool(node.settings.disk_cache_path)),
        "yurthub.log": lambda: _journal(layout.SERVICE),
        "kubelet.log": lambda: _journal(layout.KUBELET),
    }
    texts, missing = {}, []
    for name, gather in parts.items():
        try:
            found = gather()
            texts[name] = found if isinstance(found, str) else json.dumps(found, indent=2, default=str) + "\n"
        except (CannotTell, ConfigError, OSError, http.client.HTTPException, subprocess.SubprocessError) as error:
            missing.append(f"{name}: {describe(error)}\n")
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in (texts | {"missing.txt": "".join(missing)}).items():
            content, member = redacted(text).encode(errors="replace"), tarfile.TarInfo(f"yurthub-support/{name}")
            member.size, member.mtime, member.mode = len(content), int(time.time()), 0o600
            archive.addfile(member, io.BytesIO(content))
    with blaming(path, OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(packed.getvalue())


def _pods(rows: object, problems: object) -> object:
    return {"pods": rows, "problems": problems}


def _machine(node: Node) -> object:
    folder = node.settings.root_dir
    return {
        "release": release(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "uptimeSeconds": int(time.clock_gettime(time.CLOCK_BOOTTIME)),
        "load": os.getloadavg(),
        "freeBytes": shutil.disk_usage(folder).free if folder.exists() else None,
    }


def _settings(node: Node) -> object:
    settings = dataclasses.replace(node.settings, join_token=node.settings.join_token and "REDACTED")
    return {each.name.replace("_", "-"): getattr(settings, each.name) for each in dataclasses.fields(settings)}


def _metrics(node: Node) -> str:
    address = flags.reachable(node.settings.bind_address)
    return hub_status.fetch(address, node.settings.serve_port, "/metrics", _SECONDS).decode(errors="replace")


def _journal(unit: str) -> str:
    command = (
        "journalctl",
        "--no-pager",
        "--quiet",
        "--output=short-iso",
        f"--lines={_JOURNAL_LINES}",
        f"--unit={unit}",
    )
    if not (found := subprocess.run(command, capture_output=True, timeout=_SECONDS).stdout):
        raise CannotTell(f"the journal has nothing of {unit}")
    return found.decode(errors="replace")

"""Computes the files that send containerd's pulls through the hub.

The hub becomes the first host of every registry, by `_default` and in each folder that the operator has. It refuses
those that are not listed, and containerd goes on to the next host. So the list can change without a change in /etc.
"""

from __future__ import annotations

import contextlib
import glob
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from kubewire.errors import ConfigError
from kubewire.runtime.documents import read_text
from yurthub.cli.install import files, toml_edits
from yurthub.cli.install.files import File, Files
from yurthub.cli.install.toml_edits import WAS_EMPTY, Editor, assignments, quoted, table_at, without_edits
from yurthub.images import hosts

_PLUGINS = {1: "cri", 2: "io.containerd.grpc.v1.cri"}
_LATER_PLUGIN = "io.containerd.cri.v1.images"
_AUTHORITY = "yurthub.crt"
_DOCKERS = Path("/etc/docker/certs.d")


class Plan(NamedTuple):
    """The wanted state of containerd's files, and the folders in which it will look for hosts."""

    files: Files
    config_path: tuple[str, ...]


def _own_text(path: Path) -> str:
    """Returns the file as the operator has it, without the hub's edits."""
    try:
        return without_edits((files.read(path.resolve()) or File()).content.decode())
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text") from None


def _holding(path: Path, text: str) -> Files:
    """A link stays a link, and a file keeps its mode and owner. One that held only the hub's lines goes."""
    found = files.read(path.resolve())
    was_empty = found and (not found.content or found.content.startswith(WAS_EMPTY.encode()))
    content = (WAS_EMPTY + text if was_empty and text != without_edits(text) else text).encode()
    return {path.resolve(): replace(found or File(), content=content) if text or was_empty else None}


def _without_empty_tables(table: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: _without_empty_tables(each) if isinstance(each, dict) else each for key, each in table.items()}
    return {key: each for key, each in found.items() if each != {}}


def _edited(path: Path, editor: Editor, expected: Mapping[str, Any]) -> Files:
    with contextlib.suppress(ConfigError):
        if _without_empty_tables(hosts.read_toml(path, editor.text)) == _without_empty_tables(expected):
            return _holding(path, editor.text)
    raise ConfigError(f"{path}: its registry settings are not written as [tables], so they cannot be edited safely")


def _registry_table(document: Mapping[str, Any], version: object) -> toml_edits.Path:
    if not isinstance(version := document.get("version", version), int):
        raise ConfigError("containerd's configuration has a version that is not a number")
    return "plugins", _PLUGINS.get(version or 1, _LATER_PLUGIN), "registry"


def _imports(config: Path, document: Mapping[str, Any]) -> Iterator[tuple[Path, dict[str, Any]]]:
    for pattern in document.get("imports") or ():
        for each in map(Path, sorted(glob.glob(str(config.parent / str(pattern))))):
            if each.resolve() != config.resolve():
                yield each, hosts.read_toml(each, read_text(each))


def _tls_settings(tls: hosts.Tls) -> dict[str, object]:
    found = {"ca": list(map(str, tls.authorities)), "client": [list(map(str, each)) for each in tls.clients]}
    return {name: value for name, value in (found | {"skip_verify": not tls.verify}).items() if value}


def _converted(registry: Mapping[str, Any]) -> dict[str, tuple[dict[str, object], list[str]]]:
    """Translates `mirrors` and `configs.*.tls`. Returns by folder the registry's own settings, and its mirrors."""

    def tls_of(host: str) -> dict[str, object]:
        tls = table_at(registry, ("configs", host, "tls"))
        authorities = (Path(tls["ca_file"]),) if tls.get("ca_file") else ()
        clients = ((Path(tls["cert_file"]), Path(tls.get("key_file", ""))),) if tls.get("cert_file") else ()
        return _tls_settings(hosts.Tls(authorities, clients, not tls.get("insecure_skip_verify")))

    found, mirrors = {}, table_at(registry, ("mirrors",))
    with_tls = [each for each in table_at(registry, ("configs",)) if tls_of(each)]
    for name in dict.fromkeys([*mirrors, *("docker.io" if it == "registry-1.docker.io" else it for it in with_tls)]):
        lines = []
        for endpoint in dict.fromkeys(table_at(mirrors, (name if name in mirrors else "*",)).get("endpoint", ())):
            is_local = hosts.is_loopback(urlsplit(f"//{endpoint}").hostname or "")
            url = endpoint if "://" in endpoint else f"{'http' if is_local else 'https'}://{endpoint}"
            exact = {"override_path": True} if urlsplit(url).path else {}
            settings = {"capabilities": ["pull", "resolve"]} | exact | tls_of(urlsplit(url).netloc)
            lines += [f"[host.{quoted(url)}]", *assignments(settings)]
        own = tls_of("registry-1.docker.io" if name == "docker.io" else name)
        found[hosts.DEFAULT_FOLDER if name == "*" else name] = own, lines
    return found


def _with_hub(path: Path, port: int, authority: Path, own: Mapping[str, object], mirrors: list[str]) -> Files:
    """`own` and `mirrors` are for a folder that has no hosts.toml yet."""
    text, url = _own_text(path), hosts.mirror_url(port)
    document = hosts.read_toml(path, text)
    hosts.parse_hosts(path, text, "https://registry.invalid")
    if url in table_at(document, ("host",)):
        return _holding(path, text)
    lines = [f"[host.{quoted(url)}]", *assignments({"capabilities": ["pull", "resolve"], "ca": [str(authority)]})]
    if not text:
        lines = [*assignments(own or _tls_settings(hosts.certificate_files(path.parent))), *lines, *mirrors]
    (editor := Editor(text)).add_before_tables(lines)
    added = hosts.read_toml(path, "\n".join(lines))
    return _edited(path, editor, document | added | {"host": table_at(document, ("host",)) | added["host"]})


def _setting_config_path(config: Path, text: str, table: toml_edits.Path, roots: str) -> Files:
    """containerd refuses `config_path` beside `mirrors` or `configs.*.tls`, so those are turned off."""

    def is_replaced(path: toml_edits.Path, line: str) -> bool:
        inner = path[len(table) :] if path[: len(table)] == table else None
        if inner == ():
            return bool(re.match(r"""\s*["']?config_path["']?\s*=""", line))
        return bool(inner and (inner[0] == "mirrors" or (inner[0], *inner[2:3]) == ("configs", "tls")))

    editor, expected = Editor(text), hosts.read_toml(config, text)
    editor.turn_off(is_replaced)
    if not text:
        editor.add_before_tables(["version = 2"])
        expected["version"] = 2
    editor.add_to_table(table, assignments({"config_path": roots}))
    registry = expected
    for key in table:
        registry = registry.setdefault(key, {})
    registry["config_path"] = roots
    registry.pop("mirrors", None)
    for each in registry.get("configs", {}).values():
        each.pop("tls", None)
    return _edited(config, editor, expected)


def _hosts_files(roots: tuple[str, ...]) -> list[Path]:
    return [each / hosts.FILE for root in roots for each in sorted(Path(root).glob("*")) if each.is_dir()]


def operators_files(roots: tuple[str, ...]) -> list[Path]:
    return [each for each in _hosts_files(roots) if _own_text(each)]


def _only_folder(config: Path, roots: str) -> str:
    """From 2.1 on, containerd takes a list of folders for the name of one, and so finds none of them."""
    used = [each for each in roots.split(":") if any(Path(each).glob("*"))]
    if len(used) > 1:
        raise ConfigError(f"{config}: this containerd reads only one config_path, so move {used[1]} into {used[0]}")
    return (used or roots.split(":"))[0]


def plan(config: Path, port: int, authority: str, version: tuple[int, int]) -> Plan:
    """`authority` is the mirror's CA. Raises ConfigError or OSError, with the reason to leave containerd alone."""
    text = _own_text(config)
    document = hosts.read_toml(config, text)
    table = _registry_table(document, 1 if text else 2)
    registry, wanted, converted = table_at(document, table), _holding(config, text), {}
    if table[1] == _PLUGINS[1] and _PLUGINS[2] in table_at(document, ("plugins",)):
        # containerd 2 would take one of the two sections at random.
        raise ConfigError(f"{config} has a section of version 2, and lacks the line `version = 2`")
    own_roots = registry.get("config_path")
    for path, imported in _imports(config, document):
        # containerd 1 takes a plugin's whole section from the last file that has one.
        its = _registry_table(imported, document.get("version", 1))
        if table_at(imported, its[:2]) and not (registry := table_at(imported, its)).get("config_path"):
            raise ConfigError(f"{path}, which it imports, configures its images and sets no config_path")
    roots = written = registry.get("config_path")
    if not roots:
        roots = str(config.parent / "certs.d")
        if table[1] == _LATER_PLUGIN and not registry.get("mirrors") and any(_DOCKERS.glob("*")):
            roots += f":{_DOCKERS}"  # containerd 2 reads both by default
    if version >= (2, 1) and ":" in str(roots) and not table_at(document, table[:2]).get("use_local_image_pull"):
        if written != own_roots:
            raise ConfigError(f"{config} imports a config_path of several folders, and this containerd reads only one")
        roots = _only_folder(config, str(roots))
    if roots != written:
        try:
            converted = _converted(registry)
            wanted = _setting_config_path(config, text, table, roots)
        except (TypeError, AttributeError, ValueError):
            raise ConfigError(f"{config}: its registry settings are not of the types that containerd takes") from None
        is_first = (files.read(config.resolve()) or File()).content == text.encode()
        if converted and is_first and (unread := operators_files((roots,))):
            raise ConfigError(f"{config} has mirrors, and {unread[0]}, which containerd ignores, would replace them")
    folders = tuple(filter(None, str(roots).split(":")))
    if not folders or not all(map(Path.is_absolute, map(Path, folders))):
        raise ConfigError(f"{config}: config_path is not an absolute path")
    paths = [*_hosts_files(folders), *(Path(folders[0], name, hosts.FILE) for name in converted)]
    if not any(each.parent.name == hosts.DEFAULT_FOLDER for each in paths):
        paths.append(Path(folders[-1], hosts.DEFAULT_FOLDER, hosts.FILE))  # in an earlier one it would hide the later
    # It is written first and removed last, because containerd fails a pull whose hosts.toml names a missing file.
    wanted[ca_file := Path(folders[0], _AUTHORITY)] = File(authority.encode())
    for path in dict.fromkeys(paths):
        wanted |= _with_hub(path, port, ca_file, *converted.get(path.parent.name, ({}, [])))
    return Plan(wanted, folders)


def undone(config: Path, config_path: tuple[str, ...]) -> Files:
    """Returns containerd's files without the hub's edits, and with any that the operator has made since."""
    found: Files = {}
    for path in (config, *_hosts_files(config_path)):
        content = (files.read(path.resolve()) or File()).content.decode(errors="replace")
        if without_edits(content) != content:
            found |= _holding(path, _own_text(path))
    return found | files.differing(dict.fromkeys(Path(each, _AUTHORITY) for each in config_path))

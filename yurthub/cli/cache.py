"""`yurthub cache`: inspects, verifies and prunes the offline cache, whether or not a hub is running."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from kubewire import limits
from kubewire.api.durations import parse_duration
from kubewire.api.negotiation import Encoding
from kubewire.api.resources import PROTOBUF_TYPES, Resource
from kubewire.codec import protobuf
from kubewire.errors import ConfigError
from kubewire.runtime import flags
from kubewire.runtime.program import print_table, printable
from yurthub import config
from yurthub.cli import journal
from yurthub.cli.install import finding
from yurthub.cli.node.cached import encoding_of, open_snapshot
from yurthub.diskcache import tables
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import Key, Kind

_SETTINGS = ("root-dir", "disk-cache-path", "cache-key-file", "node-name")
_Settings = dict[str, Any]


def run(arguments: Sequence[str]) -> int:
    parser = flags.Parser(prog="yurthub cache", description="Shows, checks and cuts down the offline cache.")
    commands = parser.add_subparsers(required=True, metavar="list | show | events | verify | prune")

    def command(name: str, action: Any, text: str) -> flags.Parser:
        added = commands.add_parser(name, help=text, description=text)
        added.set_defaults(action=action)
        config.add_flags(added, _SETTINGS)
        return added

    listing = command("list", _list, "Lists the entries, with whose they are.")
    listing.flag("-o --output", flags.one_of("text", "json"), "FORMAT", "text or json", default="text")
    showing = command("show", _show, "Prints an entry's objects. Secrets and tokens are never decrypted.")
    showing.add_argument("id", metavar="ID", help="from `yurthub cache list`")
    showing.flag("-o --output", flags.one_of("yaml", "json"), "FORMAT", "yaml or json", default="yaml")
    waiting = command("events", _events, "Counts the Events that wait for the cloud, by author.")
    waiting.flag("-o --output", flags.one_of("text", "json"), "FORMAT", "text or json", default="text")
    command("verify", _verify, "Reads and checks every object. Exits with 1 if any is damaged.")
    pruning = command("prune", _prune, "Removes the given entries, or those that are no longer asked for.")
    pruning.add_argument("ids", metavar="ID", nargs="*", help="from `yurthub cache list`")
    pruning.flag("--unused-for", parse_duration, "DURATION", "of time online (default: the hub's --cache-max-idle)")
    pruning.flag("--dry-run", flags.boolean, "BOOL", "only say what would go", default="false")
    pruning.flag("--force", flags.boolean, "BOOL", "also while the hub cannot reach the cloud", default="false")
    pruning.flag("--events", flags.boolean, "BOOL", "discard the Events that wait, and no entry", default="false")
    switches = ("--dry-run", "--force", "--events")
    # Give these switches a value, or an ID that follows one would be taken as its value.
    parsed = parser.parse([f"{each}=true" if each in switches else each for each in arguments])
    settings = finding.settings_of(parsed)
    settings["cache_key_file"] = finding.cache_key(settings["cache_key_file"], settings["root_dir"])
    return int(parsed.action(parsed, settings))


def _summary(collection: tables.Collection, clock: float) -> dict[str, Any]:
    key = collection.key
    return {
        "id": key.id,
        "kind": key.kind.value,
        "owner": key.owner,
        "resource": key.resource,
        "selection": selection(key),
        "form": key.form,
        "objects": len(collection.held),
        "bytes": tables.size_of(collection),
        "resourceVersion": str(collection.version or ""),
        "idleSeconds": int(max(clock - collection.used, 0)),
        "encrypted": key.sealed,
    }


def _cell(value: object) -> str:
    """Makes a value safe and short for a table. Callers chose some of this text, and it goes to root's terminal."""
    text = printable(str(value)) or "-"
    return text if len(text) <= 60 else f"{text[:57]}..."


def list_entries(folder: Path) -> list[dict[str, Any]]:
    """Returns a summary of each entry of the cache in that folder. Raises ConfigError."""
    with open_snapshot(folder) as sql:
        index = tables.read_index(sql)
    ordered = sorted(index.collections, key=lambda each: (each.key.owner, each.key.resource, each.key))
    return [_summary(each, index.clock) for each in ordered]


def _list(parsed: argparse.Namespace, settings: _Settings) -> int:
    entries = list_entries(settings["disk_cache_path"])
    if parsed.output == "json":
        print(json.dumps({"entries": entries}, indent=2))
        return 0
    columns = ("id", "kind", "owner", "resource", "selection", "objects", "bytes", "resourceVersion")
    rows = [[*(_cell(each[name]) for name in columns), f"{each['idleSeconds'] // 3600}h"] for each in entries]
    print_table([["ID", "KIND", "OWNER", "RESOURCE", "SELECTION", "OBJECTS", "BYTES", "VERSION", "IDLE"], *rows])
    return 0


def _show(parsed: argparse.Namespace, settings: _Settings) -> int:
    with open_snapshot(settings["disk_cache_path"]) as sql:
        index = tables.read_index(sql)
        collection = next((each for each in index.collections if each.key.id == parsed.id), None)
        if collection is None:
            raise ConfigError(f"the cache has no entry {parsed.id[:40]!r}; see `yurthub cache list`")
        names = sorted(collection.held)
        if collection.key.sealed:
            items: list[Any] = [{"name": name, "content": "(redacted)"} for name in names]
        else:
            items = [shown(collection, body) for body in tables.read_bodies(sql, None, collection.key, names).values()]
    whole = _summary(collection, index.clock) | {"items": items}
    print(json.dumps(whole, indent=2) if parsed.output == "json" else yaml.safe_dump(whole, sort_keys=False).rstrip())
    return 0


def _events(parsed: argparse.Namespace, settings: _Settings) -> int:
    authors = journal.authors(settings["disk_cache_path"])
    if parsed.output == "json":
        print(json.dumps({"authors": authors}, indent=2))
    elif authors:
        print_table([["AUTHOR", "EVENTS", "BYTES"], *([_cell(value) for value in each.values()] for each in authors)])
    else:
        print("No Event is waiting.")
    return 0


def _name(key: Key) -> str:
    return " ".join(_cell(each) for each in (key.id, key.kind.value, key.owner, key.resource, selection(key)) if each)


def _verify(_parsed: argparse.Namespace, settings: _Settings) -> int:
    keyring, path = Keyring(settings["cache_key_file"], settings["root_dir"]), settings["disk_cache_path"] / tables.FILE
    if not path.exists():
        raise ConfigError(f"{path}: there is no such file")
    faults = []
    try:
        with open_snapshot(settings["disk_cache_path"]) as sql:
            faults += [f"{_name(key) if key else path}: {fault}" for key, fault in tables.faults(sql, keyring)]
            count = len(tables.read_index(sql).collections)
    except ConfigError as error:
        faults.append(str(error))
    faults += journal.faults(settings["disk_cache_path"])
    print("\n".join(faults) or f"All {count} entries are sound.")
    if Path(f"{path}.damaged").exists():
        print(f"An earlier file was damaged, and is kept as {path}.damaged.")
    return int(bool(faults))


def _prune(parsed: argparse.Namespace, settings: _Settings) -> int:
    if parsed.ids and parsed.unused_for is not None:
        raise ConfigError("give either IDs or --unused-for")
    if parsed.events and (parsed.ids or parsed.unused_for is not None):
        raise ConfigError("--events takes neither IDs nor --unused-for")
    # The other commands start faster without these.
    from yurthub.admin.control_socket import prune_anyhow
    from yurthub.diskcache.maintenance import PruneRequest

    if parsed.events:
        folder = settings["disk_cache_path"]
        if not (parsed.dry_run or journal.remove_unless_in_use(folder)):
            prune_anyhow(settings, PruneRequest(events=True))
        print(f"The Events that were waiting {'would be' if parsed.dry_run else 'are'} discarded.")
        return 0
    pruning = PruneRequest(tuple(parsed.ids), parsed.unused_for, parsed.dry_run, parsed.force)
    with open_snapshot(settings["disk_cache_path"]):
        pass  # reports a bad path, and keeps a mistyped one from being created
    pruned = prune_anyhow(settings, pruning)
    for key in pruned:
        print(_name(key))
    print(
        f"{len(pruned)} {'entry' if len(pruned) == 1 else 'entries'} {'would be ' if pruning.dry_run else ''}removed."
    )
    return 0


def shown(collection: tables.Collection, body: bytes) -> Any:
    """Decodes a stored body for printing. Never call it for an encrypted collection."""
    key = collection.key
    if key.kind in (Kind.MIRROR, Kind.LIST, Kind.OBJECT) and encoding_of(collection) is Encoding.PROTOBUF:
        known = PROTOBUF_TYPES.get(Resource.parse(key.resource)) if " " not in key.form else None
        message = known.kind if known else "AnyObject"
        named = protobuf.converter(message)(protobuf.parse(message, body))
        numbered = {} if known else {name: value for name, value in _numbered(body, 0).items() if name != "1"}
        return msgspec.json.decode(msgspec.json.encode(named)) | numbered
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return _text(body) or f"({len(body)} bytes)"


def selection(key: Key) -> str:
    if key.is_review:
        return key.namespace  # the rest is hashes of tokens, which do not belong in a support bundle
    terms = [term.partition(" ")[2] if key.kind is Kind.LIST else term for term in key.selectors]
    return " ".join(filter(None, ["/".join(filter(None, [key.namespace, key.name])), ",".join(terms)]))


def _text(raw: bytes) -> str | None:
    text = raw.decode(errors="replace")
    return text if "\ufffd" not in text and text[:1] != "\n" and "".join(text.split()).isprintable() else None


def _numbered(raw: bytes, depth: int) -> dict[str, Any]:
    """Decodes protobuf without a schema, keyed by field number. Raises DecodeError.

    Bytes that are not text are taken to be a nested message.
    """
    fields: dict[str, list[Any]] = {}
    found: Any = UnknownFieldSet(Empty.FromString(raw))
    for field in found:
        fields.setdefault(str(field.field_number), []).append(_value(field.data, depth))
    return {number: values if len(values) > 1 else values[0] for number, values in fields.items()}


def _value(data: object, depth: int) -> Any:
    if not isinstance(data, bytes):
        return data if isinstance(data, int) else "(a group)"
    if (text := _text(data)) is not None:
        return text
    try:
        return _numbered(data, depth + 1) if depth < limits.DOCUMENT_DEPTH else "(nested too deeply)"
    except DecodeError:
        return data.decode(errors="backslashreplace")

"""Reads the node's entries straight from the offline cache's file. Only pull secrets are ever decrypted."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.codec.decoding import decode_item
from kubewire.codec.forms import Form
from kubewire.codec.objects import key_of
from kubewire.errors import ConfigError, WireError
from kubewire.runtime.database import open_to_read
from yurthub.cli.node.manifests import Manifest, Object
from yurthub.diskcache import tables
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import NODE, Kind, name_term

_ON_NODE = "field spec.nodeName="


class Cached:
    """A read-only snapshot of the cache's file, which says what kubelet would be served offline."""

    def __init__(self, sql: sqlite3.Connection) -> None:
        self.sql = sql
        self._collections = tables.read_index(sql).collections

    @cached_property
    def _pod_list(self) -> tables.Collection | None:
        def is_kubelets(each: tables.Collection) -> bool:
            selectors = each.key.selectors
            return not each.key.namespace and len(selectors) == 1 and selectors[0].startswith(_ON_NODE)

        return max(filter(is_kubelets, self._of("/v1/pods")), key=lambda each: each.version, default=None)

    @property
    def node_name(self) -> str:
        return self._pod_list.key.selectors[0].removeprefix(_ON_NODE) if self._pod_list else ""

    @cached_property
    def pods(self) -> dict[tuple[str, str], Manifest] | None:
        """The pods in kubelet's cached list, by namespace and name. None if that list is not in the cache."""
        if not self._pod_list:
            return None
        return {each.key: each for each in map(Manifest.of, self._read(self._pod_list, "PodManifest"))}

    def knows(self, resource: str, namespace: str, name: str) -> bool | None:
        """Whether the object exists, as the node would be told offline; None if it would get no answer."""
        found = self._holder(resource, namespace, name)
        return None if found is None else key_of(namespace, name) in found.held

    def get(self, resource: str, namespace: str, name: str, message: str) -> Object | None:
        found, key = self._holder(resource, namespace, name), key_of(namespace, name)
        return self._read(found, message, [key])[0] if found and key in found.held else None

    def secret_data(self, namespace: str, name: str, keyring: Keyring) -> dict[str, str]:
        """Returns a Secret's values in base64. One that is not cached, or cannot be decrypted, has none."""
        found, key = self._holder("/v1/secrets", namespace, name), key_of(namespace, name)
        if found and key in found.held:
            with contextlib.suppress(tables.DamagedError):
                body = tables.read_bodies(self.sql, keyring, found.key, [key])[key]
                data = decode_item(body, encoding_of(found), "PullSecret", dict).get("data") or {}
                return data if isinstance(data, dict) else {each["key"]: each.get("value", "") for each in data}
        return {}

    def everything(self, resource: str, message: str) -> list[Object] | None:
        """Returns all objects of the resource, from the saved mirror or else the newest list across all namespaces."""
        return self._read(found, message) if (found := self._whole(resource)) else None

    def has_all(self, resource: str) -> bool:
        return self._whole(resource) is not None

    def named(self, resource: str, namespace: str, name: str, message: str) -> Object | None:
        """Returns one object of those that `everything` would."""
        found, key = self._whole(resource), key_of(namespace, name)
        return self._read(found, message, [key])[0] if found and key in found.held else None

    def _whole(self, resource: str) -> tables.Collection | None:
        whole = [each for each in self._collections if each.key.resource == resource and not each.key.namespace]
        usable = [each for each in whole if each.key.kind in (Kind.MIRROR, Kind.LIST) and " " not in each.key.form]
        return max(usable, key=lambda each: (each.key.kind is Kind.MIRROR, each.version), default=None)

    def has_read(self, pod: Manifest) -> bool:
        """Whether the cloud has answered a read by that pod's service account through the hub."""
        owner = f"system:serviceaccount:{pod.key[0]}:{pod.spec.get('serviceAccountName', 'default')}"
        return any(each.key.owner == owner for each in self._collections)

    def has_token(self, uid: str, audience: str, seconds: int) -> bool:
        for key in (each.key for each in self._collections if (each.key.kind, each.key.owner) == (Kind.GRANT, NODE)):
            audiences = [term.partition(" ")[2] for term in key.selectors if term.startswith("audience ")]
            if {f"uid {uid}", f"seconds {seconds}"} <= set(key.selectors) and audiences == [audience] * bool(audience):
                return True
        return False

    def _of(self, resource: str) -> list[tables.Collection]:
        mine = [each for each in self._collections if (each.key.owner, each.key.resource) == (NODE, resource)]
        return [each for each in mine if each.key.kind in (Kind.LIST, Kind.OBJECT) and " " not in each.key.form]

    def _holder(self, resource: str, namespace: str, name: str) -> tables.Collection | None:
        def answers(each: tables.Collection) -> bool:
            key = each.key
            if key.kind is Kind.OBJECT:
                return (key.namespace, key.name) == (namespace, name)
            return key.namespace in ("", namespace) and set(key.selectors) <= {name_term(name)}

        return max(filter(answers, self._of(resource)), key=lambda each: each.version, default=None)

    def _read(self, collection: tables.Collection, message: str, names: list[str] | None = None) -> list[Object]:
        encoding = encoding_of(collection)
        bodies = tables.read_bodies(self.sql, None, collection.key, names or sorted(collection.held))
        return [decode_item(body, encoding, message, dict) for body in bodies.values()]


def encoding_of(collection: tables.Collection) -> Encoding:
    """Returns the encoding of a saved mirror, list or object."""
    if collection.key.kind is Kind.MIRROR:
        return Encoding(msgspec.json.decode(collection.about)["shape"]["encoding"])
    return Form.parse(collection.key.form).encoding


@contextlib.contextmanager
def open_snapshot(folder: Path, *also: type[Exception]) -> Iterator[sqlite3.Connection]:
    """Opens one consistent snapshot of the file, whatever a running hub writes meanwhile.

    Raises ConfigError for a damaged file, and for the errors of the kinds in `also`.
    """
    path = folder / tables.FILE
    damage: tuple[type[Exception], ...] = (sqlite3.Error, tables.DamagedError, *also)
    with contextlib.closing(open_to_read(path, tables.FORMAT)) as sql:
        try:
            sql.execute("BEGIN")
            yield sql
        except damage as error:
            raise ConfigError(f"{path}: {error}") from None


@contextlib.contextmanager
def open_cached(folder: Path) -> Iterator[Cached]:
    """As `open_snapshot`, for asking what kubelet would be served. Raises ConfigError."""
    with open_snapshot(folder, WireError) as sql:
        yield Cached(sql)

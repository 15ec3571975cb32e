"""Saves how a bootstrap file says to reach the apiserver, because that file is often removed after the join."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import msgspec

from kubewire.client.kubeconfig import Kubeconfig
from kubewire.client.proxies import Proxy
from yurthub.credentials.files import StateFile

_FORMAT = 1


class _Record(msgspec.Struct, rename="camel"):
    """The content of `route.json`. It is a stored format."""

    format: int
    server_name: str
    proxy: Proxy | None


class SavedRoute:
    """The saved copy of a bootstrap file's proxy and TLS server name."""

    def __init__(self, path: Path) -> None:
        self.file = StateFile(path)

    def keep(self, given: Kubeconfig) -> None:
        record = _Record(_FORMAT, given.server_name, given.proxy)
        self.file.keep(msgspec.json.encode(record) if record.server_name or record.proxy else b"")

    def restored(self, given: Kubeconfig) -> Kubeconfig:
        record = self.file.decoded(_Record)
        if not record or record.format != _FORMAT:
            return given
        return dataclasses.replace(given, server_name=record.server_name, proxy=record.proxy)

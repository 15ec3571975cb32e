"""Passes the node's identity from kubelet to the hub, and back.

Behind the hub kubelet has only a local credential and renews nothing. So the hub starts with kubelet's
certificate, and gets and renews one of its own.
"""

from __future__ import annotations

import dataclasses
import socket
import time
from pathlib import Path

from kubewire.client.kubeconfig import Kubeconfig, load_kubeconfig
from kubewire.errors import ConfigError
from kubewire.pki.pem import KeyPair, Pem, common_name
from poolapi.contract import NODE_PREFIX
from yurthub.cli.install import layout
from yurthub.cli.install.configuration import Written
from yurthub.cli.install.files import File, Files
from yurthub.cli.install.kubelet import Kubelet, cluster_in, flag_value
from yurthub.config import KUBELET_MODE
from yurthub.credentials.files import CertificateFile, HeldCertificate

_TOKENS = ("join-token", "join-token-file")
_HUBS_CERTIFICATE = layout.STATE / "pki" / "node.pem"
_TOO_SHORT_SECONDS = 3600
_SURELY_RENEWED = 0.6
"""The fraction of its lifetime by which a hub with a link has replaced its certificate."""


def _own_kubeconfig(kubelet: Kubelet) -> Path:
    if not kubelet.own_kubeconfig:
        raise ConfigError("kubelet has no --kubeconfig of its own")
    return kubelet.own_kubeconfig


def node_name(kubelet: Kubelet) -> str:
    """Returns the node's name, from kubelet's certificate if possible, since a cloud provider may have chosen it."""
    try:
        pair = load_kubeconfig(_own_kubeconfig(kubelet), need_server=False, may_have_expired=True).key_pair
    except ConfigError:
        pair = None
    if pair and (name := common_name(HeldCertificate.of(pair).leaf.subject)).startswith(NODE_PREFIX):
        return name.removeprefix(NODE_PREFIX)
    return (flag_value(kubelet.arguments, "--hostname-override") or socket.gethostname()).strip().lower()


def settings_from(kubelet: Kubelet, written: Written) -> Written:
    """Returns the settings that the hub needs to act as this node, as defaults for `written`. Raises ConfigError."""
    own, found = _own_kubeconfig(kubelet), {"node-name": node_name(kubelet)}
    if given := written.get("kubeconfig"):
        return found | ({"bootstrap-mode": KUBELET_MODE} if layout.CONFIG.parent / given == own else {})
    if written.get("bootstrap-file") or written.get("bootstrap-mode") == KUBELET_MODE:
        return found
    if any(map(written.get, _TOKENS)):
        return found if written.get("server-addr") else found | {"server-addr": cluster_in(own)["server"]}
    try:
        has_certificate = load_kubeconfig(own, may_have_expired=_HUBS_CERTIFICATE.exists()).key_pair
    except ConfigError as error:
        raise ConfigError(f"kubelet's credential is of no use to a hub, so give --join-token: {error}") from None
    return found | {"bootstrap-file" if has_certificate else "kubeconfig": str(own)}


def for_kubelets_return(kubelet: Kubelet) -> tuple[Kubeconfig, Files]:
    """Returns the kubeconfig that kubelet will use without the hub, and the files to write for that.

    That is kubelet's own credential. If it has expired behind the hub, or is about to, kubelet gets the hub's.
    """
    own = load_kubeconfig(_own_kubeconfig(kubelet), may_have_expired=True)
    if not own.key_pair or HeldCertificate.of(own.key_pair).expires > time.time() + _TOO_SHORT_SECONDS:
        return own, {}
    if not (given := _hubs_in_place_of(own.key_pair)):
        own.key_pair.check()
        return own, {}
    pem = next(Pem(str(path), file.content) for path, file in given.items() if file and file.content)
    return dataclasses.replace(own, key_pair=KeyPair(pem, pem)), given


def until_next_renewal(own: Kubeconfig) -> Files:
    """Returns the files that keep kubelet's own kubeconfig valid until the hub has renewed its certificate again."""
    hubs = CertificateFile(_HUBS_CERTIFICATE).held
    if not (own.key_pair and hubs) or (kubelets := HeldCertificate.of(own.key_pair)).node != hubs.node:
        return {}
    return _hubs_in_place_of(own.key_pair) if kubelets.expires < hubs.after(_SURELY_RENEWED) else {}


def _hubs_in_place_of(pair: KeyPair) -> Files:
    """Returns nothing unless kubelet rotates its certificate: it is then in a dated file, behind a link."""
    current, hubs = Path(pair.certificate.origin), CertificateFile(_HUBS_CERTIFICATE).held
    if not (hubs and pair.certificate == pair.key and current.is_symlink()):
        return {}
    dated, content = (
        current.with_name(time.strftime("kubelet-client-%Y-%m-%d-%H-%M-%S.pem")),
        hubs.pair.certificate.content,
    )
    return {dated: File(content[content.index(b"-----BEGIN") :], 0o600), current: File(link=str(dated))}

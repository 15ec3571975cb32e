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
    pair, hubs = own.key_pair, CertificateFile(_HUBS_CERTIFICATE).held
    if not pair or HeldCertificate.of(pair).expires > time.time() + _TOO_SHORT_SECONDS:
        return own, {}
    # A kubelet that rotates its certificate keeps it with its key in one dated file, behind a symbolic link.
    current = Path(pair.certificate.origin)
    if not (hubs and pair.certificate == pair.key and current.is_symlink()):
        pair.check()
        return own, {}
    dated = current.with_name(time.strftime("kubelet-client-%Y-%m-%d-%H-%M-%S.pem"))
    content = hubs.pair.certificate.content
    pem = Pem(str(dated), content[content.index(b"-----BEGIN") :])
    given: Files = {dated: File(pem.content, 0o600), current: File(link=str(dated))}
    return dataclasses.replace(own, key_pair=KeyPair(pem, pem)), given

"""Decides which credential and CA the node uses: those that it was given, or those that it got by joining."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from pathlib import Path

from kubewire.client.exec_plugin import Issued
from kubewire.client.kubeconfig import Kubeconfig, load_kubeconfig
from kubewire.errors import ConfigError, blaming
from kubewire.pki.pem import KeyPair, Pem, common_name
from kubewire.runtime.documents import read_text
from poolapi.contract import NODE_PREFIX
from yurthub.config import KUBELET_MODE, Settings, join_token
from yurthub.credentials.files import CertificateFile, HeldCertificate, StateFile
from yurthub.credentials.inherited import CLIENT, inherited, kubeadm_authority
from yurthub.credentials.retired import RetiredAuthorities
from yurthub.credentials.route import SavedRoute

TOKEN_CREDENTIAL = "yurthub-join-token"
_KUBELET_CONFIG = Path("/etc/kubernetes/kubelet.conf")
_KUBELET_CA = Path("/etc/kubernetes/pki/ca.crt")
KUBELET_PEM = Path("/var/lib/kubelet/pki/kubelet-client-current.pem")
_NOTHING = Kubeconfig("", None, True, "", None, None, "", ())


class NodeCredential:
    """Assembles the kubeconfig with which the hub acts as the node.

    There are three modes. The hub uses --kubeconfig as it is, `borrows` kubelet's certificate, or `joins` the cluster
    and keeps a certificate of its own.
    """

    def __init__(self, settings: Settings, *, has_run: bool) -> None:
        """A hub that `has_run` before may start with an expired certificate, to serve from disk.

        Raises ConfigError.
        """
        self._settings, self.has_run = settings, has_run
        folder = settings.root_dir / "pki"
        self.borrows = settings.bootstrap_mode == KUBELET_MODE
        """Whether the hub uses kubelet's certificate, and gets its own only if kubelet does not renew that in time."""
        self.joins = not (settings.kubeconfig or self.borrows)
        self.certificate_file = CertificateFile(folder / "node.pem")
        self.authority, self.server = StateFile(folder / "ca.crt", 0o644), StateFile(folder / "server", 0o644)
        self.posted_token, self.recovery_token = StateFile(folder / "join-token"), StateFile(folder / "recovery-token")
        self._route = SavedRoute(folder / "route.json")
        self.retired = RetiredAuthorities(folder / "retired-cas.json")
        self.given = _NOTHING
        self.held: HeldCertificate | None = None
        """The certificate in use."""
        self.issued: Issued | None = None
        """What the kubeconfig's `exec` plugin last gave."""
        if self.joins and not self.own:
            self._check_means_to_join()

    @property
    def files(self) -> list[StateFile]:
        trust = [self.authority, self.retired.file, self.server, self._route.file]
        return [self.certificate_file.file, *trust, self.posted_token, self.recovery_token]

    @property
    def own(self) -> HeldCertificate | None:
        """The certificate that the hub obtained itself. None if it came with a disk cloned from another node."""
        held = self.certificate_file.held
        return held if held and held.node == self._settings.node_name else None

    def load(self) -> Kubeconfig:
        """Returns the kubeconfig to use. It has neither a key pair nor a token until the node has joined.

        Raises ConfigError.
        """
        given = self.given = self._read_given().with_issued(self.issued)
        lent = HeldCertificate.of(given.key_pair) if given.key_pair else None
        if not (self.joins or self.borrows):
            self.held = lent
            return given
        if lent and common_name(lent.leaf.subject) != NODE_PREFIX + self._settings.node_name:
            if self.borrows:
                raise ConfigError(
                    f"{lent.pair.certificate.origin}: is for {lent.node!r}, but this node is "
                    f"{self._settings.node_name!r}; set --node-name, or join again if the disk was cloned"
                )
            lent = None
        if self.borrows:
            self.held = max(filter(None, (lent, self.own)), key=lambda each: each.expires, default=None)
            return dataclasses.replace(given, key_pair=self.held.pair) if self.held else given
        authority = self._known_authority() or self.given_authority()
        self.held = (self.own or lent) if authority else None
        server = given.server or self.server.content.decode().strip()
        if not (server or self._settings.server_addr):
            raise ConfigError("--server-addr is required to join")
        pair = self.held.pair if self.held else None
        return dataclasses.replace(
            given, server=server, authority=authority, verify=True, key_pair=pair, token="", plugin=None
        )

    def keep_route(self) -> None:
        """Saves the bootstrap file's proxy and server name.

        This is not part of `load`, which must write nothing because doctor calls it too.
        """
        if self.joins:
            self._route.keep(self.given)

    def given_authority(self) -> Pem | None:
        """Returns the CA that the configuration provides, without any that the cluster has retired.

        With CA hashes, that is the matching part of the bootstrap file's CA; raises ConfigError if none of it matches.
        Without hashes, it is the bootstrap file's CA, or else kubeadm's.
        """
        authority, pins = self.given.authority, self._settings.discovery_token_ca_cert_hash
        if not pins:
            found = authority or kubeadm_authority()
        elif not authority:
            return None
        elif not (found := authority.pinned(pins)):
            raise ConfigError(f"{authority.origin}: {mismatch(authority)}")
        return found and self.retired.without_them(found)

    def tokens(self) -> list[str]:
        """Returns the join tokens that are available, the one most likely to work first."""
        found = [self.posted_token.content.decode().strip()]
        if path := self._token_file():
            with contextlib.suppress(ConfigError):
                found.append(_read_token(path))
        return list(dict.fromkeys(filter(None, [*found, self._settings.join_token, self.given.token])))

    def _token_file(self) -> Path | None:
        folder = os.environ.get("CREDENTIALS_DIRECTORY")
        passed = Path(folder, TOKEN_CREDENTIAL) if folder else None
        return self._settings.join_token_file or (passed if passed and os.path.exists(passed) else None)

    def _known_authority(self) -> Pem | None:
        with contextlib.suppress(ConfigError):
            self.authority.pem.certificates()
            return self.authority.pem
        return None

    def _check_means_to_join(self) -> None:
        settings = self._settings
        if path := self._token_file():
            _read_token(path)
        self.given = self._read_given()
        if not (self.tokens() or self.given.key_pair or self.given.plugin or self.certificate_file.held):
            raise ConfigError("one of --kubeconfig, --join-token, --join-token-file and --bootstrap-file is required")
        trusts = settings.discovery_token_ca_cert_hash or settings.discovery_token_unsafe_skip_ca_verification
        if not (trusts or self.given_authority() or self._known_authority()):
            raise ConfigError(
                "--discovery-token-ca-cert-hash is required to join, so that the token goes to no other server; "
                "`kubeadm token create --print-join-command` prints it"
            )

    def _read_given(self) -> Kubeconfig:
        settings = self._settings
        need_server = not settings.server_addr
        if settings.kubeconfig:
            lenient = self.has_run or self.borrows
            return load_kubeconfig(settings.kubeconfig, need_server=need_server, may_have_expired=lenient)
        if self.borrows:
            return _kubelets_own(need_server=need_server)
        left = inherited(settings, CLIENT)
        try:
            path = settings.bootstrap_file
            given = load_kubeconfig(path, need_server=need_server, may_have_expired=True) if path else _NOTHING
        except ConfigError:
            if not (path and (self.own or left)):
                raise
            # A bootstrap file is often removed after the join. Fall back on what was last read from it: `self.given`,
            # which may be newer than the saved route.
            last = self.given if self.given.files else self._route.restored(_NOTHING)
            given = dataclasses.replace(last, key_pair=None, token="", files=(path,))
        return dataclasses.replace(given, key_pair=left.pair) if left and not given.key_pair else given


def mismatch(authority: Pem) -> str:
    return f"the cluster's CA is {', '.join(sorted(authority.pins()))}, which is not a --discovery-token-ca-cert-hash"


def _read_token(path: Path) -> str:
    with blaming(path, ValueError):
        return (text := read_text(path).strip()) and join_token(text)


def _kubelets_own(*, need_server: bool) -> Kubeconfig:
    """Loads kubelet's certificate and CA from kubeadm's paths.

    With --server-addr, kubelet's kubeconfig is not read, as it may point at the hub.
    """
    base = load_kubeconfig(_KUBELET_CONFIG, may_have_expired=True) if need_server else _NOTHING
    pem, files = Pem.read(KUBELET_PEM), (*base.files, _KUBELET_CA, KUBELET_PEM)
    return dataclasses.replace(base, authority=Pem.read(_KUBELET_CA), key_pair=KeyPair(pem, pem), files=files)

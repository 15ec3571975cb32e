"""Runs the cloud: real etcd and kube-apiserver, with credentials for them."""

from __future__ import annotations

import base64
import itertools
import json
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import NameOID

from kubewire.pki.authority import Authority, host_name
from kubewire.pki.pem import key_pem
from lab.api import Api
from lab.etcd import Etcd, start_etcd
from lab.processes import Daemon, Outcome, as_flags, eventually, free_port, run
from lab.programs import program

NODE_RBAC = Path(__file__).parent.parent / "docs" / "rbac.yaml"
SERVICE_RANGE = "10.96.0.0/16"
_CONTROLLERS = ("endpointslice", "endpoint", "serviceaccount", "root-ca-cert-publisher", "garbagecollector")
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["ResponseStarted", "ResponseComplete"],
    "rules": [{"level": "None", "userGroups": ["system:masters"]}, {"level": "Metadata"}],
}


@dataclass(frozen=True)
class Identity:
    """Names the files of a certificate and its key."""

    certificate: Path
    key: Path

    def embedded(self) -> dict[str, str]:
        return {"client-certificate-data": _base64(self.certificate), "client-key-data": _base64(self.key)}


def client_tls(authority: Path, identity: Identity | None) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile=authority)
    if identity:
        tls.load_cert_chain(identity.certificate, identity.key)
    return tls


def _base64(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()


@dataclass(frozen=True)
class AuditEvent:
    """Describes one request from the apiserver's audit log."""

    at: float
    user: str
    agent: str
    verb: str
    resource: str
    name: str
    uri: str


class Cluster:
    """Runs one control plane, and issues its certificates, kubeconfigs and clients."""

    def __init__(self, folder: Path, stack: AsyncExitStack) -> None:
        self.folder, self._stack = folder, stack
        self.authority = Authority.create("lab cluster")
        self.ca_file = folder / "ca.crt"
        self.ca_file.write_bytes(self.authority.pem)
        self.ca_key_file = folder / "ca.key"
        self.ca_key_file.write_bytes(key_pem(self.authority.key))
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.make_admin()
        self.node_numbers = itertools.count(1)
        """Numbers the real nodes, which derive their addresses from that."""
        self.etcd: Etcd
        self.apiserver: Daemon

    def make_admin(self) -> None:
        """Makes the admin's certificate, client and kubeconfig. Call it again after changing `authority`."""
        self._admin = self.identity("admin", "system:masters")
        self.admin = self.client(self._admin)
        self.admin_kubeconfig = self.kubeconfig(self.folder / "admin.kubeconfig", self.url, self._admin.embedded())

    def on_close(self, closing: Callable[[], Awaitable[object]]) -> None:
        self._stack.push_async_callback(closing)

    def identity(self, user: str, *groups: str, hosts: tuple[str, ...] = (), days: int = 7) -> Identity:
        names = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group) for group in groups]
        subject = x509.Name([*names, x509.NameAttribute(NameOID.COMMON_NAME, user, _validate=False)])
        life = timedelta(days=365 if hosts else days)
        certificate, key = self.authority.issue(subject, [host_name(host) for host in hosts], life, serves=bool(hosts))
        stem = self.folder / f"identity-{len(list(self.folder.glob('identity-*.crt')))}"
        made = Identity(stem.with_suffix(".crt"), stem.with_suffix(".key"))
        made.certificate.write_bytes(certificate)
        made.key.write_bytes(key)
        return made

    def server_tls(self) -> ssl.SSLContext:
        """Returns a TLS context for a server on loopback that the cluster's clients trust."""
        identity, tls = self.identity("server", hosts=("127.0.0.1",)), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(identity.certificate, identity.key)
        return tls

    def node_identity(self, node: str, days: int = 7) -> Identity:
        return self.identity(f"system:node:{node}", "system:nodes", days=days)

    def kubeconfig(self, path: Path, server: str, user: dict[str, str], cluster: dict[str, str] | None = None) -> Path:
        about = {"server": server, "certificate-authority-data": _base64(self.ca_file)} | (cluster or {})
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": about}],
            "users": [{"name": "lab", "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        }
        path.write_text(yaml.safe_dump(document))
        return path

    def client(self, identity: Identity | None, url: str | None = None) -> Api:
        """Returns a client, which is closed with the cluster."""
        api = Api(url or self.url, client_tls(self.ca_file, identity))
        self._stack.push_async_callback(api.close)
        return api

    async def kubectl(self, *arguments: object, kubeconfig: Path | None = None, stdin: str = "") -> Outcome:
        return await run(*await self.kubectl_command(kubeconfig or self.admin_kubeconfig), *arguments, stdin=stdin)

    async def kubectl_command(self, kubeconfig: Path) -> list[object]:
        return [await program("kubectl"), "--kubeconfig", kubeconfig, "--cache-dir", self.folder / "kubectl"]

    async def create_namespace(self, name: str) -> str:
        await self.admin.write("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        return name

    def audited(self) -> list[AuditEvent]:
        """Returns every request so far, except the admin's."""
        found = []
        for path in sorted(self.folder.glob("audit-*.log")):
            for line in path.read_text().split("\n")[:-1]:
                event = json.loads(line)
                about = event.get("objectRef", {})
                at = datetime.fromisoformat(event["requestReceivedTimestamp"]).timestamp()
                who = (event["user"].get("username", ""), event.get("userAgent", ""))
                what = (event["verb"], about.get("resource", ""), about.get("name", ""), event["requestURI"])
                found.append(AuditEvent(at, *who, *what))
        return found

    async def start_apiserver(self, port: int, *extra: str, etcd_url: str = "") -> Daemon:
        serving = self.identity("apiserver", hosts=("127.0.0.1", "localhost", "10.96.0.1"))
        signing_key, policy = self.folder / "service-accounts.key", self.folder / "audit.json"
        if not signing_key.exists():
            key = ec.generate_private_key(ec.SECP256R1())
            signing_key.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption()))
            policy.write_text(json.dumps(_AUDIT_POLICY))
        settings = {
            "etcd-servers": etcd_url or self.etcd.urls[0],
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "tls-cert-file": serving.certificate,
            "tls-private-key-file": serving.key,
            "client-ca-file": self.ca_file,
            "authorization-mode": "Node,RBAC",
            "enable-admission-plugins": "NodeRestriction",
            "enable-bootstrap-token-auth": "true",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": signing_key,
            "service-account-signing-key-file": signing_key,
            "service-cluster-ip-range": SERVICE_RANGE,
            "kubelet-client-certificate": self._admin.certificate,
            "kubelet-client-key": self._admin.key,
            "audit-policy-file": policy,
            "audit-log-path": self.folder / f"audit-{port}.log",
        }
        binary = await program("kube-apiserver")
        api = self.client(self._admin, f"https://127.0.0.1:{port}")
        daemon = Daemon(
            self.folder / f"apiserver-{port}.log", binary, *as_flags(settings), *extra, ready=lambda: _is_ready(api)
        )
        self._stack.push_async_callback(daemon.kill)
        await daemon.start()
        return daemon

    async def start_controllers(self, *more: str, flags: Sequence[str] = ()) -> Daemon:
        """Starts kube-controller-manager with what pods and Services need, and the controllers named in `more`.

        It acts on the whole cluster, so a test that wants it needs a cluster of its own.
        """
        settings = {
            "kubeconfig": self.admin_kubeconfig,
            "controllers": ",".join((*_CONTROLLERS, *more)),
            "root-ca-file": self.ca_file,
            "cluster-signing-cert-file": self.ca_file,
            "cluster-signing-key-file": self.ca_key_file,
            "service-account-private-key-file": self.folder / "service-accounts.key",
            "leader-elect": "false",
            "secure-port": 0,
        }

        async def at_work() -> bool:
            made = ("serviceaccounts/default", "configmaps/kube-root-ca.crt")
            return all([(await self.admin.get(f"/api/v1/namespaces/default/{each}")).status == 200 for each in made])

        binary = await program("kube-controller-manager")
        daemon = Daemon(self.folder / "controllers.log", binary, *as_flags(settings), *flags, ready=at_work)
        self._stack.push_async_callback(daemon.kill)
        await daemon.start()
        return daemon

    async def start_scheduler(self) -> None:
        settings = {"kubeconfig": self.admin_kubeconfig, "leader-elect": "false", "secure-port": 0}
        daemon = Daemon(self.folder / "scheduler.log", await program("kube-scheduler"), *as_flags(settings))
        self._stack.push_async_callback(daemon.kill)
        await daemon.start()

    async def restart_apiserver(self) -> None:
        """Kills and restarts the apiserver, which loses its watch cache's history."""
        await self.apiserver.kill()
        await self.apiserver.start()

    async def restore(self, snapshot: Path | None) -> None:
        """Restores a snapshot from `etcd.snapshot`, so the cluster's resourceVersions go back."""
        await self.apiserver.kill()
        await self.etcd.restore(snapshot)
        await self.restart_apiserver()

    async def rebuild(self) -> None:
        """Replaces the cluster by an empty one with the same address and CA."""
        await self.restore(None)
        await self.allow_pool_scope_reads()

    async def allow_pool_scope_reads(self) -> None:
        """Applies the nodes' RBAC, except what only the filters need: their tests grant or withhold that."""
        (
            await self.kubectl(
                "create", "--validate=false", "-l", "app.kubernetes.io/component!=filters", "-f", NODE_RBAC
            )
        ).checked()
        await self.wait_for_access("system:node:any", ["system:nodes"], {"verb": "list", "resource": "endpoints"})

    async def wait_for_access(
        self, user: str, groups: list[str], attributes: dict[str, str], allowed: bool = True
    ) -> None:
        """Waits until a change of RBAC has reached the authorizer."""
        review = {"spec": {"user": user, "groups": groups, "resourceAttributes": attributes}}

        async def decided() -> bool:
            answer = await self.admin.write("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)
            return bool(answer["status"]["allowed"] == allowed)

        await eventually(decided, f"the access of {user} to change")


async def _is_ready(api: Api) -> bool:
    needed = ("/readyz", "/api/v1/namespaces/default/services/kubernetes")
    return all([(await api.get(path)).status == 200 for path in needed])


@asynccontextmanager
async def start_cluster(
    folder: Path, *apiserver_flags: str, etcd: Path | None = None, etcd_flags: Sequence[str] = ()
) -> AsyncIterator[Cluster]:
    async with AsyncExitStack() as stack:
        folder.mkdir(parents=True, exist_ok=True)
        cluster = Cluster(folder, stack)
        cluster.etcd = await stack.enter_async_context(start_etcd(folder / "etcd", binary=etcd, flags=etcd_flags))
        cluster.apiserver = await cluster.start_apiserver(cluster.port, *apiserver_flags)
        await cluster.allow_pool_scope_reads()
        yield cluster

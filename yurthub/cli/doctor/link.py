"""Checks the connection to the cloud: DNS, the port, the proxy, the clock and the CA."""

from __future__ import annotations

from datetime import UTC, datetime

from kubewire.api.resources import parse_ip
from kubewire.runtime import flags
from yurthub.cli.doctor.findings import CannotTell, Findings, fault, ok, warning
from yurthub.cli.doctor.node import Node
from yurthub.cli.doctor.ways import Step
from yurthub.cli.install import environment, layout
from yurthub.cli.install.kubelet import Kubelet

_NOTICEABLE_SECONDS = 30
_HARMFUL_SECONDS = 300  # new certificates are dated five minutes back
_SET_THE_CLOCK = "Run `timedatectl set-ntp true`, and check that the site lets NTP out. Or set it with `date --set`."


def dns(node: Node) -> Findings:
    for way in node.ways:
        host, _ = way.first_hop
        if way.ends_at is Step.NAME:
            fix = "Check /etc/resolv.conf and the site's DNS server, or put the name in /etc/hosts."
            yield fault(f"DNS does not resolve {host}: {way.cause}", fix)
        else:
            yield ok(f"{host} needs no DNS" if parse_ip(host) else f"{host} resolves")


def connection(node: Node) -> Findings:
    for way in node.ways_that_reach(Step.PORT):
        hop, whose = flags.authority(*way.first_hop), "proxy" if way.server.endpoint.proxy else "apiserver"
        if way.ends_at is Step.PORT:
            fix = f"Check that the {whose} listens there, and that routes and firewalls let this node reach it."
            yield fault(f"the {whose}'s port {hop} is closed or out of reach: {way.cause}", fix)
        elif way.ends_at is Step.ANSWER:
            fix = "Check the address, and any load balancer or firewall on the way. A wrong MTU also does this."
            yield fault(f"{hop} is open, but no apiserver answers: {way.cause}", fix)
        else:
            yield ok(f"the {whose}'s port {hop} is open")


def proxy(node: Node) -> Findings:
    where = f"HTTPS_PROXY in {layout.ENVIRONMENT} (or the kubeconfig's proxy-url)"
    for way in node.ways:
        used = way.server.endpoint.proxy
        if not used:
            yield ok(f"none is used for {way.server.endpoint}")
        elif way.ends_at > Step.PROXY:
            yield ok(f"{used} does not refuse the hub")
        elif way.ends_at is Step.PROXY and any(each in way.cause for each in ("answered 407", "answered 401", "uth")):
            wanted = "refuses the user and password" if used.user else "wants a user and password"
            fix = f"Set {where} to {used.scheme}://USER:PASSWORD@{flags.authority(used.host, used.port)}, "
            yield fault(f"the proxy {wanted}: {way.cause}", fix + "with special characters percent-encoded.")
        elif way.ends_at is Step.PROXY:
            fix = f"Have the proxy allow CONNECT to {way.server.endpoint.authority}, or put that in NO_PROXY."
            yield fault(f"the proxy makes no tunnel: {way.cause}", fix)
    kubelets = environment.proxy_settings(kubelet.environment) if (kubelet := Kubelet.running()) else {}
    if kubelets and kubelets != environment.proxy_settings(node.environment):
        yield warning(
            "kubelet has other proxy settings than the hub", f"If kubelet's are right, set {where} as they are."
        )
    if all(way.server.endpoint.proxy and way.ends_at < Step.PROXY for way in node.ways):
        raise CannotTell("the proxy is not reached")


def _span(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def clock(node: Node) -> Findings:
    if (ahead := node.clock_ahead) is None:
        # Without the cloud, only a clock that has gone back can be seen.
        written = max((each.stat().st_mtime for each in (layout.RECORD, layout.CONFIG) if each.exists()), default=0)
        if (behind := written - datetime.now(UTC).timestamp()) < _HARMFUL_SECONDS:
            raise CannotTell("there is no cloud to compare it with")
        yield fault(f"the clock is wrong: it shows {_span(behind)} before the hub was installed", _SET_THE_CLOCK)
    elif abs(ahead) < _NOTICEABLE_SECONDS:
        yield ok(f"it is within {_NOTICEABLE_SECONDS} seconds of the cloud's")
    else:
        message = f"the clock is {_span(abs(ahead))} {'ahead of' if ahead > 0 else 'behind'} the cloud's"
        yield (fault if abs(ahead) > _HARMFUL_SECONDS else warning)(message, _SET_THE_CLOCK)


def authority(node: Node) -> Findings:
    for way in node.ways_that_reach(Step.TRUST):
        kubeconfig = way.server.kubeconfig
        origin = kubeconfig.authority.origin if kubeconfig.authority else "the machine's own CAs"
        if node.credential.joins and not kubeconfig.authority:
            if "ca-cert-hash" not in (said := "; ".join(node.status["problems"])):
                raise CannotTell("the hub has not found the cluster's CA yet")
            yield fault(f"wrong CA: {said}", "Give the hash that `kubeadm token create --print-join-command` prints.")
        elif not kubeconfig.verify:
            yield warning("the apiserver's certificate is not checked", "Give the hub the cluster's CA.")
        elif way.ends_at is Step.DONE:
            yield ok(f"{way.server.endpoint} has a certificate from the cluster's CA")
        elif "has expired" in way.cause:
            if abs(way.clock_ahead or 0) > _NOTICEABLE_SECONDS:
                raise CannotTell("with a wrong clock, the apiserver's certificate is out of its dates")
            yield fault(way.cause, "Renew the apiserver's certificate, as with `kubeadm certs renew apiserver`.")
        elif "mismatch" in way.cause:
            yield fault(way.cause, "Use an address that its certificate names, or add this one to it (certSANs).")
        else:
            fix = (
                "If the cluster's CA has changed, give `yurthub install` a new --join-token and "
                "--discovery-token-ca-cert-hash. If not, something on the way opens TLS: exempt the apiserver there."
            )
            yield fault(f"wrong CA: {way.server.endpoint} has a certificate that is not signed by {origin}", fix)

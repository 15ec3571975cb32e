"""The controller that answers CertificateSigningRequests."""

from __future__ import annotations

import base64
import contextlib
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from urllib.parse import quote

from coordinator.manager.authority import pool_authority
from coordinator.manager.controller import Controller
from coordinator.manager.node_keys import NodeKeys
from coordinator.manager.policy import ClusterFacts, Decision, NodeKey, Outcome, judge, parse_request
from coordinator.manager.state import ClusterState
from kubewire.api.durations import parse_duration
from kubewire.client.rest import Object
from kubewire.errors import ConfigError
from kubewire.pki.pem import PEM, Pem, common_name
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Pacer
from poolapi import contract
from poolapi.identity import pool_subject

_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
_JOINING = {
    "verb": "create",
    "group": "certificates.k8s.io",
    "resource": "certificatesigningrequests",
    "subresource": "nodeclient",
}


class Approver(Controller):
    """Approves or denies CSRs as `policy` decides, and issues the certificates of the manager's own two signers."""

    name = "approver"

    def __init__(self, state: ClusterState, may_act: Callable[[], bool]) -> None:
        super().__init__(state, may_act)
        self.answers: Counter[tuple[str, str]] = Counter()
        """Counts the answers given, by signer and answer."""
        self._keys = NodeKeys(state)

    async def reconcile(self) -> None:
        pacer = Pacer()
        for name, request in list(self._state.requests.items.items()):
            status = request.get("status") or {}
            conditions = {each["type"] for each in status.get("conditions") or ()}
            ours_to_sign = request["spec"]["signerName"] in (contract.POOL_SIGNER, contract.KEY_SIGNER)
            if not (status.get("certificate") or conditions & {"Denied", "Failed"}):
                with self._working_on(f"CSR {name}"):
                    if "Approved" not in conditions:
                        await self._answer(request)
                    elif ours_to_sign:
                        await self._sign(request)
                await pacer.breathe()

    def _facts(self) -> ClusterFacts:
        state, authorities = self._state, []
        for found in state.root_ca.items.values():
            with contextlib.suppress(ConfigError):
                authorities = Pem("", (found.get("data") or {}).get("ca.crt", "").encode()).certificates()
        names = state.settings.service_names(next(iter(state.service.items.values()), {}))
        return ClusterFacts(state.settings, state.nodes.items, names, authorities, time.time(), self._keys.get)

    async def _answer(self, request: Object) -> None:
        decision = judge(request, self._facts())
        if decision.outcome is Outcome.APPROVE_IF_MAY_JOIN and not await self._may_join(request["spec"]):
            decision = Decision(Outcome.DENY, "the token may not have nodes' certificates approved")
        if decision.outcome is not Outcome.LEAVE:
            answer = "Denied" if decision.outcome is Outcome.DENY else "Approved"
            await self._add_condition(request, "approval", answer, decision.message)

    async def _may_join(self, spec: Object) -> bool:
        who = {"user": spec["username"], "groups": spec.get("groups"), "extra": spec.get("extra")}
        review = await self._state.client.call("POST", _REVIEWS, {"spec": who | {"resourceAttributes": _JOINING}})
        return bool(review["status"].get("allowed"))

    async def _sign(self, request: Object) -> None:
        """Issues the certificate for an approved CSR.

        The policy is checked again: someone else may have approved the CSR, or the Node may have gone since.
        """
        decision, authority = judge(request, self._facts()), pool_authority(self._state)
        if decision.outcome is Outcome.DENY:
            await self._add_condition(request, "status", "Failed", decision.message)
        elif held := decision.confirmed:
            await self._keys.put(common_name(held.subject).removeprefix(contract.NODE_PREFIX), NodeKey.of(held))
            await self._issue(request, held.public_bytes(PEM))
        elif decision.member and authority:
            longest = parse_duration(self._state.settings.pool_certificate_lifetime)
            life = timedelta(seconds=min(request["spec"].get("expirationSeconds") or longest, longest))
            key, member = parse_request(request).public_key(), decision.member
            await self._issue(request, authority.sign(key, pool_subject(member), [member.name], life, serves=False))

    async def _issue(self, request: Object, certificate: bytes) -> None:
        await self._write(request, "status", {"certificate": base64.b64encode(certificate).decode()})
        self.answers[request["spec"]["signerName"], "signed"] += 1

    async def _add_condition(self, request: Object, subresource: str, kind: str, message: str) -> None:
        condition = {"type": kind, "status": "True", "reason": f"YurthubManager{kind}", "message": message}
        earlier = (request.get("status") or {}).get("conditions") or ()
        await self._write(request, subresource, {"conditions": [*earlier, condition]})
        self.answers[request["spec"]["signerName"], kind.lower()] += 1
        log.info("answered a request", request=request["metadata"]["name"], answer=kind.lower(), why=message)

    async def _write(self, request: Object, subresource: str, status: Object) -> None:
        path = f"{contract.CSRS}/{quote(request['metadata']['name'], safe='')}/{subresource}"
        written = await self._state.client.call(
            "PUT", path, request | {"status": (request.get("status") or {}) | status}
        )
        self._state.requests.absorb(written)

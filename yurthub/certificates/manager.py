"""The renewal loop that the node, serving and pool certificates share."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Hashable

from kubewire.errors import PEER_ERRORS, describe
from kubewire.pki.pem import Pem, issued_by
from kubewire.runtime.clock import rfc3339
from kubewire.runtime.logs import FailureLog, log
from kubewire.runtime.tasks import Backoff, Signal, first_of
from poolapi.contract import CertificateSpec
from yurthub.certificates.csr import CertificateRequester, RefusedError, purpose_of
from yurthub.config import Settings
from yurthub.credentials.files import CertificateFile, HeldCertificate, StateFile
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link
from yurthub.upstream.published import PublishedSettings

_LOOK_SECONDS = 30.0  # the clock may be set at any time
_SOONEST_SECONDS = 1.0
_HOUR = 3600.0
_LATE = 0.9


class CertificateManager(ABC):
    """Keeps one certificate current: it requests one when it is missing or due, or when its spec or CA changes.

    It is the counterpart of client-go's certificate manager. A subclass says what to request in `_spec`, and puts a new
    certificate to use in `_take_up`.
    """

    _longest_pause = 600.0
    """The longest back-off after a refusal, in seconds."""

    def __init__(
        self,
        kind: str,
        certificate_file: CertificateFile,
        settings: Settings,
        cloud: CloudClient,
        link: Link,
        published: PublishedSettings,
    ) -> None:
        self.kind, self._certificate_file, self._settings = kind, certificate_file, settings
        self._cloud, self._link, self._published = cloud, link, published
        self.changed = Signal(link.changed, published.changed)
        self._failures = FailureLog("a certificate cannot be had")
        """Notified when the certificate changes, or anything that decides which one is wanted."""
        self._requester = CertificateRequester(kind, certificate_file, settings.certificate_lifetime, self._report)
        self.reason = ""
        """Why the certificate that is wanted has not come yet."""

    @property
    @abstractmethod
    def held(self) -> HeldCertificate | None:
        """The certificate in use."""

    @abstractmethod
    def _spec(self) -> CertificateSpec | None:
        """Returns what the certificate should contain, or None while that is not known."""

    @abstractmethod
    def _take_up(self) -> None: ...

    def _authority(self) -> Pem | None:
        return self._cloud.authority

    def _files(self) -> list[StateFile]:
        return [self._certificate_file.file]

    @property
    def expired(self) -> bool:
        return bool(self.held and self.held.expires <= self._cloud.time)

    @property
    def problem(self) -> str:
        held, why = self.held, f": {self.reason}" if self.reason else ""
        if held and self.expired:
            return f"the {self.kind} certificate expired at {rfc3339(held.expires)}{why}"
        if held and why and self._cloud.time > held.after(_LATE):
            return f"the {self.kind} certificate expires at {rfc3339(held.expires)}{why}"
        return next((each.problem for each in self._files() if each.problem and held), "")

    def status(self) -> dict[str, object]:
        held = self.held
        return {
            "state": "missing" if not held else "expired" if self.expired else "valid",
            "notAfter": held and rfc3339(held.expires),
            "renewAt": rfc3339(self._due(held)) if held else None,
            "reason": self.reason,
        }

    async def run(self) -> None:
        failures, refusals, repeats = Backoff(0.5, 60), Backoff(5, self._longest_pause), Backoff(_SOONEST_SECONDS, 600)
        while True:
            for file in self._files():
                file.retry()
            situation, pause = self._situation(), self._seconds_left()
            if pause > 0:
                self.reason = ""
                repeats.reset()
            elif not self._can_ask():
                self.reason, pause = self._link.problem, _LOOK_SECONDS
            else:
                try:
                    before = self._certificate_file.held
                    await first_of(self._renew(), self._until_changed(situation))
                    failures.reset()
                    refusals.reset()
                    # Back off if the signer's certificates are unusable or due at once, so as not to ask every second.
                    again = self._certificate_file.held is not before and self._seconds_left() <= 0
                    await asyncio.sleep(repeats.delay() if again else _SOONEST_SECONDS)
                    continue
                except (RefusedError, *PEER_ERRORS) as error:
                    self._failures.note(describe(error), goes_on=self.reason, certificate=self.kind)
                    self._report(describe(error))
                    refused = isinstance(error, RefusedError) or getattr(error, "code", 0) == 403
                    pause = (refusals if refused else failures).delay()
            await self.changed.until(lambda: self._situation() != situation, pause)  # noqa: B023

    def _can_ask(self) -> bool:
        return self._link.healthy

    def _situation(self) -> Hashable:
        """Returns the inputs of the renewal loop. A change in them interrupts any wait or request."""
        return self._spec(), self._authority(), self._can_ask()

    async def _until_changed(self, situation: Hashable) -> None:
        await self.changed.until(lambda: self._situation() != situation)

    def _purpose(self, spec: CertificateSpec) -> str:
        return purpose_of(spec, self._authority())

    def _seconds_left(self) -> float:
        spec, held = self._spec(), self.held
        if not spec:
            return _LOOK_SECONDS
        if not held or held.purpose != self._purpose(spec):
            return 0
        return min(self._due(held) - self._cloud.time, _LOOK_SECONDS)

    def _due(self, held: HeldCertificate) -> float:
        # During a CA rotation the signer switches to the new CA unannounced, so renew hourly until that one has signed.
        authority = self._authority()
        known = authority.certificates() if authority else []
        signers = [each for each in known if issued_by(held.leaf, each)]
        newest = max(known, key=lambda each: each.not_valid_before_utc, default=None)
        return min(held.due, held.issued + _HOUR) if signers and newest not in signers else held.due

    async def _renew(self) -> None:
        spec = self._spec()
        assert spec
        self._got(await self._requester.obtain(self._cloud, spec, self._purpose(spec)))

    def _got(self, held: HeldCertificate) -> None:
        log.info("got a certificate", certificate=self.kind, expires=rfc3339(held.expires))
        self.reason = ""
        self._take_up()
        self.changed.notify()

    def _report(self, reason: str) -> None:
        self.reason = reason
        self.changed.notify()

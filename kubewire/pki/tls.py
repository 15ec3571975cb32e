"""Builds TLS contexts, and checks certificates' expiry by this program's own clock in place of the machine's."""

from __future__ import annotations

import contextlib
import math
import ssl
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm

from kubewire.pki.pem import PEM, KeyPair, Pem

_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which `ssl` does not name


def _trust(context: ssl.SSLContext, authority: Pem) -> None:
    context.load_verify_locations(cadata="".join(each.public_bytes(PEM).decode() for each in authority.certificates()))
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as in Go, an intermediate CA can be the anchor


def client_context(authority: Pem | None, own: KeyPair | None, *, verify: bool = True) -> ssl.SSLContext:
    """Builds a client's context. With no `authority`, it trusts the machine's own CAs."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif authority:
        _trust(context, authority)
    else:
        context.load_default_certs()
    if own:
        own.load_into(context)
    return context


def server_context(clients: Iterable[Pem], own: KeyPair, verify: ssl.VerifyMode = ssl.CERT_REQUIRED) -> ssl.SSLContext:
    """Builds a server's context. `clients` are the CAs that client certificates are verified against."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = verify
    for authority in clients:
        _trust(context, authority)
    own.load_into(context)
    return context


def disable_date_check(context: ssl.SSLContext) -> ssl.SSLContext:
    """Turns off OpenSSL's check of validity dates, which would use the machine's clock.

    Whoever uses this context must call `check_expiry` with the `peer_expiry` of each connection.
    """
    context.verify_flags |= _NO_CHECK_TIME
    return context


def peer_expiry(tls: ssl.SSLObject) -> float:
    """Returns the earliest expiry time in the peer's verified chain, or infinity if the context verifies nothing."""
    if tls.context.verify_mode == ssl.CERT_NONE:
        return math.inf
    # Public only from Python 3.13.
    chain = tls._sslobj.get_verified_chain()  # type: ignore[attr-defined]
    if not chain:
        return 0
    ends = [float(ssl.cert_time_to_seconds(each.get_info()["notAfter"])) for each in chain]
    if len(chain) > 1 and ends[-1] == min(ends):
        ends[-1] = max([ends[-1], *_ends_of_renewals(chain[-1].public_bytes().encode(), tls.context)])
    return min(ends)


def _ends_of_renewals(anchor: bytes, context: ssl.SSLContext) -> Iterator[float]:
    """Yields the expiry times of the trusted CAs that have the anchor's subject and key.

    With its date check off, OpenSSL may have chosen the older of a renewed CA's two certificates.
    """
    for trusted in context.get_ca_certs(binary_form=True):
        with contextlib.suppress(ValueError, UnsupportedAlgorithm):
            one, other = x509.load_der_x509_certificate(trusted), x509.load_pem_x509_certificate(anchor)
            if one.subject == other.subject and one.public_key() == other.public_key():
                yield one.not_valid_after_utc.timestamp()


def check_expiry(end: float, now: float) -> None:
    """Raises SSLCertVerificationError if the expiry time `end` has passed.

    A certificate that is not valid yet passes: its CA has signed it, so it is this machine's clock that is behind.
    """
    if end < now:
        ended, today = (f"{datetime.fromtimestamp(each, UTC):%Y-%m-%d %H:%M} UTC" for each in (end, now))
        error = ssl.SSLCertVerificationError()
        error.verify_message = f"certificate has expired on {ended}, and here it is {today}"
        raise error


class ReloadableContext:
    """A server's TLS context whose certificate and client CAs can change while it listens. Listen with `front`."""

    def __init__(self) -> None:
        self.front = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.front.num_tickets = 0  # a resumed session would skip the check against a CA that has changed
        self.front.options |= ssl.OP_NO_TICKET
        self.front.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a connection keeps the flags that it began with
        self._made_of: tuple[KeyPair | None, Sequence[Pem]] = (None, ())

    def use(self, own: KeyPair, clients: Sequence[Pem], verify: ssl.VerifyMode = ssl.CERT_REQUIRED) -> bool:
        """Switches new handshakes to this certificate and these client CAs. Raises ConfigError.

        Returns True if a CA was withdrawn. The connections that were verified against it are still open.
        """
        if (own, clients) == self._made_of:
            return False
        context, trusted = server_context(clients, own, verify), _all_pins(self._made_of[1])

        def switch(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = context

        # OpenSSL calls this for every handshake, with or without a server name.
        self.front.verify_mode, self.front.sni_callback, self._made_of = verify, switch, (own, clients)
        return not trusted <= _all_pins(clients)


def _all_pins(authorities: Iterable[Pem]) -> set[str]:
    return {pin for each in authorities for pin in each.pins()}

"""TLS contexts, which leave the judging of a certificate's dates to this program's own clock."""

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
    """With no authority, the machine's own are trusted."""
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
    """`clients` are the CAs of their certificates."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = verify
    for authority in clients:
        _trust(context, authority)
    own.load_into(context)
    return context


def leave_dates(context: ssl.SSLContext) -> ssl.SSLContext:
    """OpenSSL would judge them by the machine's clock. Whoever uses this context must `check_end` of each peer."""
    context.verify_flags |= _NO_CHECK_TIME
    return context


def peer_end(tls: ssl.SSLObject) -> float:
    """When the first certificate of the peer's chain expires. Infinite if none was checked."""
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
    """Blind to dates, OpenSSL may have taken the older of a CA's two certificates."""
    for trusted in context.get_ca_certs(binary_form=True):
        with contextlib.suppress(ValueError, UnsupportedAlgorithm):
            one, other = x509.load_der_x509_certificate(trusted), x509.load_pem_x509_certificate(anchor)
            if one.subject == other.subject and one.public_key() == other.public_key():
                yield one.not_valid_after_utc.timestamp()


def check_end(end: float, now: float) -> None:
    """One that is not valid yet passes: its CA has signed it, so it is this machine's clock that is behind."""
    if end < now:
        ended, today = (f"{datetime.fromtimestamp(each, UTC):%Y-%m-%d %H:%M} UTC" for each in (end, now))
        error = ssl.SSLCertVerificationError()
        error.verify_message = f"certificate has expired on {ended}, and here it is {today}"
        raise error


class ReloadableContext:
    """Lets a listener on `front` change its certificate and CAs without closing."""

    def __init__(self) -> None:
        self.front = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.front.num_tickets = 0  # a resumed session would skip the check against a CA that has changed
        self.front.options |= ssl.OP_NO_TICKET
        self.front.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a connection keeps the flags that it began with
        self._made_of: tuple[KeyPair | None, Sequence[Pem]] = (None, ())

    def use(self, own: KeyPair, clients: Sequence[Pem], verify: ssl.VerifyMode = ssl.CERT_REQUIRED) -> bool:
        """Returns whether a CA has been withdrawn: the connections that it vouched for are still open.

        Raises ConfigError.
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

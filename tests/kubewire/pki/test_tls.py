"""A listener whose certificate can change trusts clients as a plain one does."""

import contextlib
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from kubewire.pki.pem import KeyPair, Pem, key_pem
from kubewire.pki.tls import ReloadableContext, client_context

KEY = ec.generate_private_key(ec.SECP256R1())


def certificate(name, issuer, *, ca=False):
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (name, issuer))
    now, day = datetime.now(UTC), timedelta(days=1)
    builder = x509.CertificateBuilder(issuer, subject, KEY.public_key(), 1, now - day, now + day)
    return Pem.of(name, [builder.add_extension(x509.BasicConstraints(ca, None), True).sign(KEY, hashes.SHA256())])


def test_an_intermediate_ca_can_be_the_anchor():
    own, listener = KeyPair(certificate("node", "middle"), Pem("key", key_pem(KEY))), ReloadableContext()
    listener.use(own, [certificate("middle", "root", ca=True)])
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context(None, own, verify=False).wrap_bio(down, up)
    server = listener.front.wrap_bio(up, down, server_side=True)
    for end in (client, server) * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    assert server.getpeercert()["subject"] == ((("commonName", "node"),),)

import asyncio
import ssl
from datetime import timedelta

import pytest
from cryptography import x509

from kubewire.client.dial import Endpoint, Traffic, dial
from kubewire.errors import LinkError
from kubewire.pki.authority import Authority, host_name
from kubewire.pki.pem import KeyPair, Pem
from kubewire.pki.tls import client_context, server_context
from kubewire.runtime.clock import Clock

HOUR = timedelta(hours=1)


def test_a_clock_that_is_behind_revives_nothing_and_one_that_is_ahead_leaves_no_trace():
    machine = {"wall": 5, "uptime": 5}
    clock = Clock(lambda: machine["wall"], lambda: machine["uptime"])
    assert (clock.now(), clock.reached) == (5, 0)
    clock.has_reached(1000)
    clock.has_reached(900)
    machine["uptime"] += 10
    assert clock.now() == 1010
    machine["wall"] = 9000
    assert (clock.now(), clock.reached) == (9000, 1010)
    clock.set(1005)
    clock.has_reached(2000)
    assert (clock.now(), clock.reached) == (1005, 1005)


@pytest.mark.parametrize(
    ("life", "lives_of_the_ca", "trusted"),
    [
        (HOUR, [HOUR], True),
        (-HOUR, [HOUR], False),
        (HOUR, [-HOUR], False),
        (HOUR, [-HOUR, HOUR], True),
        (HOUR, [HOUR, -HOUR], True),
    ],
)
async def test_a_server_is_trusted_only_while_its_whole_chain_lasts(life, lives_of_the_ca, trusted):
    issuer = Authority.create("ca")
    bundle = Pem("", b"".join(Authority.create("ca", each, issuer.key).pem for each in lives_of_the_ca))
    issued = issuer.issue(x509.Name.from_rfc4514_string("CN=a"), [host_name("127.0.0.1")], life, serves=True)
    tls = server_context([], KeyPair(*(Pem("", each) for each in issued)), ssl.CERT_NONE)
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0, ssl=tls) as server:
        endpoint = Endpoint("127.0.0.1", server.sockets[0].getsockname()[1])
        dialling = dial(endpoint, client_context(bundle, None), Traffic(), 30)
        if trusted:
            (await dialling).close()
        else:
            with pytest.raises(LinkError, match="not trusted: certificate has expired on"):
                await dialling

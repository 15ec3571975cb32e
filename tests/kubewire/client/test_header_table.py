import random

import hpack
import pytest

from kubewire.client.header_table import HeaderEncoder


def request(rng, token, agent):
    path = f"/api/v1/{rng.choice(['pods', 'nodes'])}?labelSelector={rng.randbytes(30).hex()}"
    credential = hpack.NeverIndexedHeaderTuple(b"authorization", token)  # as h2 marks it
    return [(b":path", path.encode()), (b"user-agent", agent), credential]


@pytest.mark.parametrize("seed", range(3))
def test_three_pods_tokens_stay_in_the_table_whatever_else_is_sent(seed):
    rng, encoder, decoder, sizes = random.Random(seed), HeaderEncoder(), hpack.Decoder(), []
    pods = [(b"Bearer " + rng.randbytes(600).hex().encode(), b"agent-%d" % each) for each in range(3)]
    for _ in range(100):
        headers = request(rng, *rng.choice(pods))
        sizes.append(len(encoded := encoder.encode(headers)))
        assert decoder.decode(encoded, raw=True) == headers
    assert max(sizes[30:]) < 120


@pytest.mark.parametrize(
    "credential", [b"Bearer abcdef.0123456789abcdef", b"Basic " + b"a" * 200, b"Bearer " + b"a" * 5000]
)
def test_a_credential_that_could_be_guessed_or_does_not_fit_is_not_stored(credential):
    encoder = HeaderEncoder()
    encoder.encode([(b"accept", b"a"), (b"authorization", credential)])
    assert list(encoder.header_table.dynamic_entries) == [(b"accept", b"a")]

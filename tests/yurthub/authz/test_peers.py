import os
import socket

import pytest

from tests.support.needs import need
from yurthub.authz.peers import ask_kernel, find_peer, search_proc


@pytest.mark.parametrize("lookup", [find_peer, search_proc])
@pytest.mark.parametrize(
    ("bound", "dialled"), [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")]
)
def test_the_owner_is_known_only_while_the_client_holds_its_socket(lookup, bound, dialled):
    try:
        listener = socket.create_server((bound, 0), family=socket.AF_INET6 if ":" in bound else socket.AF_INET)
        client = socket.create_connection((dialled, listener.getsockname()[1]))
    except OSError:
        need(False, "IPv6 on loopback")
    with listener, client, listener.accept()[0] as accepted:
        if os.geteuid() == 0:
            os.fchown(client.fileno(), 4242, -1)  # so that neither root's socket could be taken for it
        ends = accepted.getpeername()[:2], accepted.getsockname()[:2]
        for found in (lookup(*ends), ask_kernel(*ends) or lookup(*ends)):
            assert (found.uid, found.inode) == (os.geteuid() or 4242, os.fstat(client.fileno()).st_ino)
        client.close()
        assert lookup(*ends) is None


def test_a_listener_or_another_machine_is_nobody():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert find_peer(listener.getsockname(), ("127.0.0.1", 1)) is None
    assert find_peer(("192.0.2.1", 1), ("127.0.0.1", 1)) is None

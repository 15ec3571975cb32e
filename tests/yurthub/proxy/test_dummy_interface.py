"""The pods' interface, in a network of the test's own."""

import sys

import pytest

from lab.processes import run
from tests.support.needs import need_real_node

SCRIPT = """
import socket, sys
from yurthub.proxy.dummy_interface import ensure_address, is_local
print(is_local(sys.argv[1]))
ensure_address("hub-dummy0", sys.argv[1])
ensure_address("hub-dummy0", sys.argv[1])
print(is_local(sys.argv[1]), "hub-dummy0" in dict(socket.if_nameindex()).values())
"""


@pytest.mark.parametrize("address", ["169.254.2.1", "fd00::2:1"])
async def test_the_address_can_be_used_at_once_and_making_it_again_is_harmless(address):
    need_real_node()
    inside = (
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'PATH=$PATH:/sbin; ip link set lo up && exec "$@"',
        "-",
    )
    assert (await run(*inside, sys.executable, "-c", SCRIPT, address)).checked() == "False\nTrue True\n"

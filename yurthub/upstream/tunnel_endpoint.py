"""Says how this hub reaches the gateway's port for tunnels, for itself or for a neighbour."""

from __future__ import annotations

import dataclasses
import os

from kubewire.client.dial import Endpoint, Hop
from kubewire.runtime import flags
from poolapi.contract import TunnelSettings
from poolapi.tunnel.names import RELAY_TARGET, SERVER_NAME
from yurthub.upstream.client import CloudClient


def tunnel_endpoint(cloud: CloudClient, tunnel: TunnelSettings, hop: Hop | None) -> Endpoint:
    """Raises ConfigError if the proxy settings are wrong."""
    if hop:
        return Endpoint(RELAY_TARGET, tunnel.port, server_name=SERVER_NAME, hop=hop)
    address = flags.authority(tunnel.host or cloud.node_session.endpoint.host, tunnel.port)
    return dataclasses.replace(cloud.credential.endpoint(f"https://{address}", os.environ), server_name=SERVER_NAME)

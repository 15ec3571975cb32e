"""The daemon's settings: `settings` is their table, `values` parses each, and `loading` reads and checks them all."""

from yurthub.config.loading import add_flags, load_settings, read_config, some_settings
from yurthub.config.settings import KUBELET_MODE, PROXY_PORT, SECURE_PORT, SERVE_PORT, Settings
from yurthub.config.values import join_token, pool_scope_resource

__all__ = [
    "KUBELET_MODE",
    "PROXY_PORT",
    "SECURE_PORT",
    "SERVE_PORT",
    "Settings",
    "add_flags",
    "join_token",
    "load_settings",
    "pool_scope_resource",
    "read_config",
    "some_settings",
]

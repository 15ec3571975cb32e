"""The daemon's settings. A flag overrides the configuration file, and the file overrides the default.

- `settings`: declares each setting once, for the flags, the file and the help. A new setting is a new field there.
- `values`: parses the values that only the hub has, such as a join token.
- `loading`: reads the flags and the file, fills in derived defaults, and checks the combination.
- `openyurt_flags`: accepts or refuses the flags of OpenYurt's YurtHub that have no setting here.
"""

from yurthub.config.loading import SETTING_NAMES, add_flags, load_settings, overridden, read_config, some_settings
from yurthub.config.settings import IPV6_PODS_ADDRESS, KUBELET_MODE, PROXY_PORT, SECURE_PORT, SERVE_PORT, Settings
from yurthub.config.values import join_token, pool_scope_resource

__all__ = [
    "IPV6_PODS_ADDRESS",
    "KUBELET_MODE",
    "PROXY_PORT",
    "SECURE_PORT",
    "SERVE_PORT",
    "SETTING_NAMES",
    "Settings",
    "add_flags",
    "join_token",
    "load_settings",
    "overridden",
    "pool_scope_resource",
    "read_config",
    "some_settings",
]

"""An epoch names a history of a cluster: the UID of its `kubernetes` Service and, after a restore, a random suffix."""

import secrets


def cluster_of(epoch: str) -> str:
    return epoch.partition("/")[0]


def next_epoch(epoch: str) -> str:
    return f"{cluster_of(epoch)}/{secrets.token_hex(4)}"

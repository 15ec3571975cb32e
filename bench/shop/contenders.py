"""Lists what may stand between the site's clients and the cloud, and finds the programs that this project lacks."""

from __future__ import annotations

import os
from enum import StrEnum
from pathlib import Path

ETCD, FLANNEL, OPENYURT = "YURTHUB_TEST_ETCD", "YURTHUB_TEST_FLANNEL", "YURTHUB_TEST_OPENYURT"


class Contender(StrEnum):
    DIRECT = "direct"
    OPENYURT = "openyurt"
    POOL = "pool"
    GATEWAY = "gateway"

    @property
    def label(self) -> str:
        return {"direct": "Direct", "openyurt": "OpenYurt", "pool": "A pool", "gateway": "Pool and gateway"}[self]


def named_program(variable: str) -> Path | None:
    """Returns the program that the variable names, or None if it is not set. Raises ValueError for anything else."""
    if not (named := os.environ.get(variable)):
        return None
    if not (os.path.isfile(named) and os.access(named, os.X_OK)):
        raise ValueError(f"{variable} names {named}, which is not a program")
    return Path(named).absolute()

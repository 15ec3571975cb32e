"""What a machine may lack. Its tests are skipped with the reason, unless CI asks for everything."""

import os
import shutil
from pathlib import Path

import pytest

import lab.node


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("YURTHUB_TEST_EVERYTHING") else pytest.skip)(f"left out: it needs {what}")
    return present


def long_cases(*values):
    """Cases of a parametrized test that only the long suite runs."""
    return [pytest.param(each, marks=pytest.mark.long) for each in values]


def need_program(name):
    return need(shutil.which(name), f"`{name}` on the PATH")


def need_real_node():
    lacking = lab.node.missing()
    need(not lacking, "; ".join(lacking))


def etcd_binary(which):
    """None for the lab's own."""
    if which == "etcd-3.4":
        return None
    return Path(need(os.environ.get("YURTHUB_TEST_ETCD"), "etcd 3.5 or later in YURTHUB_TEST_ETCD"))

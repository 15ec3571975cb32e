"""What a machine may lack. Its tests are skipped with the reason, unless CI asks for everything."""

import os
import shutil

import pytest


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("YURTHUB_TEST_EVERYTHING") else pytest.skip)(f"left out: it needs {what}")
    return present


def need_program(name):
    return need(shutil.which(name), f"`{name}` on the PATH")

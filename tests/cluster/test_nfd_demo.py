"""The whole chain, as `make demo-nfd` shows it."""

import os
import re
import sys

import pytest

from lab.processes import run
from tests.cluster.test_installed import CHECKOUT, processes_that_mention


@pytest.mark.long
async def test_a_subscribed_rule_labels_just_the_matching_cluster_until_the_feature_goes(tmp_path):
    demo = await run(sys.executable, "-m", "lab.demo_nfd", env={"TMPDIR": str(tmp_path)}, cwd=CHECKOUT, timeout=280)
    assert re.findall(r"^ +(factory|shop) +\1 +(\S+)", demo.checked(), re.MULTILINE) == [
        ("factory", "node.clusternet.io/my-HA-feature=true"),
        ("shop", "-"),
        ("factory", "yes"),
        ("shop", "no"),
        ("factory", "no"),
        ("shop", "no"),
    ]
    assert not processes_that_mention(tmp_path)
    assert not os.listdir(tmp_path)

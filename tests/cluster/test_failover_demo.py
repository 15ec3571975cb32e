"""Real client-go leader election on real nodes, as `make demo-failover` shows it."""

import os
import re
import sys

import pytest

from lab.processes import run
from tests.cluster.test_installed import CHECKOUT, processes_that_mention
from tests.support.needs import need_real_node


@pytest.mark.long
@pytest.mark.timeout(900)
async def test_with_no_cloud_the_standby_answers_also_when_the_dead_node_ran_the_coordinator(tmp_path):
    need_real_node()
    demo = await run(
        sys.executable, "-m", "lab.demo_failover", env={"TMPDIR": str(tmp_path)}, cwd=CHECKOUT, timeout=880
    )
    # Its exit code also judges the seconds, which a busy machine can miss.
    lost, answered = (re.findall(each, demo.out) for each in (r"(shop-.), .* loses its", r"answers from (shop-.);"))
    assert (len(lost), answered) == (2, lost[::-1]), demo.err
    assert "it answers 404" in demo.out
    assert not processes_that_mention(tmp_path)
    assert not os.listdir(tmp_path)

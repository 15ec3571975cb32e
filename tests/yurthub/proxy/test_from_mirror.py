"""A mirror can be closed, or lose its history, while a read waits for it."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest

from kubewire.watchcache.cacher import Cacher
from tests.support.mirrors import SHAPE, entry, query
from yurthub.mirrors.routing import MirrorState
from yurthub.proxy.from_mirror import MirrorBackend
from yurthub.request.caller import NODE

MEANWHILE = {
    "nothing": lambda cacher: None,
    "closed": Cacher.close,
    "restored": lambda cacher: cacher.mirror.end_epoch(),
}


@pytest.mark.parametrize("meanwhile", MEANWHILE)
async def test_a_list_is_answered_only_by_a_mirror_that_is_still_kept(meanwhile):
    cacher, asked = Cacher(), query("resourceVersion=0")
    cacher.mirror.replace(SHAPE, "epoch", 10, [entry("a", 9)])
    cacher.serve = AsyncMock(return_value="the list")
    controller = SimpleNamespace(cacher=cacher, proven=True, state=lambda: MirrorState(cacher.mirror, proven=True))
    controller.answers = lambda _: True
    overlay = Mock(settled=AsyncMock(side_effect=lambda *_, **__: MEANWHILE[meanwhile](cacher)))
    access = Mock(allows=AsyncMock(return_value=True))
    reads = MirrorBackend(
        Mock(),
        Mock(),
        access,
        Mock(),
        MagicMock(serving=lambda *_: controller),
        overlay,
        Mock(concerns=lambda _: False),
    )
    reply = await reads.answer(Mock(query=asked, info=asked.request, caller=NODE))
    assert reply == ("the list" if meanwhile == "nothing" else None)

"""A mirror can be closed, or lose its history, while a read waits for it."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from kubewire.watchcache.cacher import ServedMirror
from tests.support.mirrors import SHAPE, entry, query
from yurthub.mirrors.routing import MirrorState
from yurthub.proxy.from_mirror import MirrorReads
from yurthub.request.caller import NODE

MEANWHILE = {
    "nothing": lambda served: None,
    "closed": ServedMirror.close,
    "restored": lambda served: served.mirror.end_epoch(),
}


@pytest.mark.parametrize("meanwhile", MEANWHILE)
async def test_a_list_is_answered_only_by_a_mirror_that_is_still_kept(meanwhile):
    served, asked = ServedMirror(), query("resourceVersion=0")
    served.mirror.replace(SHAPE, "epoch", 10, [entry("a", 9)])
    served.serve = AsyncMock(return_value="the list")
    share = SimpleNamespace(served=served, proven=True, state=lambda: MirrorState(served.mirror, proven=True))
    overlay = Mock(settled=AsyncMock(side_effect=lambda *_, **__: MEANWHILE[meanwhile](served)))
    access = Mock(allows=AsyncMock(return_value=True))
    reads = MirrorReads(
        Mock(), Mock(), access, Mock(), Mock(use=lambda *_, **__: share), overlay, Mock(concerns=lambda _: False)
    )
    reply = await reads.answer(Mock(query=asked, api=asked.request, caller=NODE))
    assert reply == ("the list" if meanwhile == "nothing" else None)
